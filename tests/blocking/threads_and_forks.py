"""Two ranks. Callbacks that wait for another thread's call, and local calls in a forked child."""

import os
import threading

import pytest

import aiompi.blocking as MPI

comm = MPI.COMM_WORLD
calls = []


def wait_for_a_call(*arguments):
    thread = threading.Thread(target=MPI.COMM_SELF.Barrier, daemon=True)
    thread.start()
    thread.join(20)
    calls.append(not thread.is_alive())


class Waits:
    def __getstate__(self):
        wait_for_a_call()
        return 1

    def __setstate__(self, state):
        wait_for_a_call()


comm.sendrecv(Waits(), 1 - comm.rank)
comm.allgather(Waits())
duplicate = comm.Dup()
duplicate.Set_attr(MPI.Comm.Create_keyval(wait_for_a_call, wait_for_a_call), 1)
duplicate.Dup().Free()
duplicate.Set_errhandler(MPI.Comm.Create_errhandler(wait_for_a_call))
duplicate.Call_errhandler(MPI.ERR_OTHER)
request = MPI.Grequest.Start(wait_for_a_call, wait_for_a_call, wait_for_a_call)
request.Cancel()
request.Complete()
request.Wait()
assert calls == [True] * 11, calls

rank = comm.rank
if (child := os.fork()) == 0:
    status = 1
    try:
        assert (comm.rank, comm.size, MPI.COMM_SELF.size) == (rank, 2, 1)
        assert MPI.Is_initialized()
        with pytest.raises(MPI.Exception):
            comm.Barrier()
        MPI.Finalize()
        status = 0
    finally:
        os._exit(status)
assert os.waitpid(child, 0)[1] == 0
comm.Barrier()
