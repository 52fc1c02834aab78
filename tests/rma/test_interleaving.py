"""Tasks that share a window, calls that are given up, and a rank that frees it on its own."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate

PATHS = pytest.mark.parametrize("hosts", [1, 3, (0, 1, 0)], ids=["direct", "requests", "mixed"])


async def cancelled_update(comm, memory, while_flushing):
    async with MPI.Win.Create(memory if comm.rank else None, 8, comm=comm) as win:
        if comm.rank == 0:
            async with win.locked(1):
                request = await win.Fetch_and_op(np.ones(1, "i8"), np.empty(1, "i8"), 1)
                if while_flushing:
                    asyncio.get_running_loop().call_soon(request.cancel)
                else:
                    request.cancel()
                await win.Flush(1)
                assert request.cancelled()
                assert memory[0] == 1


@pytest.mark.parametrize("while_flushing", [False, True])
async def test_a_cancelled_accumulate_takes_effect_before_the_flush_ends(while_flushing):
    memory = np.zeros(1, "i8")
    await simulate(cancelled_update, memory, while_flushing, ranks=2, hosts=2, latency=1)


async def many_flushes(comm):
    async with MPI.Win.Allocate(8, comm=comm) as win:
        await win.Lock_all()
        if comm.rank:
            ticket = np.full(1, -1)
            await win.Fetch_and_op(np.ones(1, "i8"), ticket, 0)

            async def flushed():
                await win.Flush(0)
                return ticket[0]

            assert await asyncio.gather(*(flushed() for _ in range(1200))) == [0] * 1200
        await win.Unlock_all()


async def test_many_tasks_can_wait_in_a_flush():
    await simulate(many_flushes, ranks=2, hosts=2, latency=1)


async def flush_beside_a_waiter(comm):
    async def visit():
        async with win.locked((comm.rank + 1) % comm.size):
            pass

    async with MPI.Win.Allocate(8, comm=comm) as win:
        async with win.locked(comm.rank):
            await comm.Barrier()
            visitor = asyncio.create_task(visit())
            await asyncio.sleep(1)
            await win.Flush_all()
        await visitor


@PATHS
async def test_flush_all_does_not_wait_for_another_tasks_lock(hosts):
    await simulate(flush_beside_a_waiter, ranks=3, hosts=hosts, latency=1e-3)


async def giving_up_within_a_fence(comm):
    async with MPI.Win.Allocate(8, comm=comm) as win:
        await win.Fence()
        if comm.rank == 0:
            async with win.locked(0):
                await asyncio.sleep(10)
        else:
            await asyncio.sleep(1)
            for call in win.Lock(0), win.Start(win.group.Incl([0])):
                with pytest.raises(TimeoutError):
                    await asyncio.wait_for(call, 1)
            await win.Put(b"in epoch", 1)
        await win.Fence()
        return bytes(win.tomemory())


async def test_a_cancelled_lock_or_start_leaves_the_fence_epoch_open():
    assert await simulate(giving_up_within_a_fence, ranks=2, latency=1e-3) == [
        *(bytes(8), b"in epoch")
    ]


async def one_origin_dies(comm, delay):
    win = await MPI.Win.Allocate(1, comm=comm)
    if comm.rank == 2:
        await asyncio.sleep(5)
        kill(2)
    elif comm.rank == 1:
        for value, pause in (b"1", delay), (b"2", 20):
            await win.Start(win.group.Incl([0]))
            await asyncio.sleep(pause)
            await win.Put(value, 0)
            await win.Complete()
    else:
        await win.Post(win.group.Incl([1, 2]))
        with pytest.raises(MPI.ProcFailedError):
            await win.Wait()
        if delay > 5:
            with pytest.raises(MPI.MPIError, match=r"ranks \[1\]; call Wait first"):
                await win.Post(win.group.Incl([1]))
            await win.Wait()
        await win.Post(win.group.Incl([1]))
        await win.Wait()
        seen = bytes(win.tomemory())
        await asyncio.sleep(1)
        return seen
    return None


@pytest.mark.parametrize("delay", [1, 10])
async def test_a_failed_wait_leaves_no_notice_for_the_next_epoch(delay):
    results = await simulate(one_origin_dies, delay, ranks=3, latency=1e-3, on_failure="continue")
    assert results[0] == b"2"


async def deserted(comm, call, pause):
    """Rank 0 leaves its block with an error, while rank 1 holds its lock and rank 2 needs it."""
    win = await MPI.Win.Allocate(8, comm=comm)
    owner = win.group.Incl([0])

    async def need_rank_0():
        if call == "Lock":
            await win.Lock(0)
        elif call == "Start":
            await win.Start(owner)
        else:
            await win.Post(owner)
            while call == "Test" and not win.Test():
                await asyncio.sleep(1)
            await win.Wait()

    if comm.rank == 0:
        with pytest.raises(KeyError):
            async with win:
                await asyncio.sleep(5) or {}[0]
    else:
        if comm.rank == 1:
            await win.Lock(0)
        await asyncio.sleep(10 if comm.rank == 1 else pause)
        with pytest.raises(MPI.MPIError, match="rank 0 has freed the window") as caught:
            await (win.Unlock(0) if comm.rank == 1 else need_rank_0())
        assert caught.value.error_class == MPI.ERR_WIN
        for collective in win.Fence, win.Fence, win.Free:
            with pytest.raises(MPI.MPIError):
                await collective()
    await comm.Barrier()


@PATHS
@pytest.mark.parametrize("call", ["Lock", "Start", "Wait", "Test"])
async def test_nobody_hangs_on_a_rank_that_has_freed_the_window(hosts, call):
    for pause in 1, 20:
        await simulate(deserted, call, pause, ranks=3, hosts=hosts, latency=1e-3)


@pytest.mark.ranks(3, transport="shm", timeout=30)
async def test_a_rank_that_only_starts_operations_still_serves(comm, made):
    async with made(comm, "Create", 2) as w:
        await w.win.Lock_all()
        await comm.Barrier()
        if comm.rank == 0:
            await comm.send("looping", 1)
            while not w.own[0]:
                await w.win.Put(np.ones(1, "i8"), 2, 1)
        elif comm.rank == 1:
            await comm.recv(source=0)
            await w.win.Put(np.ones(1, "i8"), 0, 0)
        await w.win.Unlock_all()


async def test_operations_outlast_a_checkpoint(each_transport, comm):
    right = (comm.rank + 1) % comm.size
    info = MPI.Info.Create({"native_atomics": "int64"})
    async with MPI.Win.Allocate(8 * 8000, 8, info, comm) as win:
        data, back = np.arange(4000), np.empty(4000, "i8")
        async with win.locked(right):
            await (await win.Get(back, right))
            await win.Put(data, right)
            await win.Accumulate(data, right, 4000)
            async with MPI.checkpoint():
                pass
            await win.Flush(right)
            await win.Get(back, right)
        await comm.Barrier()
        assert np.array_equal(back, data)
        assert np.array_equal(np.frombuffer(win.tomemory(), "i8"), np.tile(data, 2))
