"""A call that fails runs the error handler of its object."""

import asyncio
import inspect
import pickle

import pytest

import aiompi as MPI
from aiompi.comm import error_dispatch
from aiompi.testing import simulate

CLASSES = "Comm Intracomm Intercomm Topocomm Cartcomm Graphcomm Distgraphcomm Session Win"


@pytest.fixture(autouse=True)
def unwrapped_afterwards(monkeypatch):
    """Other tests must get the methods that a program without handlers has."""
    monkeypatch.setattr(error_dispatch, "_wrapped", set())
    before = {cls: dict(vars(cls)) for cls in (getattr(MPI, name) for name in CLASSES.split())}
    yield
    for cls, members in before.items():
        for name, member in list(vars(cls).items()):
            if name not in members:
                delattr(cls, name)
            elif member is not members[name]:
                setattr(cls, name, members[name])


def record_errors(handle):
    seen = []
    handle.Set_errhandler(handle.Create_errhandler(lambda _, code: seen.append(code)))
    return seen


async def test_every_kind_of_call_runs_the_handler_once_and_then_raises():
    async def main(comm):
        grid = await comm.Create_cart([1])
        seen = record_errors(MPI.Comm(grid))
        with pytest.raises(ValueError, match="dest=9"):
            await grid.Send(b"", 9)
        with pytest.raises(ValueError, match="root"):
            await asyncio.create_task(grid.bcast(0, root=9))
        with pytest.raises(ValueError, match="direction"):
            grid.Shift(9, 1)
        with pytest.raises(ValueError, match="dest=9"):
            await comm.Send(b"", 9)
        assert await (await grid.Split()).allreduce(1) == 1
        return seen

    assert await simulate(main, ranks=1) == [[MPI.ERR_RANK, MPI.ERR_ROOT, MPI.ERR_ARG]]


async def test_requests_and_messages_have_the_handler_of_their_communicator():
    async def main(comm):
        twin = await comm.Dup()
        seen = record_errors(twin)

        async def receive_claimed():
            await (await twin.Mprobe()).Recv(bytearray(1))

        async def start_persistent():
            request = twin.Recv_init(bytearray(1))
            await request.Start()
            await request.Wait()

        requests = [await twin.Irecv(bytearray(1)) for _ in range(2)]
        for _ in range(4):
            await twin.Send(b"long", 0)
        for wait in (
            requests[0],
            MPI.Request.Waitall(requests[1:]),
            receive_claimed(),
            start_persistent(),
        ):
            with pytest.raises(MPI.TruncateError):
                await wait
        return seen

    assert await simulate(main, ranks=1) == [[MPI.ERR_TRUNCATE] * 4]


async def test_calls_under_a_handler_are_cancelled_and_inspected_as_others_are():
    async def main(comm):
        seen = record_errors(comm)
        assert asyncio.iscoroutinefunction(comm.recv)
        assert "source" in inspect.signature(comm.recv).parameters
        for call in comm.recv(), comm.Barrier():
            task = asyncio.create_task(call)
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comm.recv(), 1)
        return seen

    assert await simulate(main, ranks=1) == [[]]


async def test_the_error_of_a_handler_replaces_that_of_the_call():
    async def main(comm):
        handler = MPI.Comm.Create_errhandler(lambda _, code: {}[code])
        made = await MPI.Intracomm.Create_from_group(comm.group, errhandler=handler)
        with pytest.raises(KeyError):
            await made.send(None, 9)
        made.Set_errhandler(MPI.ERRORS_RETURN)
        with pytest.raises(MPI.MPIError):
            await made.send(None, 9)

    await simulate(main, ranks=1)


async def test_a_session_has_a_handler():
    async def main(comm):
        seen = []
        handler = MPI.Session.Create_errhandler(lambda _, code: seen.append(code))
        session = await MPI.Session.Init(errhandler=handler)
        with pytest.raises(ValueError, match="give mpi://WORLD or mpi://SELF"):
            session.Create_group("mpi://NOWHERE")
        with pytest.raises(ValueError, match=r"Comm\.Create_errhandler"):
            comm.Set_errhandler(handler)
        return seen

    assert await simulate(main, ranks=1) == [[MPI.ERR_ARG]]


def test_bad_handlers_are_refused():
    with pytest.raises(TypeError, match="plain function"):
        MPI.Comm.Create_errhandler(asyncio.sleep)
    with pytest.raises(ValueError, match="only a predefined or null Errhandler"):
        pickle.dumps(MPI.Comm.Create_errhandler(print))
    assert pickle.loads(pickle.dumps(MPI.Errhandler(MPI.ERRORS_ABORT))) == MPI.ERRORS_ABORT


def test_a_fatal_error_ends_the_job_although_the_program_would_catch_it(launcher):
    source = """
import aiompi as MPI
comm = await MPI.join()
comm.Set_errhandler(MPI.ERRORS_ARE_FATAL)
try:
    await comm.recv(source=9 * comm.rank)
except MPI.Exception:
    print("caught")
"""
    (launcher.directory / "fatal.py").write_text(source)
    job = launcher.start("-n", 2, "fatal.py")
    job.finish()
    assert (job.returncode, job.out) == (MPI.ERR_RANK, "")
    assert "ERRORS_ARE_FATAL" in job.err
    assert "source=9" in job.err
