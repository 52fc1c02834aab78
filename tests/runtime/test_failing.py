"""A send that has completed arrives, however its sender's ``main`` ends."""

import asyncio
import contextlib
import select

import numpy as np
import pytest

import aiompi as MPI

from ..core.conftest import blocker  # noqa: F401

LARGE = 1 << 20


def ranks(count, **env):
    return pytest.mark.ranks(count, transport=["shm", "tcp"], timeout=20, env=env)


@contextlib.asynccontextmanager
async def second_stay():
    """Leave, and join for a block that a `KeyError` may end."""
    await MPI.leave()
    with contextlib.suppress(KeyError):
        async with MPI.world():
            yield


@pytest.mark.ranks(2, transport="tcp", timeout=20)
async def test_sends_in_the_kernel_outlive_an_error_with_input_unread(comm, blocker):  # noqa: F811
    async with second_stay():
        await comm.barrier()
        if comm.rank == 0:
            await comm.send("go", 1)
            sock = comm._live().targets.peer(1).vc.sock
            for number in range(20):
                await comm.Send(np.full(60_000, number, "u1"), 1)
            blocker.release()
            select.select([sock], [], [], 10)
            asyncio.get_running_loop().call_soon(blocker.release)
            raise KeyError
        await comm.recv()
        blocker.block()
        await comm.send("unread", 0)
        blocker.block()
        for number in range(20):
            await comm.Recv(room := np.empty(60_000, "u1"))
            assert (room == number).all()
        with pytest.raises(MPI.ProcFailedError):
            await comm.recv()
    if comm.rank == 0:
        blocker.release()


@pytest.mark.parametrize("connected", [True, False], ids=["connected", "strangers"])
@ranks(3)
async def test_buffered_sends_outlive_an_error_that_is_announced_at_once(comm, connected):
    values = [b"short", bytes(LARGE)]
    async with second_stay():
        if connected:
            await comm.alltoall([None] * 3)
        if comm.rank == 0:
            for value in values:
                await comm.bsend(value, 1)
            raise KeyError
        with pytest.raises(MPI.ProcFailedError):
            await comm.recv(source=0, tag=1)
        await comm.sendrecv(None, 3 - comm.rank, source=3 - comm.rank)  # so both know of it
        if comm.rank == 1:
            assert [await comm.recv() for _ in values] == values


@ranks(2, AIOMPI_BUDGET="0")
async def test_buffered_sends_in_a_backlog_outlive_an_error(comm):
    async with second_stay():
        if comm.rank == 0:
            for number in range(100):
                await comm.bsend(number, 1, number)
            raise KeyError
        with pytest.raises(MPI.ProcFailedError):
            await comm.recv(tag=100)
        assert [await comm.recv(tag=99 - number) for number in range(100)] == [*range(100)][::-1]


@ranks(2, AIOMPI_GRACE="1000")
async def test_an_error_does_not_wait_for_sends_that_have_not_completed(comm, blocker):  # noqa: F811
    async with second_stay():
        await comm.barrier()
        if comm.rank == 0:
            await comm.Isend(bytes(LARGE), 1)
            raise KeyError
        blocker.block()
        with pytest.raises(MPI.ProcFailedError):
            await comm.recv(source=0, tag=1)
    if comm.rank == 0:
        blocker.release()


@ranks(2, AIOMPI_GRACE="0.05")
async def test_an_error_waits_for_the_grace_period_at_most(comm, blocker, caplog):  # noqa: F811
    async with second_stay():
        await comm.barrier()
        if comm.rank == 0:
            await comm.bsend(bytes(LARGE), 1, 5)
            raise KeyError
        blocker.block()
    if comm.rank == 0:
        assert "its peers never received 1 message: 1 to rank 1 with tag 5" in caplog.text
        blocker.release()


@pytest.mark.parametrize(("ending", "grace"), [("pass", 0.01), ("raise KeyError", 1000)])
def test_a_completed_send_outlives_a_program_that_never_leaves(launcher, ending, grace):
    source = f"""
        import asyncio, contextlib, aiompi
        async def main():
            comm = await aiompi.join()
            await comm.barrier()
            if rank == 0:
                await comm.bsend(bytes(1 << 20), 1)
                {ending}
            else:
                with contextlib.suppress(aiompi.MPIError):
                    await comm.recv(source=0, tag=1)
                await asyncio.sleep(0.1)  # well past the short grace period
                print(len(await comm.recv()))
        asyncio.run(main())
    """
    job = launcher.run("-n", 2, "--grace", grace, "--on-failure", "continue", source=source)
    assert job.out == f"{LARGE}\n"
    assert job.returncode == (ending != "pass")


def test_the_cause_is_shown_when_its_effects_end_the_job_during_the_flush(launcher):
    source = """
        import asyncio, aiompi
        async def main(comm):
            await comm.alltoall([None] * 3)
            if rank == 0:
                await comm.bsend(bytes(1 << 20), 1)
                raise KeyError("the cause")
            await (asyncio.Event().wait() if rank == 1 else comm.recv(source=0))
        aiompi.run(main)
    """
    job = launcher.run("-n", 3, "--grace", 1000, source=source)
    assert job.returncode == 1
    assert "KeyError: 'the cause'" in job.err
