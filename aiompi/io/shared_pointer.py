"""The shared file pointer. Moving it needs no help from another rank, which may be computing.

The pointer is ``base`` plus a counter. Only independent calls add to the counter, and nothing ever
resets it. A collective call changes ``base`` alike on every rank. It learns the counter as the sum
of what each rank has ``added``, so it never has to read it.

Ranks of one host keep the counter in shared memory. Otherwise it is in a hidden file beside the
data, which the first independent call creates.
"""

import contextlib
import io
import os

from aiompi._util.syscalls import memfd_create
from aiompi.io.disk import DiskFile, locked
from aiompi.leaf.memory import Span
from aiompi.leaf.window import ATOMIC, Control, map_file

WORD = 8


class SharedPointer:
    """One rank's side of the pointer of the file at ``data_path``."""

    def __init__(self, disk: DiskFile, data_path: str) -> None:
        self.disk, self.data_path = disk, data_path
        self.token = 0
        """A random number that all ranks have."""
        self.offered = -1
        self.memory: Control | None = None
        self.base = self.added = 0

    @property
    def name(self) -> str:
        """The name of the shared memory."""
        return f"aiompi-pointer-{self.token:016x}"

    @property
    def path(self) -> str:
        """The hidden file."""
        return os.path.join(os.path.dirname(self.data_path), f".{self.name}")

    def offer(self, with_memory: bool) -> tuple[int, int, int]:
        """On rank 0: return a new token, and the arguments for every rank's `map_memory`."""
        self.token = int.from_bytes(os.urandom(7))
        if with_memory:
            self.offered = memfd_create(self.name)
            os.ftruncate(self.offered, WORD)
        return self.token, os.getpid(), self.offered

    def withdraw_offer(self) -> None:
        """No rank will call `map_memory` any more."""
        if self.offered >= 0:
            os.close(self.offered)

    def map_memory(self, process: int, descriptor: int) -> io.FileIO | None:
        """Map what `offer` made in ``process``, if possible, and return it as an open file."""
        path = f"/proc/{process}/fd/{descriptor}"
        # Process ids differ between containers, so check the name.
        with contextlib.suppress(OSError):
            if ATOMIC and os.readlink(path).startswith(f"/memfd:{self.name}"):
                file = io.FileIO(path, "r+")
                self.memory = Control(map_file(file.fileno(), WORD))
                return file
        return None

    def use_private_memory(self) -> None:
        """For a file that only this rank has open."""
        if ATOMIC:
            self.memory = Control(Span(bytearray(WORD)))

    def add_in_memory(self, nbytes: int) -> int:
        """`fetch_and_add`, if the counter is in ``memory``."""
        assert self.memory is not None
        self.added += nbytes
        return self.base + self.memory.add(0, nbytes)

    async def fetch_and_add(self, nbytes: int) -> int:
        """Move the pointer, and return the position that it had."""
        if self.memory is not None:
            return self.add_in_memory(nbytes)
        counter: int = await self.disk.call(self._add_in_file, nbytes)
        self.added += nbytes
        return self.base + counter

    def _add_in_file(self, nbytes: int) -> int:
        if not nbytes and not os.path.exists(self.path):
            return 0
        descriptor = os.open(self.path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with locked(descriptor, True, 0, WORD):
                counter = int.from_bytes(os.pread(descriptor, WORD, 0), "little")
                os.pwrite(descriptor, (counter + nbytes).to_bytes(WORD, "little"), 0)
        finally:
            os.close(descriptor)
        return counter
