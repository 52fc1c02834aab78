"""Making, describing and freeing windows, and the synchronisation that needs no contention."""

import asyncio
import copy
import gc
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import aiompi as MPI
import aiompi.rma
from aiompi.testing import simulate

on_one_host = pytest.mark.ranks(3, transport="shm", timeout=30)


def test_the_names_are_exported_but_loaded_only_on_use():
    assert set(aiompi.rma.__all__) <= set(MPI.__all__)
    assert all(getattr(MPI, name) is getattr(aiompi.rma, name) for name in aiompi.rma.__all__)
    code = "import sys, aiompi; aiompi.run; assert 'aiompi.rma' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)


@on_one_host
async def test_a_window_describes_itself_until_it_is_freed(comm):
    memory = np.zeros((2, comm.rank + 1), order="F")
    win = await MPI.Win.Create(memory, 8, MPI.Info.Create({"no_locks": "false"}), comm)
    assert win.attrs == (memory.ctypes.data, memory.nbytes, 8)
    assert (win.flavor, win.model) == (MPI.WIN_FLAVOR_CREATE, MPI.WIN_UNIFIED)
    assert win.group.Compare(comm.group) == MPI.IDENT
    assert win.info["no_locks"] == "false"
    win.name = "halo"
    twin, deleted = MPI.Win(win), []
    assert (twin.name, twin) == ("halo", win)
    key = MPI.Win.Create_keyval(delete_fn=lambda win, key, value: deleted.append(value))
    assert win.Get_attr(key) is None
    win.Set_attr(key, "first")
    win.Set_attr(key, "second")
    assert (MPI.Win.Free_keyval(key), twin.Get_attr(key)) == (MPI.KEYVAL_INVALID, "second")
    np.frombuffer(win.tomemory())[1] = 5
    assert memory[1, 0] == np.frombuffer(win.__buffer__(0))[1] == 5
    assert copy.copy(win) == win
    with pytest.raises(ValueError, match="only a null window can be pickled"):
        pickle.dumps(win)
    win.Call_errhandler(MPI.ERR_OTHER)
    assert win.Get_errhandler() == MPI.ERRORS_RETURN
    assert MPI.Win.fromint(win.toint()) == win
    await win.Free()
    assert deleted == ["first", "second"]
    assert not twin
    assert twin == MPI.WIN_NULL == MPI.Win() == pickle.loads(pickle.dumps(twin))
    await twin.free()


@pytest.mark.ranks(1)
async def test_a_freed_window_can_still_be_taken_out_of_a_set(comm):
    async with MPI.Win.Allocate(8) as win:
        windows = {win}
    assert win in windows


@on_one_host
async def test_shared_memory_is_contiguous_and_outlives_its_window(comm):
    async with MPI.Win.Allocate_shared(8 * comm.rank, 8, comm=comm) as win:
        np.frombuffer(win.tomemory())[:] = comm.rank
        await win.Fence()
        parts = [np.frombuffer(win.Shared_query(rank)[0]) for rank in (0, 1, 2, MPI.PROC_NULL)]
        assert parts[2].ctypes.data == parts[1].ctypes.data + 8
    assert [part.tolist() for part in parts] == [[], [1], [2, 2], [1]]


@on_one_host
async def test_freed_windows_leave_no_descriptor_mapping_or_context(comm):
    async def use(constructor):
        async with await constructor(4096, comm=comm) as win, win.locked(0):
            await win.Put(b"x", 0)

    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("aiompi-window")

    await comm.alltoall([None] * comm.size)
    await use(MPI.Win.Allocate)
    await comm.Barrier()
    before = held()
    for constructor in [MPI.Win.Allocate, MPI.Win.Allocate_shared] * 5:
        await use(constructor)
    after = held()
    await comm.Barrier()  # or a rank that has finished leaves, and its connections close
    assert after == before


async def test_a_freed_window_is_deleted_without_the_garbage_collector():
    async def main(comm):
        def count():
            return sum(type(each) is kind for each in gc.get_objects())

        kind, memory = type(comm._live()), np.zeros(4)
        await (await MPI.Win.Create(memory, comm=comm)).Free()
        before = count()
        for _ in range(5):
            await (await MPI.Win.Create(memory, comm=comm)).Free()
        return count() - before

    gc.disable()
    try:
        assert await simulate(main, ranks=1) == [0]
    finally:
        gc.enable()


async def test_ranks_that_give_different_native_atomics_all_fail():
    async def main(comm):
        info = MPI.Info.Create({"native_atomics": "int8,float64" if comm.rank == 2 else "int8"})
        words = r"native_atomics \['int8'\], but rank 2 gave native_atomics \['float64', 'int8'\]"
        with pytest.raises(MPI.MismatchError, match=words):
            await MPI.Win.Allocate(8, info=info, comm=comm)

    await simulate(main, ranks=3, hosts=1)


@on_one_host
async def test_a_loop_on_sync_or_on_a_flush_lets_requests_be_served(comm, made):
    async with made(comm, "Create", 2) as w:
        await w.win.Lock_all()
        flag = np.zeros(1, "i8")
        if comm.rank == 0:
            while not w.own[0]:
                await w.win.Sync()
            await w.win.Put(np.ones(1, "i8"), 1, 0)
        elif comm.rank == 1:
            await w.win.Put(np.ones(1, "i8"), 0, 0)
            while not flag[0]:
                await w.win.Fetch_and_op(flag * 0, flag, 1, 0)
                await w.win.Flush(1)
        await w.win.Put(flag, MPI.PROC_NULL)
        await w.win.Unlock_all()


async def slow_partner(comm):
    async with MPI.Win.Allocate(8, comm=comm) as win:
        other = win.group.Incl([1 - comm.rank])
        if comm.rank == 0:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(win.Start(other), 1)
            await win.Start(other)
            await win.Put(b"arrived!", 1)
            await asyncio.sleep(5)
            await win.Complete()
        else:
            await asyncio.sleep(2)
            await win.Post(other)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(win.Wait(), 1)
            assert not win.Test()
            assert await win.Wait()
        return bytes(win.tomemory())


@pytest.mark.parametrize("hosts", [1, 2])
async def test_start_and_wait_can_time_out_and_be_called_again(hosts):
    assert await simulate(slow_partner, ranks=2, hosts=hosts) == [bytes(8), b"arrived!"]


async def crossed_locks(comm):
    win = await MPI.Win.Allocate(8, comm=comm)
    await win.Lock(comm.rank)
    await comm.Barrier()
    await win.Lock(1 - comm.rank)


@pytest.mark.parametrize(
    ("hosts", "words"), [(1, "rank 1 holds the lock"), (2, "a cycle of 2 ranks")]
)
async def test_a_deadlock_on_locks_is_reported_with_its_line(hosts, words):
    with pytest.raises(MPI.DeadlockError, match=words) as caught:
        await simulate(crossed_locks, ranks=2, hosts=hosts)
    assert "Lock(rank=1) on rank 0" in str(caught.value)
    assert f"{__file__}:" in str(caught.value)


@pytest.mark.parametrize("call", ["Sync", "Fence", "Flush"])
async def test_a_forgotten_await_fails_the_job(call):
    async def main(comm):
        win = await MPI.Win.Allocate(8)
        getattr(win, call)(*[0] * (call == "Flush"))
        await asyncio.sleep(1)

    with pytest.raises(MPI.MPIError, match=rf"{call}\(...\) was never awaited"):
        await simulate(main, ranks=1)
