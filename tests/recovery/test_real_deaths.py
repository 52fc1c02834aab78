"""Real processes that are killed, or only slow, on each transport."""

import asyncio
import os
import signal

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill

pytestmark = pytest.mark.slow
LARGE = 16 << 20


async def without(comm, victim, call):
    """``call`` must name the victim. Return the survivors' communicator, once it has worked."""
    with pytest.raises(MPI.ProcFailedError) as caught:
        await call
    assert caught.value.ranks == [victim]
    smaller = await comm.Shrink()
    assert await smaller.allgather(comm.rank) == [r for r in range(comm.size) if r != victim]
    return smaller


async def die_in(request):
    for _ in range(3):
        request.Test()
    kill(MPI.COMM_WORLD.rank)


async def test_survivors_name_each_death_and_go_on(comm, five_ranks):
    data = np.ones(LARGE // 8)
    # One that nobody has spoken to.
    if comm.rank == 4:
        kill(4)
    comm = await without(comm, 4, comm.recv(source=4))
    # One that is sending to rank 0, and receiving from the others.
    if comm.rank == 3:
        for source in (1, 2):
            await comm.probe(source)
        await comm.recv(source=0)
        receives = [await comm.Irecv(np.empty_like(data), source) for source in (1, 2)]
        await comm.Isend(data, 0)
        assert not any(receive.done() for receive in receives)
        kill(3)
    if comm.rank == 0:
        await comm.send("now", 3)

    async def transfer():
        room = np.zeros_like(data)
        await (comm.Ssend(data, 3) if comm.rank else comm.Recv(room, 3))
        # Either end can finish a direct copy alone, if the other loses its core before it dies.
        assert five_ranks == "shm"
        assert comm.rank or room.all()
        await comm.recv(source=3)

    comm = await without(comm, 3, transfer())
    # The leader of agreements, in a collective.
    request = await comm.Iallreduce(data, np.empty_like(data))
    if comm.rank == 0:
        await die_in(request)
    comm = await without(comm, 0, request)
    # One that another kills, having revoked.
    await comm.Agree(1)
    if comm.rank == 0:
        comm.Revoke()
        await asyncio.Event().wait()
    with pytest.raises(MPI.RevokedError):
        await comm.recv(source=1)
    kill(1)
    assert (await comm.Shrink()).size == 1
    assert MPI.COMM_WORLD.Get_failed().Translate_ranks(None, MPI.COMM_WORLD.group) == [4, 3, 0, 1]


async def test_a_killed_holder_of_a_lock_is_named_and_a_new_window_works(comm, five_ranks):
    win = await MPI.Win.Allocate(8, comm=comm)
    if comm.rank == 4:
        await win.Lock(0)
    await comm.Agree(1)
    if comm.rank == 4:
        for source in range(4):
            await comm.recv(source=source)
        kill(4)
    waiting = asyncio.ensure_future(win.Lock(0))
    await asyncio.sleep(0)
    await comm.send("waiting", 4)
    comm = await without(comm, 4, waiting)
    async with MPI.Win.Allocate(8, comm=comm) as win:
        async with win.locked(0):
            await win.Accumulate(np.ones(1, "i8"), 0)
        await comm.Barrier()
        assert win.tomemory()[0] == (0 if comm.rank else 4)


async def test_a_stopped_rank_is_not_dead_and_other_traffic_goes_on(comm, five_ranks):
    pids = await comm.allgather(os.getpid())
    await comm.Agree(1)
    if comm.rank == 0:
        os.kill(pids[1], signal.SIGSTOP)
        try:
            waiting = await comm.Isend(bytes(LARGE), 1)
            death = asyncio.ensure_future(comm.wait_failed())
            assert await comm.sendrecv("hello", 2, source=2) == "hello"
            # Longer than any wait of the library's own for a word on a peer.
            done, _ = await asyncio.wait([waiting, death], timeout=0.7)
            assert not done
        finally:
            os.kill(pids[1], signal.SIGCONT)
        await comm.send("awake", 1, 1)
        await waiting
        death.cancel()
    elif comm.rank == 1:
        await comm.recv(source=0, tag=1)
        await comm.Recv(bytearray(LARGE), 0)
    elif comm.rank == 2:
        await comm.send(await comm.recv(source=0), 0)
    assert await comm.Agree(1) == 1
