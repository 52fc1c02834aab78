"""Two ranks. Rank 0 blocks and rank 1 awaits, and then both use each form."""

import asyncio
import threading

import numpy as np
import pytest

import aiompi
import aiompi.blocking as MPI

comm = MPI.COMM_WORLD
FORTRAN = np.asfortranarray(np.arange(6.0).reshape(2, 3))


def blocks():
    comm.send({"a": 1}, 1)
    assert comm.recv(source=1) == [np.float32(2)]
    comm.Send(FORTRAN, 1)
    total, whole = np.zeros(3), np.zeros((2, 3))
    comm.Allreduce(np.ones(3), total)
    comm.Allgather(np.ones(3), whole)
    comm.Allgatherv(np.ones(3), [whole, [3, 3], MPI.DOUBLE])
    comm.Bcast(total, 1)
    assert (total.tolist(), whole.sum()) == ([2] * 3, 6)
    assert comm.allreduce(1, lambda x, y: x + y) == 2
    assert comm.Split().allgather("blocks") == ["blocks", "awaits"]


async def awaits(comm):
    assert await comm.recv(source=0) == {"a": 1}
    await comm.send([np.float32(2)], 0)
    total, whole = np.zeros(3), np.zeros((2, 3))
    await comm.Recv(whole, 0)
    assert whole.ravel().tolist() == FORTRAN.ravel("K").tolist()
    await comm.Allreduce(np.ones(3), total)
    await comm.Allgather(np.ones(3), whole)
    await comm.Allgatherv(np.ones(3), [whole, [3, 3], MPI.DOUBLE])
    await comm.Bcast(total, 1)
    assert (total.tolist(), whole.sum()) == ([2] * 3, 6)
    assert await comm.allreduce(1, lambda a, b: b + a) == 2
    assert await (await comm.Split()).allgather("awaits") == ["blocks", "awaits"]


async def each_form_keeps_its_rules():
    other, received = 1 - comm.rank, np.zeros((2, 3))
    await comm.aio.Sendrecv(FORTRAN, other, 0, received)
    assert (received == FORTRAN).all()
    comm.Sendrecv(FORTRAN, other, 0, received)
    assert (received.ravel() == FORTRAN.ravel("K")).all()
    with pytest.raises(aiompi.MismatchError):
        await comm.aio.Sendrecv(np.ones(6, "l"), other, 0, received)
    duplicate = MPI.wrap(await comm.aio.Dup())
    assert type(duplicate) is MPI.Intracomm
    assert duplicate.allreduce(1) == 2
    with pytest.raises(TypeError, match="no handle"):
        MPI.wrap(5)


assert MPI.get_vendor()[0] == "aiompi"
assert comm.aio is aiompi.COMM_WORLD
assert type("Renumbered", (MPI.Intracomm,), {"Get_rank": lambda self: 7})(comm).rank == 7
if comm.rank == 0:
    blocks()
else:
    asyncio.run(awaits(comm.aio))
asyncio.run(each_form_keeps_its_rules())

# Rank 1 ends here. In MPI it would wait in MPI_Finalize, so polling it must be no error.
if comm.rank == 0:
    early = comm.irecv(source=1)
    with pytest.raises(MPI.Exception, match="has left"):
        comm.recv(source=1)
    assert (comm.Iprobe(1), comm.improbe(1), MPI.Message.Iprobe(comm, 1)) == (False, None, None)
    assert early.test() == (False, None)
    late, status = comm.Irecv(np.ones(1), 1), MPI.Status()
    assert MPI.Request.Waitany([early, late, comm.Isend(None, MPI.PROC_NULL)]) == 2
    assert not MPI.Request.Testall(requests=[early, late])
    slow = MPI.Grequest.Start()
    threading.Timer(0.01, slow.Complete).start()
    assert MPI.Request.Waitsome([early, slow, late]) == [1]
    late.Cancel()
    assert late.Wait(status)
    assert status.Is_cancelled()
    with pytest.raises(MPI.Exception, match="has left"):
        MPI.Request.Waitany([early, comm.irecv(source=1)])
    with pytest.raises(MPI.Exception, match="has left"):
        early.wait()
    comm.send("never received", 1)
    assert MPI.Request.waitall([comm.isend(1, 1), comm.Isend(b"a", 1)]) == [None, None]
    assert comm.isend(1, 1).Test()
    assert MPI.Request.Testall([comm.isend(1, 1)])
    assert MPI.Request.Waitsome([comm.isend(1, 1)]) == [0]
    for send, size in (comm.Ssend, 1), (comm.Send, 1 << 20):
        with pytest.raises(MPI.Exception, match="has left"):
            send(bytes(size), 1)
