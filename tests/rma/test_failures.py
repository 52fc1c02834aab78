"""Cancellations leave nothing held, and a rank that is gone gives an error, not a hang."""

import asyncio
import os
import signal

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate

from ..transports.fabrics import needs_libfabric

PATHS = pytest.mark.parametrize("hosts", [1, 4, (0, 1, 0, 1), (0, 0, 1, 1)], ids=str)


async def write_and_stay(win):
    async with win.locked(0):
        await win.Put(b"was here", 0)
        await asyncio.sleep(100)


async def giving_up(comm):
    async with MPI.Win.Allocate(8, comm=comm) as win:
        if comm.rank == 1:
            with pytest.raises(ZeroDivisionError):
                async with win.locked(0):
                    await asyncio.sleep(10) or 1 / 0
        elif comm.rank == 2:
            await asyncio.sleep(1)
            for call in win.Lock(0), win.Lock_all():
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 1)
            await asyncio.sleep(100)
        elif comm.rank == 3:
            await asyncio.sleep(5)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(write_and_stay(win), 10)
        else:
            await asyncio.sleep(20)
            async with asyncio.timeout(1), win.locked(0):
                assert bytes(win.tomemory()) == b"was here"


@PATHS
async def test_errors_and_cancellations_release_the_lock_and_its_queue(hosts):
    await simulate(giving_up, ranks=4, hosts=hosts, latency=1e-3)


async def deaths(comm, victim):
    """Rank 1 holds the lock of rank 0, and ranks 2 and 3 wait for it in that order."""
    win = await MPI.Win.Allocate(8, comm=comm)
    await asyncio.sleep(comm.rank)
    if comm.rank == 0:
        await asyncio.sleep(5)
        kill(victim)
        await asyncio.sleep(100)
        return None
    try:
        async with win.locked(0):
            await asyncio.sleep(10)
    except MPI.ProcFailedError as error:
        await asyncio.sleep(100)
        return error.ranks
    return "held"


@PATHS
async def test_only_a_dead_target_or_holder_fails_the_waiters(hosts):
    for victim, expected in (0, [[0]] * 3), (1, [[1]] * 2), (2, ["held"] * 2):
        results = await simulate(
            deaths, victim, ranks=4, hosts=hosts, latency=1e-3, on_failure="continue"
        )
        assert [results[rank] for rank in (1, 2, 3) if rank != victim] == expected


@pytest.mark.parametrize(
    "transport",
    [
        pytest.param(
            name,
            marks=[
                pytest.mark.ranks(3, transport=name, on_failure="continue", timeout=60),
                *[needs_libfabric] * (name == "ofi"),
            ],
        )
        for name in ("shm", "tcp", "ofi")
    ],
)
async def test_a_killed_holder_and_target_give_proc_failed(comm, transport):
    win = await MPI.Win.Allocate(8, comm=comm)
    await win.Lock({2: 0, 0: 2, 1: 1}[comm.rank])
    await comm.Barrier()
    if comm.rank == 2:
        await comm.recv(source=1)
        if transport == "shm":  # it dies in the midst of an update, too
            win._window.queue(1).control.claim(comm.rank + 1)
        os.kill(os.getpid(), signal.SIGKILL)
    if comm.rank == 1:
        waiting = asyncio.ensure_future(win.Lock(0))
        await asyncio.sleep(0)
        await comm.send("waiting", 2)
        with pytest.raises(MPI.ProcFailedError, match="rank 2, which holds the lock") as caught:
            await waiting
        assert caught.value.ranks == [2]
        await comm.wait_failed()
        await win.Accumulate(np.ones(1, "i8"), 1)
        await win.Unlock(1)
        assert win.tomemory()[0] == 1
        await comm.send("done", 0)
    else:

        async def read_until_it_fails():
            while True:
                await win.Get(np.empty(1), 2)
                await win.Flush(2)

        for call in read_until_it_fails(), win.Unlock(2), win.Lock(2):
            with pytest.raises(MPI.ProcFailedError, match="rank 2 died"):
                await call
        await comm.recv(source=1)
    with pytest.raises((MPI.ProcFailedError, MPI.PeerLeftError)):
        await win.Free()
    assert not win


async def dead_partner(comm, call):
    win = await MPI.Win.Allocate(8, comm=comm)
    if comm.rank == 1:
        await asyncio.sleep(1)
        kill(1)
    other = win.group.Incl([1])
    if call == "Wait":
        await win.Post(other)
    with pytest.raises(MPI.ProcFailedError):
        await getattr(win, call)(*[other] * (call == "Start"))
    return "failed"


@pytest.mark.parametrize("call", ["Start", "Wait", "Fence"])
async def test_active_synchronisation_fails_when_a_partner_dies(call):
    assert (await simulate(dead_partner, call, ranks=2, on_failure="continue"))[0] == "failed"


async def one_block_raises(comm):
    memory = bytearray(8)
    try:
        async with MPI.Win.Create(memory, comm=comm) as win:
            if comm.rank == 0:
                raise KeyError
            await asyncio.sleep(1)
            with pytest.raises(MPI.MPIError, match="rank 0 has freed the window"):
                await win.Lock(0)
    except (KeyError, MPI.MPIError) as error:
        await comm.Barrier()
        return isinstance(error, KeyError), bool(win)


async def test_a_block_that_raises_waits_for_nobody_and_hangs_nobody():
    assert await simulate(one_block_raises, ranks=2) == [(True, False), (False, False)]


async def free_is_cancelled_before_it_runs(comm):
    win = await MPI.Win.Allocate(8, comm=comm)
    freeing = asyncio.create_task(win.Free())
    if comm.rank == 0:
        freeing.cancel()
    with pytest.raises(asyncio.CancelledError if comm.rank == 0 else MPI.MPIError):
        await freeing
    await comm.Barrier()
    return bool(win)


async def test_a_free_that_is_cancelled_before_it_runs_still_frees_the_window():
    assert await simulate(free_is_cancelled_before_it_runs, ranks=2) == [False, False]
