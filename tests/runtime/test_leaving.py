"""Leaving flushes what a live peer may still take, and says what was lost."""

import asyncio
import contextlib

import numpy as np
import pytest

import aiompi as MPI

LARGE = 1 << 20


def pair(**env):
    return pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=20, env=env)


@pair(AIOMPI_BUDGET="64K")
async def test_sends_that_nobody_holds_are_flushed(comm, caplog):
    sizes = [1, LARGE, *[8000] * 40]
    if comm.rank == 0:
        for tag, size in enumerate(sizes):
            await comm.Isend(np.full(size, tag, "u1"), 1, tag)
        await MPI.leave()
        assert not caplog.messages
        return
    await comm.probe(0, len(sizes) - 1)
    for tag, size in enumerate(sizes):
        room = np.empty(size, "u1")
        await comm.Recv(room, 0, tag)
        assert (room == tag).all()


@pair()
async def test_a_flush_ends_when_the_peer_leaves_too_and_logs_what_was_not_taken(comm, caplog):
    request = await comm.Isend(bytes(LARGE), 1 - comm.rank, 5)
    await comm.barrier()
    if comm.rank == 0:
        await MPI.leave()
        assert "its peers never received 1 message: 1 to rank 1 with tag 5" in caplog.text
    else:
        with pytest.raises(MPI.PeerLeftError):
            await request


@pair(AIOMPI_GRACE="0.05")
async def test_a_cancelled_leave_gives_up_on_a_live_peer_after_the_grace_period(comm, caplog):
    if comm.rank == 1:
        with pytest.raises(MPI.PeerLeftError):
            await comm.recv(source=0, tag=6)
        return
    await comm.Isend(bytes(LARGE), 1, 5)
    leaving = asyncio.create_task(MPI.leave())
    await asyncio.sleep(0)
    assert leaving.cancel()
    with pytest.raises(asyncio.CancelledError):
        await leaving
    assert "never received 1 message: 1 to rank 1 with tag 5" in caplog.text


@pair()
async def test_a_cancelled_world_still_flushes(comm):
    async def cancelled():
        async with MPI.world() as comm:
            await comm.isend(bytes(LARGE), 1)
            asyncio.current_task().cancel()
            await comm.recv()

    await MPI.leave()
    if comm.rank == 0:
        task = asyncio.create_task(cancelled())
        await asyncio.wait([task])
        assert task.cancelled()
    else:
        async with MPI.world():
            assert await comm.recv() == bytes(LARGE)


@pair()
@pytest.mark.parametrize(
    ("ending", "seen_as"),
    [
        (KeyError(), "ProcFailedError"),
        (SystemExit(3), "ProcFailedError"),
        (SystemExit(0), "PeerLeftError"),
        (asyncio.CancelledError(), "ProcFailedError"),
    ],
    ids=["exception", "exit-3", "exit-0", "stray-cancellation"],
)
async def test_a_block_that_ends_badly_looks_like_a_death_to_the_others(comm, ending, seen_as):
    await MPI.leave()
    with contextlib.suppress(type(ending)):
        async with MPI.world():
            await comm.barrier()
            if comm.rank == 0:
                raise ending
            with pytest.raises(getattr(MPI, seen_as)):
                await comm.recv(source=0)


@pair()
async def test_tasks_that_join_and_leave_together_do_so_once(comm):
    await asyncio.gather(*[MPI.leave() for _ in range(1 + comm.rank)])
    await asyncio.gather(*[MPI.join() for _ in range(2 - comm.rank)])
    assert await comm.allreduce(1) == 2


@pair()
async def test_leaving_fails_a_pending_collective_and_probe(comm):
    waits = [
        asyncio.create_task(comm.barrier(tag=comm.rank)),
        asyncio.create_task(comm.probe()),
    ]
    await comm.barrier(tag="both have begun")
    await MPI.leave()
    for wait in waits:
        with pytest.raises(MPI.MPIError, match="left"):
            await wait


@pair()
async def test_a_peer_is_not_taken_for_dead_because_this_rank_hung_up(comm):
    await comm.barrier()
    if comm.rank == 1:
        with pytest.raises(MPI.PeerLeftError):
            await comm.recv(source=0)
        return
    late = asyncio.create_task(comm.probe())  # it starts once the leave has begun
    await MPI.leave()
    with pytest.raises(MPI.MPIError, match="this rank left the job"):
        await late


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_rank_that_still_flushes_tells_those_it_never_spoke_to(launcher, transport):
    source = """
        import aiompi
        comm = aiompi.COMM_WORLD
        if rank == 0:
            await comm.isend(bytes(1 << 20), 2)
        elif rank == 1:
            assert [message async for message in comm.messages(source=0)] == []
            await comm.send("go", 2)
        else:
            await comm.recv(source=1)
            assert await comm.recv(source=0) == bytes(1 << 20)
    """
    job = launcher.run("-n", 3, "--transport", transport, "--timeout", 20, source=source)
    assert (job.returncode, job.err) == (0, "")
