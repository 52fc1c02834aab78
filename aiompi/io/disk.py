"""`DiskFile`: one rank's descriptor of an open file, and the thread that makes its system calls.

The thread runs a file's calls one at a time, in order. A write changes exactly the bytes that it
was given: nothing is read and written back, so ranks that write disjoint bytes need no lock.

A switch to the thread and back takes ten times as long as a small copy to or from the page cache.
So the event loop's thread makes a small transfer itself if it is known to be quick: the file system
is local, and a transfer was timed as quick within the last second. A read then passes
``RWF_NOWAIT``, and goes to the thread if the data are not cached.
"""

import contextlib
import ctypes
import fcntl
import io
import os
import stat
import struct
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from mmap import PAGESIZE
from time import monotonic, sleep, thread_time
from typing import Any

import numpy as np

from aiompi._util.syscalls import libc
from aiompi.core.progress import ProgressEngine
from aiompi.io.blocks import Bytes, Table, bounds_of, copy, runs_of
from aiompi.io.datarep import UserData
from aiompi.io.fields import DiskFields
from aiompi.io.operation import FileOperation, ThreadCall, wait_for
from aiompi.io.view import View
from aiompi.leaf import files
from aiompi.leaf.memory import Span

EXT4, XFS, BTRFS, F2FS = 0xEF53, 0x58465342, 0x9123683E, 0xF2F52010
TMPFS, OVERLAY, NFS = 0x01021994, 0x794C7630, 0x6969
LOCAL_FILE_SYSTEMS = {EXT4, XFS, BTRFS, F2FS, TMPFS, OVERLAY}
F_OFD_SETLK, F_OFD_SETLKW, RWF_NOWAIT = 37, 38, 8
"""Python has these only if it was built against a recent C library, and conda's was not."""
UNUSED_BYTE = (1 << 63) - 2, (1 << 63) - 1
OPENAT2, AT_FDCWD, RESOLVE_CACHED = 437, -100, 0x20

SMALL_TRANSFER = 1 << 20
PACKING_COST = 8
"""A byte that must be packed counts as this many of a small transfer."""
RUN_COST = 8192
"""A system call takes about as long as copying this many bytes."""
QUICK_TRANSFER = 2e-3
QUICK_FOR = 1.0
STALL, STALL_PENALTY = 5e-3, 50
"""A transfer that takes longer than `STALL` sends all others to the thread, for this many times
the excess. A shorter delay may only mean that another process had the core."""
GIL_INTERVAL, GIL_PAUSE, IDLE_INTERVAL = 1e-3, 20e-6, 32e-3

QUICK_DEVICES: dict[int, float] = {}
"""The ``quick_until`` of the file that was closed last on each device, for the next one there."""
DELETING = threading.Lock()

DIRECT_CHUNK = 8 << 20
"""The bytes between two checks for cancellation."""
PACKED_CHUNK = 1 << 20
"""The same where data are packed or converted, which holds the GIL."""
RUNS_IN_WRITE, RUNS_IN_READ, FEW_RUNS = 1 << 14, 1 << 17, 4
SIEVE_BUFFER = 4 << 20


def set_lock(descriptor: int, command: int, kind: int, start: int, stop: int) -> None:
    """Take or give up a byte-range lock. It belongs to the open file, not to the process."""
    fcntl.fcntl(descriptor, command, struct.pack("hhqqi4x", kind, 0, start, stop - start, 0))


@contextlib.contextmanager
def locked(descriptor: int, exclusive: bool, start: int, stop: int) -> Iterator[None]:
    """Wait for a byte-range lock, and hold it."""
    set_lock(descriptor, F_OFD_SETLKW, fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK, start, stop)
    try:
        yield
    finally:
        set_lock(descriptor, F_OFD_SETLK, fcntl.F_UNLCK, start, stop)


def yield_core() -> None:
    """Between two long steps of the file's thread, let the loop's thread have this core."""
    libc.sched_yield()  # that of `os` keeps the GIL


def staging_buffer(nbytes: int) -> Bytes:
    """New memory that starts in the middle of a page.

    Large arrays start 16 bytes into a page, and some processors copy five times slower to an
    address that is only a few bytes further into its page than the source.
    """
    memory = np.empty(nbytes + PAGESIZE, np.uint8)
    return memory[(PAGESIZE // 2 - memory.ctypes.data) % PAGESIZE :][:nbytes]


def file_system_of(descriptor: int) -> int:
    """The magic number of the file system, or 0 if it is unknown."""
    statfs = (ctypes.c_long * 32)()
    libc.fstatfs(descriptor, statfs)
    return int(statfs[0]) & 0xFFFFFFFF


def opens_at_once(path: str) -> bool:
    """Whether ``path`` is a local regular file that the kernel can find without a disk."""
    how = struct.pack("QQQ", os.O_PATH | os.O_CLOEXEC, 0, RESOLVE_CACHED)
    descriptor = libc.syscall(OPENAT2, AT_FDCWD, os.fsencode(path), how, ctypes.c_size_t(len(how)))
    if descriptor < 0:
        return False
    try:
        is_local = file_system_of(descriptor) in LOCAL_FILE_SYSTEMS
        return is_local and stat.S_ISREG(os.fstat(descriptor).st_mode)
    finally:
        os.close(descriptor)


class DiskFile(DiskFields):
    """A method that makes system calls runs in the thread, unless it says "on the loop"."""

    def __init__(self, engine: ProgressEngine) -> None:
        self.engine = engine
        self.executor: ThreadPoolExecutor | None = None
        self.last_call: ThreadCall | None = None
        self.file: io.FileIO | None = None
        """It closes the descriptor, with a `ResourceWarning`, if the program drops the file."""
        self.host_lock: io.FileIO | None = None
        """If all ranks are on this host, an anonymous file that each of them has open."""
        self.name_to_delete: str | None = None
        """Rank 0 has it for ``MODE_DELETE_ON_CLOSE``, until the file is deleted."""
        self.descriptor = -1
        self.local = self.nfs = self.atomic = self.sharing_gil = False
        self.shares_cache = False
        """Whether several ranks have the file open, all through one local file system."""
        self.was_emptied = False
        """Closing a file that was emptied makes ext4 write it out."""
        self.nowait = self.device = 0
        self.quick_until = self.slow_until = 0.0

    def submit(self, function: Callable[..., Any], *arguments: Any) -> ThreadCall:
        """Start a call in the thread."""
        call = partial(function, *arguments)
        if self.executor is None:
            self.executor = ThreadPoolExecutor(1, "aiompi file")
        self.last_call = ThreadCall(self.engine, self.executor, call, self.is_idle())
        if not (self.last_call.done or self.sharing_gil) and self.engine.clock is None:
            self._share_gil_after(GIL_INTERVAL)
        return self.last_call

    def end_thread(self) -> None:
        """On the loop: let the thread end when it has done what it was given."""
        if self.executor is not None:
            self.executor.shutdown(wait=False)

    def _share_gil_after(self, delay: float) -> None:
        """While the thread has work and the loop's thread is busy, let that pause now and then.

        A busy loop releases the GIL often, but takes it back before another thread can wake up.
        """
        used = thread_time()

        def check() -> None:
            self.sharing_gil = False
            if not self.is_idle():
                if busy := thread_time() - used > delay / 2:
                    sleep(GIL_PAUSE)
                self._share_gil_after(GIL_INTERVAL if busy else min(2 * delay, IDLE_INTERVAL))

        self.sharing_gil = True
        self.engine.call_later(delay, check)

    async def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Make a call in the thread, and return its result."""
        return await wait_for(self.submit(function, *arguments))

    def is_idle(self) -> bool:
        """Whether the thread has finished all that it was given."""
        return self.last_call is None or self.last_call.done

    def open(self, path: str, flags: int, permissions: int) -> os.stat_result:
        """Open the file."""
        mode = {os.O_RDONLY: "r", os.O_WRONLY: "w", os.O_RDWR: "r+"}[flags & os.O_ACCMODE]
        self.file = io.FileIO(path, mode, opener=lambda *_: os.open(path, flags, permissions))
        self.descriptor = self.file.fileno()
        status, system = os.fstat(self.descriptor), file_system_of(self.descriptor)
        # Some NFS servers have no locks. Their files can still be read.
        self.nfs = system == NFS and (mode != "r" or self._has_locks())
        # A simulation must not depend on how long a call really takes.
        if stat.S_ISREG(status.st_mode) and self.engine.clock is None:
            self.local = system in LOCAL_FILE_SYSTEMS
            self.device, self.quick_until = status.st_dev, QUICK_DEVICES.get(status.st_dev, 0.0)
        if self.local and mode != "w":
            self.nowait = RWF_NOWAIT
            try:
                os.preadv(self.descriptor, [bytearray(1)], status.st_size, RWF_NOWAIT)
            except (OSError, NotImplementedError) as error:  # tmpfs does not know the flag
                self.nowait = RWF_NOWAIT if isinstance(error, BlockingIOError) else 0
        return status

    def _has_locks(self) -> bool:
        with contextlib.suppress(OSError), locked(self.descriptor, False, *UNUSED_BYTE):
            return True
        return False

    def close(self) -> None:
        """Close the file, if it is open."""
        self.descriptor = -1
        if self.local:
            QUICK_DEVICES[self.device] = self.quick_until
        for file in self.host_lock, self.file:
            if file is not None:
                file.close()

    def delete_if_due(self) -> None:
        """In either thread: delete ``name_to_delete``. Nothing is deleted after this returns."""
        if self.name_to_delete is not None:
            with DELETING, contextlib.suppress(FileNotFoundError):
                try:
                    if self.name_to_delete is not None:
                        os.unlink(self.name_to_delete)
                finally:
                    self.name_to_delete = None

    def closes_at_once(self) -> bool:
        """On the loop: whether `close` needs no disk. A deleted file's blocks would be freed."""
        return self.knows_size() and not self.was_emptied and os.fstat(self.descriptor).st_nlink > 0

    def resizes_at_once(self, nbytes: int, truncates: bool) -> bool:
        """On the loop: whether a change to this size is no more work than a small transfer.

        Preallocating also fills the holes that the file has already.
        """
        quick = self.knows_size() and monotonic() < self.quick_until
        return quick and abs(nbytes - (self.size_now() if truncates else 0)) <= SMALL_TRANSFER

    def try_lock(self, writing: bool, start: int, stop: int) -> bool:
        """On the loop: take the lock of atomic mode, if nobody holds it."""
        kind = fcntl.F_WRLCK if writing else fcntl.F_RDLCK
        try:
            set_lock(self.descriptor, F_OFD_SETLK, kind, start, stop)
        except OSError:
            return False
        return True

    def unlock(self, start: int, stop: int) -> None:
        """On the loop: undo `try_lock`."""
        set_lock(self.descriptor, F_OFD_SETLK, fcntl.F_UNLCK, start, stop)

    def knows_size(self) -> bool:
        """On the loop: whether `size_now` needs no disk. An open file's inode is in memory."""
        return self.local and self.is_idle()

    def size_now(self) -> int:
        """The file's size. No access uses the descriptor's own offset."""
        return os.lseek(self.descriptor, 0, os.SEEK_END)

    async def size(self) -> int:
        """On the loop: return the file's size after all earlier calls."""
        if self.knows_size():
            return self.size_now()
        size: int = await self.call(self._current_size)
        return size

    def _current_size(self) -> int:
        assert self.file is not None
        with self.lock_for(not self.file.readable(), *UNUSED_BYTE):  # NFS caches the size too
            return os.fstat(self.descriptor).st_size

    def note_duration(self, began: float) -> None:
        """Decide from a small transfer that has just ended where the next ones run."""
        now = monotonic()
        if now - began > QUICK_TRANSFER:
            self.quick_until = 0.0
            self.slow_until = max(self.slow_until, now + STALL_PENALTY * (now - began - STALL))
        elif now > self.slow_until:
            self.quick_until = now + QUICK_FOR

    async def transfer(
        self, operation: FileOperation, writing: bool, view: View, position: int, data: UserData
    ) -> int:
        """On the loop: read or write all of ``data``, and return how many bytes there were."""
        if not data.size or operation.cancelled:
            return 0
        view.check_range(position, data.size)
        calls = RUN_COST * (view.runs_in(data.size) - 1)
        if calls and not writing:  # sieving
            calls = min(calls, view.offset_of(position + data.size - 1) - view.offset_of(position))
        copies = data.size * (1 if data.is_plain else PACKING_COST)
        small = self.local and calls + copies <= SMALL_TRANSFER

        def run(flags: int) -> int:
            began = monotonic()
            operation.busy = True  # before `cancelled` is read, so one side sees the other
            count = self._transfer(operation, writing, view, position, data, flags)
            if small:
                self.note_duration(began)
            return count

        try:
            may_run_here = small and not (self.atomic or data.calls_user)
            if may_run_here and monotonic() < self.quick_until and self.is_idle():
                with contextlib.suppress(BlockingIOError):
                    return run(self.nowait)
            count: int = await self.call(run, 0)
            return count
        finally:
            operation.set_idle()

    def lock_for(
        self, writing: bool, start: int, stop: int
    ) -> contextlib.AbstractContextManager[Any]:
        """The lock that an access to these offsets needs, if any.

        Without one, an NFS client reads old bytes from its cache, also after an ``fsync``. It may
        also write back a whole page, with old bytes of another host.
        """
        if self.atomic or self.nfs:
            return locked(self.descriptor, writing, start, stop)
        return contextlib.nullcontext()

    def lock_for_aggregator(self, start: int, stop: int) -> contextlib.AbstractContextManager[Any]:
        """The lock for an aggregator's write.

        A local file system lets one writer at a time into a file, and the others spin. On this lock
        they sleep, which leaves their cores free for the next round's exchange.
        """
        if self.local and self.host_lock is not None:
            return locked(self.host_lock.fileno(), True, 0, 1)
        return self.lock_for(True, start, stop)

    def _transfer(
        self,
        operation: FileOperation,
        writing: bool,
        view: View,
        position: int,
        data: UserData,
        flags: int,
    ) -> int:
        chunk = DIRECT_CHUNK if data.is_plain else PACKED_CHUNK
        runs = RUNS_IN_WRITE if writing else RUNS_IN_READ
        chunk = min(chunk, runs * max(1, view.size // view.pattern.runs))
        done = 0
        offsets = view.offset_of(position), view.offset_of(position + data.size - 1) + 1
        with self.lock_for(writing, min(offsets), max(offsets)):
            while done < data.size and not operation.cancelled:
                if done:
                    yield_core()
                nbytes = min(chunk, data.size - done)
                start = position + done
                if data.is_plain:
                    packed = data.plain()[done : done + nbytes]
                else:
                    packed = staging_buffer(nbytes)
                if writing:
                    if not data.is_plain:
                        data.load(done, packed)
                    self._transfer_packed(True, view.table(start, start + nbytes), packed, 0)
                else:
                    count = self._read_packed(view, start, packed, flags)
                    if not data.is_plain:
                        data.store(done, packed[:count])
                    if count < nbytes:
                        return done + count
                done += nbytes
        return done

    def write_run(self, memory: memoryview, offset: int) -> None:
        """Write all of ``memory``. The call after a short write gives the reason for it."""
        while (count := os.pwrite(self.descriptor, memory, offset)) < len(memory):
            if not count:
                raise OSError(f"nothing more could be written at byte {offset}")
            memory, offset = memory[count:], offset + count

    def read_run(self, memory: memoryview, offset: int, flags: int = 0) -> int:
        """Fill ``memory``, and return how many bytes there were before the end of the file."""
        done = 0
        while done < len(memory):
            if not (count := os.preadv(self.descriptor, (memory[done:],), offset + done, flags)):
                break
            done += count
        return done

    def write_pieces(self, pieces: list[memoryview], offset: int) -> None:
        """As `write_run`, for data that lie in several pieces."""
        count = os.pwritev(self.descriptor, pieces, offset)
        for piece in pieces:
            if count < len(piece):
                self.write_run(piece[count:], offset + count)
            count, offset = max(0, count - len(piece)), offset + len(piece)

    def read_pieces(self, pieces: list[memoryview], offset: int) -> bool:
        """Fill ``pieces`` from one run of the file. False means that the file ended first."""
        count = os.preadv(self.descriptor, pieces, offset)
        for piece in pieces:
            if count < len(piece) and count + self.read_run(piece[count:], offset + count) < len(
                piece
            ):
                return False
            count, offset = max(0, count - len(piece)), offset + len(piece)
        return True

    def transfer_runs(
        self,
        writing: bool,
        memory: Bytes,
        offsets: Table,
        positions: Table,
        lengths: Table,
        flags: int = 0,
    ) -> int:
        """Read or write runs that lie at ``positions`` in ``memory``, and return their bytes."""
        runs, skipped = np.column_stack((offsets, positions, lengths)), 0
        if len(runs) > FEW_RUNS:
            # While the loop's thread computes, taking the GIL back after each run would take 5 ms.
            skipped = files.transfer_runs(self.descriptor, writing, Span(memory), Span(runs), flags)
        done = int(lengths[:skipped].sum())
        for offset, position, length in runs[skipped:].tolist():
            piece = memory.data[position : position + length]
            if writing:
                self.write_run(piece, offset)
            elif (count := self.read_run(piece, offset, flags)) < length:
                return done + count
            done += length
        return done

    def _transfer_packed(self, writing: bool, table: Table, packed: Bytes, flags: int) -> int:
        offsets, lengths = runs_of(table)
        return self.transfer_runs(
            writing, packed, offsets, lengths.cumsum() - lengths, lengths, flags
        )

    def _read_packed(self, view: View, start: int, packed: Bytes, flags: int) -> int:
        """Runs that are close together are read with their gaps, which is data sieving."""
        table = view.table(start, start + len(packed))
        if len(table) > 1 or table[0, 2] > 1:
            low, high = bounds_of(table)
            if high - low < RUN_COST * (int(table[:, 2].sum()) - 1):
                if high - low > SIEVE_BUFFER:
                    half = len(packed) // 2
                    done = self._read_packed(view, start, packed[:half], flags)
                    if done == half:
                        done += self._read_packed(view, start + half, packed[half:], flags)
                    return done
                extent = staging_buffer(high - low)
                if self.read_run(extent.data, low, flags) == len(extent):
                    table[:, 0] -= low
                    copy(table, extent, packed, False)
                    return len(packed)
        return self._transfer_packed(False, table, packed, flags)
