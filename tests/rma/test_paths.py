"""How many messages each kind of epoch takes, and what a cross-process copy may reach."""

import asyncio
import gc
import weakref

import numpy as np
import pytest

import aiompi as MPI
from aiompi.rma import protocol
from aiompi.testing import simulate

from ..transports.rig import needs_leaf


def frames(transport):
    return MPI.stats()[f"{transport}.rma.headers"]


@pytest.mark.ranks(2, transport="shm", timeout=30)
async def test_epochs_on_one_host_send_no_message_while_nobody_waits(comm, made, flavor):
    async with made(comm, flavor, 2) as w:
        win, peer = w.win, 1 - comm.rank
        other, before, old = win.group.Incl([peer]), frames("shm"), np.empty(1, "i8")
        async with win.locked(peer):
            await win.Put(np.full(1, 3), peer, w.at(peer))
        await win.Post(other)
        await comm.Barrier()
        await win.Start(other)
        await win.Fetch_and_op(np.full(1, 4), old, peer, w.at(peer))
        await win.Complete()
        await comm.Barrier()
        await win.Wait()
        assert (frames("shm") - before, old[0], w.own[0]) == (0, 3, 7)


@pytest.mark.ranks(2, transport="tcp", timeout=30)
async def test_small_puts_share_a_frame_with_their_unlock(comm, made):
    async with made(comm, "Create", 20) as w:
        if comm.rank == 0:
            await w.win.Lock(1)
            before = frames("tcp")
            for index in range(20):
                await w.win.Put(np.full(1, index), 1, index)
            await w.win.Unlock(1)
            assert frames("tcp") - before <= 4  # a turn of the loop sends the batch too
        await comm.Barrier()
        assert w.own.tolist() == (list(range(20)) if comm.rank else [0] * 20)


@pytest.mark.parametrize("budget", ["0", "1M"])
async def test_a_fence_of_two_hosts_completes_puts_of_any_size(budget):
    async def main(comm):
        memory = np.zeros(50_000)
        async with MPI.Win.Create(memory, 8, comm=comm) as win:
            await win.Fence()
            for count in 1, 300, 50_000:
                await win.Accumulate(np.full(count, float(count)), 1 - comm.rank, op=MPI.MAX)
                await win.Fence()
                assert (memory[:count] == count).all()
                await win.Fence()

    env = {"AIOMPI_BUDGET": budget, "AIOMPI_SLICE_SIZE": "64K"}
    for seed in range(4):
        await simulate(main, ranks=2, hosts=2, seed=seed, env=env)


@needs_leaf
async def test_detached_memory_lives_until_a_copy_in_progress_has_ended():
    async def main(comm):
        async with MPI.Win.Create_dynamic(comm=comm) as win:
            if comm.rank == 0:
                await asyncio.sleep(1)
                memory = np.zeros(8)
                alive = weakref.ref(memory)
                win.Attach(memory)
                win.Detach(memory)
                del memory
                for expected in True, False:
                    gc.collect(0)
                    assert (alive() is not None) == expected
                    await asyncio.sleep(0.02)
            else:  # as if this rank had been descheduled in the midst of a copy
                control, flag = (
                    win._window.queue(0).control,
                    protocol.array_start(protocol.COPYING, 2) + 1,
                )
                control.store(flag, 1)
                await asyncio.sleep(1.01)
                control.store(flag, 0)

    await simulate(main, ranks=2, hosts=1, latency=1e-6)


@needs_leaf
async def test_a_late_origin_cannot_reach_memory_whose_window_was_freed():
    async def main(comm):
        memory = np.zeros(1)
        win = await MPI.Win.Create(memory, comm=comm)
        if comm.rank == 0:
            with pytest.raises(KeyError):
                async with win:
                    await asyncio.sleep(1) or {}[0]
            await comm.Barrier()
            assert memory[0] == 1
            return
        await win.Lock(0)
        await win.Put(np.ones(1), 0)
        await asyncio.sleep(2)
        await win.Put(np.full(1, 2.0), 0)
        with pytest.raises(MPI.MPIError, match="rank 0 has freed the window"):
            await win.Unlock(0)
        await comm.Barrier()
        with pytest.raises(MPI.MPIError):
            await win.Free()

    await simulate(main, ranks=2, hosts=1, latency=1e-3)
