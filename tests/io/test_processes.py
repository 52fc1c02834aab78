"""What needs real processes: threads, locks, limits, and a rank that blocks its loop."""

import asyncio
import contextlib
import os
import resource
import threading
import time

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import Cyclic, DistArray
from aiompi.io import disk

from .test_access import CREATE, cyclic_view
from .test_failures import error_of

pytestmark = pytest.mark.ranks(2, timeout=60)


@pytest.fixture
async def path(comm, tmp_path):
    return await comm.bcast(tmp_path / "file")


@contextlib.contextmanager
def size_limit(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


async def test_a_loop_on_test_completes_requests_without_the_event_loop(comm, path):
    data, result = np.arange(comm.rank, 100_000, 2.0), np.empty(50_000)
    async with await MPI.File.Open(comm, path, CREATE) as file:
        await cyclic_view(file, cb_buffer_size="100000")
        for start, buffer in (file.Iwrite_at_all, data), (file.Iread_at, result):
            request, status = await start(0, buffer), MPI.Status()
            while not request.Test(status):
                pass
            assert status.Get_count(MPI.DOUBLE) == 50_000
    assert np.array_equal(result, data)


@pytest.mark.parametrize("in_memory", [True, False])
async def test_the_shared_pointer_moves_while_a_rank_blocks(comm, path, monkeypatch, in_memory):
    if not in_memory:
        monkeypatch.setattr("aiompi.io.shared_pointer.ATOMIC", False)
    pipe = path.with_name("pipe")
    if comm.rank == 0:
        os.mkfifo(pipe)
    async with await MPI.File.Open(comm, path, CREATE) as file:
        if comm.rank == 0:
            pipe.read_bytes()  # blocks the loop until rank 1 has written
        else:
            await file.Write_shared(b"first")
            pipe.write_bytes(b"")
        for _ in range(50):
            await file.Write_shared(b"%d" % comm.rank * 3)
    data = path.read_bytes()
    assert data[:5] == b"first"
    assert (
        sorted(data[at : at + 3] for at in range(5, len(data), 3)) == [b"000"] * 50 + [b"111"] * 50
    )


async def test_concurrent_writers_of_alternate_bytes_lose_nothing(comm, path):
    async with await MPI.File.Open(comm, path, CREATE) as file:
        await cyclic_view(file, MPI.BYTE)
        await file.Write(b"ab"[comm.rank : comm.rank + 1] * 5000)
    assert path.read_bytes() == b"ab" * 5000


async def test_in_atomic_mode_a_reader_waits_for_the_whole_write(comm, path, monkeypatch):
    """Rank 0's write stops after its first run, until the kernel shows that rank 1 waits."""
    pwrite, halfway = os.pwrite, threading.Event()

    def pausing(descriptor, data, offset):
        if offset:
            halfway.set()
            inode = f":{os.fstat(descriptor).st_ino} "
            while not any("->" in line and inode in line for line in locks()):
                os.sched_yield()
        return pwrite(descriptor, data, offset)

    def locks():
        with open("/proc/locks") as table:
            return table.readlines()

    async with await MPI.File.Open(comm, path, CREATE) as file:
        await file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
        file.atomicity = True
        if comm.rank == 0:
            monkeypatch.setattr(os, "pwrite", pausing)
            request = await file.Iwrite_at(0, b"ab")
            await asyncio.to_thread(halfway.wait)
            await comm.Barrier()
            await request
        else:
            await comm.Barrier()
            await file.Read_at(0, result := bytearray(2))
            assert result == b"ab"


async def test_the_loop_runs_while_the_disk_hangs_and_cancelling_waits(comm, path, monkeypatch):
    pwrite, entered, release = os.pwrite, threading.Event(), threading.Event()

    def hanging(*arguments):
        entered.set()
        assert release.wait(30)
        return pwrite(*arguments)

    monkeypatch.setattr(disk, "DIRECT_CHUNK", 2)
    monkeypatch.setattr(disk, "QUICK_DEVICES", {})  # or an earlier test's timing skips the thread
    monkeypatch.setattr(os, "pwrite", hanging)
    async with await MPI.File.Open(comm, path, CREATE) as file:
        running = asyncio.create_task(file.Write_at(6 * comm.rank, b"abcdef"))
        await asyncio.to_thread(entered.wait)
        queued = await file.Iwrite_at(20, b"never")
        running.cancel()
        queued.cancel()
        await comm.Barrier()
        assert (running.done(), queued.cancelled()) == (False, True)
        release.set()
        await asyncio.wait([running])
        assert running.cancelled()
    assert path.read_bytes() == b"ab\0\0\0\0ab"


async def test_small_writes_skip_the_thread_only_while_they_are_quick(comm, path, monkeypatch):
    submit, pwrite, submitted = disk.DiskFile.submit, os.pwrite, []

    async def goes_to_thread(data):
        submitted.clear()
        await file.Write(data)
        return bool(submitted)

    monkeypatch.setattr(disk.DiskFile, "submit", lambda *a: submitted.append(1) or submit(*a))
    monkeypatch.setattr(disk, "file_system_of", lambda descriptor: disk.EXT4)
    monkeypatch.setattr(disk, "STALL_PENALTY", 0)
    monkeypatch.setattr(disk, "QUICK_DEVICES", {})
    async with await MPI.File.Open(comm, path, CREATE) as file:
        assert await goes_to_thread(b"x")
        while await goes_to_thread(b"x"):
            pass  # on a busy machine, the first may not be quick
        # Only a view with gaps is written through `os`, and so can be slowed down.
        await file.Set_view(0, MPI.BYTE, MPI.BYTE.Create_resized(0, 2).Commit())
        with monkeypatch.context() as patch:
            patch.setattr(disk, "STALL_PENALTY", 1e6)
            patch.setattr(os, "pwrite", lambda *a: time.sleep(2 * disk.STALL) or pwrite(*a))
            await goes_to_thread(b"xy")
        await file.Set_view(0)
        assert [await goes_to_thread(b"x") for _ in range(3)] == [True] * 3


@pytest.mark.parametrize("system", ["EXT4", "NFS"])
async def test_sync_follows_every_ranks_writes(comm, path, monkeypatch, system):
    """One fsync is enough only on a local file system. Rank 1's write is held up in its thread."""
    pwrite, release, stored = os.pwrite, threading.Event(), []
    monkeypatch.setattr(disk, "file_system_of", lambda descriptor: getattr(disk, system))
    monkeypatch.setattr(disk, "QUICK_DEVICES", {})
    monkeypatch.setattr(os, "pwrite", lambda *a: release.wait(30) and pwrite(*a))
    monkeypatch.setattr(os, "fsync", lambda descriptor: stored.append(path.read_bytes()))
    async with await MPI.File.Open(comm, path, CREATE) as file:
        writing = await file.Iwrite_at(0, b"late" * comm.rank)
        syncing = asyncio.create_task(file.Sync())
        if comm.rank == 0:
            await file.Get_size()  # this waits for an fsync that has begun
        await comm.Barrier()
        release.set()
        await asyncio.gather(writing, syncing)
    assert (
        await comm.allgather(stored) == {"EXT4": [[b"late"], []], "NFS": [[b""], [b"late"]]}[system]
    )


async def test_preallocating_a_large_hole_is_left_to_the_thread(comm, path, monkeypatch):
    threads = []
    monkeypatch.setattr(disk, "file_system_of", lambda descriptor: disk.EXT4)
    monkeypatch.setattr(os, "posix_fallocate", lambda *_: threads.append(threading.get_ident()))
    async with await MPI.File.Open(comm, path, CREATE) as file:
        await file.Set_size(1 << 30)
        file._state.disk.quick_until = float("inf")
        await file.Preallocate(1 << 30)
        file._state.disk.quick_until = 0.0
    assert len(threads) == (comm.rank == 0)
    assert threading.get_ident() not in threads


async def test_a_short_write_on_one_rank_raises_on_both(comm, path):
    async with await MPI.File.Open(comm, path, CREATE) as file:
        with size_limit(1500):
            error = await error_of(file.Write_at_all(1000 * comm.rank, bytes(1000)))
    assert error.error_class == MPI.ERR_IO
    assert f"{str(path)!r}) on rank 1: [Errno 27] File too large" in str(error)
    assert path.stat().st_size == 1500


async def test_a_save_that_fails_leaves_the_old_file(comm, path):
    array = await DistArray.distribute(comm, np.arange(100.0), Cyclic())
    await array.save(path)
    larger = await DistArray.zeros(comm, 100_000, Cyclic())
    with size_limit(500_000):
        error = await error_of(larger.save(path))
    await comm.Barrier()
    assert (error.error_class, str(path) in str(error)) == (MPI.ERR_IO, True)
    assert (np.load(path).tolist(), os.listdir(path.parent)) == (list(range(100)), ["file"])


async def test_a_denied_permission_on_one_rank_raises_on_both(comm, path):
    path.touch()
    await comm.Barrier()
    is_root = os.geteuid() == 0
    if comm.rank == 1 and is_root:
        os.seteuid(65534)
    elif comm.rank == 1:
        path.chmod(0o400)
    try:
        error = await error_of(MPI.File.Open(comm, path, MPI.MODE_WRONLY))
    finally:
        if is_root:
            os.seteuid(0)
    assert (error.error_class, str(path) in str(error)) == (MPI.ERR_ACCESS, True)
