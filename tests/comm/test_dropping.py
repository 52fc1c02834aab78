"""What a program drops without `Free` is freed for it, and nothing that it can still reach is."""

import asyncio
import gc
import itertools
import os
import random
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

pytestmark = pytest.mark.filterwarnings("ignore:the window made at:ResourceWarning")


async def make_communicators(comm):
    twin = await comm.Dup()
    side = await twin.Split(comm.rank % 2)
    bridge = await side.Create_intercomm(0, twin, 1 - comm.rank % 2)
    await (await bridge.Merge()).Create_group(comm.group.Incl([0]))
    await (await twin.Create_cart([comm.size])).Sub([True])
    await (await comm.Idup())[1]
    await twin.Shrink()
    twin.Send_init(np.zeros(1), 0)


async def make_windows(comm):
    win = await MPI.Win.Allocate(8, comm=comm)
    await win.Lock(0, MPI.LOCK_SHARED)
    await win.Accumulate(np.ones(1), 0)
    await MPI.Win.Create(np.zeros(1), comm=comm)
    await MPI.Win.Create_dynamic(comm=comm)


async def make_handles_that_their_attributes_refer_to(comm):
    for handle in await comm.Dup(), await MPI.Win.Allocate(8, comm=comm):
        keyval = handle.Create_keyval()
        handle.Set_attr(keyval, [handle])
        handle.Free_keyval(keyval)


async def leave_windows_by_errors(comm):
    with suppress(KeyError):
        async with MPI.Win.Allocate(8, comm=comm):
            raise KeyError
    with pytest.raises(MPI.MPIError, match="size is -1"):
        await MPI.Win.Allocate(-1 if comm.rank == 1 else 8, comm=comm)


@pytest.mark.parametrize(
    "make",
    [
        make_communicators,
        make_windows,
        make_handles_that_their_attributes_refer_to,
        leave_windows_by_errors,
    ],
)
@pytest.mark.slow
async def test_contexts_do_not_pile_up(make):
    async def main(comm):
        rank, counts = comm._live().owner, []
        for _ in range(12):
            await make(comm)
            await comm.Barrier()
            gc.collect()
            counts.append(len(rank.contexts) + len(rank.peer_table.queue_table.by_context))
        return counts

    for counts in await simulate(main, ranks=4, hosts=2, latency=1e-6):
        assert max(counts[8:]) <= max(counts[:4]) + 6


@pytest.mark.ranks(1)
async def test_dropped_handles_leave_memory_flat(comm, monkeypatch):
    monkeypatch.setattr("aiompi.core.dispatch.REMEMBERED_CLOSINGS", 0, raising=False)

    async def churn():
        for number in range(1, 101):
            twin = await comm.Dup()
            twin.group.Excl([0])
            vector = MPI.DOUBLE.Create_vector(1, 1, number).Commit()
            twin.Recv_init([np.zeros(1), 1, vector])
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = await churn()
        assert await churn() - before < 100 * 700
    finally:
        tracemalloc.stop()


@pytest.mark.ranks(2, transport="shm")
async def test_dropped_windows_give_their_descriptors_back(comm):
    await MPI.Win.Allocate(8, comm=comm)
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(40):
        await MPI.Win.Allocate(8, comm=comm)
    assert len(os.listdir("/proc/self/fd")) - before < 20


async def test_a_communicator_lasts_while_anything_can_use_it():
    async def main(comm):
        data = np.arange(1.0, 3.0)
        copy = MPI.Intracomm(await comm.Dup())
        persistent = (await comm.Dup()).Send_init(data, MPI.PROC_NULL)
        twin = await comm.Dup()
        receive = await twin.irecv()
        barrier = twin.Barrier()
        if comm.rank == 0:
            await twin.send("early", 1)
            del twin
        await comm.Dup()
        await barrier
        if comm.rank == 1:
            await twin.send("late", 0)
        await persistent.Start()
        await persistent.Wait()
        return await receive, await copy.allreduce(1)

    assert await simulate(main, ranks=2) == [("late", 2), ("early", 2)]


async def test_the_attributes_of_a_dropped_communicator_are_deleted():
    async def main(comm):
        deleted = []
        keyval = MPI.Comm.Create_keyval(
            None, lambda comm, _, value: deleted.append(value + comm.size)
        )
        (await comm.Dup()).Set_attr(keyval, 10)
        await comm.Dup()
        return deleted

    assert await simulate(main, ranks=1) == [[11]]


async def test_a_delete_callback_can_use_a_communicator_that_was_dropped_with_its_own():
    async def main(comm):
        sizes = []
        keyval = MPI.Comm.Create_keyval(
            None, lambda comm, _, value: sizes.extend(each.size for each in value)
        )
        inner, outer = await comm.Dup(), await comm.Dup()
        outer.Set_attr(keyval, (inner, outer))
        del inner, outer
        gc.collect()
        await comm.Dup()
        return sizes

    assert await simulate(main, ranks=1) == [[1, 1]]


@pytest.mark.parametrize("leavers", [{0}, {1}, {5}, {0, 1, 3}])
@pytest.mark.parametrize("early", [False, True])
async def test_a_dropped_window_is_released_without_the_ranks_that_left(leavers, early):
    async def main(comm):
        stayers = await comm.Split(comm.rank in leavers)
        win = await MPI.Win.Allocate(8, comm=comm)
        context = win._window.context
        if comm.rank in leavers:
            await asyncio.sleep(0 if early else 2)
            return True
        await asyncio.sleep(1)
        if comm.rank != 4:
            del win
        await stayers.Dup()
        await asyncio.sleep(2)
        assert not context.freed
        await stayers.Barrier()
        win = None
        await stayers.Dup()
        await asyncio.sleep(1)
        return context.freed

    assert all(await simulate(main, ranks=6, hosts=2, latency=1e-6))


@pytest.mark.parametrize("hosts", [1, 2])
async def test_a_dropped_window_warns_and_serves_and_holds_up_nobody(hosts):
    async def main(comm):
        win = await MPI.Win.Allocate(8, comm=comm)
        memory = np.frombuffer(win.tomemory())
        if comm.rank == 0:
            await win.Lock(0)
            copy = MPI.Win(win)
            del win
            with pytest.warns(ResourceWarning, match=r"made at .*test_dropping\.py.* without Free"):
                del copy
        await comm.Dup()
        if comm.rank == 1:
            async with win.locked(0):
                await win.Put(np.full(1, 7.0), 0)
            with pytest.raises(MPI.MismatchError, match="has freed"):
                await win.Fence()
        await comm.Barrier()
        return memory[0]

    assert await simulate(main, ranks=2, hosts=hosts) == [7, 0]


@pytest.mark.filterwarnings(
    "error::ResourceWarning", "error::pytest.PytestUnraisableExceptionWarning"
)
async def test_a_window_that_is_being_freed_is_not_dropped():
    async def main(comm):
        await (await MPI.Win.Allocate(8, comm=comm)).Free()
        return len(comm._live().owner.contexts.dropped)

    assert await simulate(main, ranks=2) == [0, 0]


def subsets(comm):
    """The 57 sets of two or more of six ranks."""
    sets = [ranks for size in range(2, 7) for ranks in itertools.combinations(range(6), size)]
    return [(ranks, comm.group.Incl(ranks)) for ranks in sets if comm.rank in ranks]


@pytest.mark.parametrize("tag", [0, "job"])
@pytest.mark.parametrize("cancels", [False, True])
async def test_idle_sets_of_ranks_keep_only_their_counters(tag, cancels):
    async def main(comm):
        rank, ids = comm._live().owner, []
        for turn in range(3):
            for ranks, group in subsets(comm):
                call = comm.Create_group(group, tag)
                if not (cancels and turn == 1):
                    made = await call
                    assert await made.allreduce(comm.rank) == sum(ranks)
                    ids.append(made._live().id)
                    made.Free()
                elif comm.rank == ranks[0]:
                    call.close()
                else:
                    with pytest.raises(MPI.MPIError, match="cancelled"):
                        await call
        assert len(set(ids)) == len(ids)
        return len(rank.contexts), len(rank.peer_table.queue_table.by_context)

    for contexts, all_queues in await simulate(main, ranks=6, hosts=2, latency=1e-6):
        assert contexts <= 22  # each rank is in 31 sets
        assert all_queues <= 50


@pytest.mark.parametrize("seed", range(3))
async def test_calls_match_after_cancellations_that_race_with_eviction(seed, monkeypatch):
    monkeypatch.setattr("aiompi.comm.subgroups.RECENT_SUBGROUPS", 0)

    async def main(comm):
        chance = random.Random(seed * 4 + comm.rank)
        groups = [comm.group.Excl([rank]) for rank in range(4) if rank != comm.rank]
        for group in groups * 8:
            with suppress(TimeoutError, MPI.MPIError):
                async with asyncio.timeout(chance.uniform(0, 6e-3)):
                    await comm.Create_group(group)
        await asyncio.sleep(1)
        return [await (await comm.Create_group(group)).allreduce(1) for group in groups]

    assert await simulate(main, ranks=4, hosts=4, latency=1e-3, seed=seed) == [[3] * 3] * 4
