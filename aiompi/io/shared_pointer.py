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
from collections.abc import Iterator

from aiompi._util.syscalls import memfd_create
from aiompi.io.disk import DiskFile, locked
from aiompi.leaf.window import ATOMIC, Control, map_file

WORD = 8


class SharedPointer:
    """One rank's side of the pointer. ``token`` is a random number that all ranks have."""

    def __init__(self, disk: DiskFile, path: str, token: int) -> None:
        self.disk = disk
        self.name = f"aiompi-pointer-{token:016x}"
        self.path = os.path.join(os.path.dirname(path), f".{self.name}")
        self.memory: Control | None = None
        self.base = self.added = 0

    @contextlib.contextmanager
    def new_memory(self) -> Iterator[int]:
        """Make the shared memory. Until the block ends, ranks can map it by this descriptor."""
        descriptor = memfd_create(self.name)
        try:
            os.ftruncate(descriptor, WORD)
            yield descriptor
        finally:
            os.close(descriptor)

    def map_memory(self, process: int, descriptor: int) -> io.FileIO | None:
        """Map what `new_memory` made in ``process``, if possible, and return it as an open file."""
        path = f"/proc/{process}/fd/{descriptor}"
        # Process ids differ between containers, so check the name.
        with contextlib.suppress(OSError):
            if ATOMIC and os.readlink(path).startswith(f"/memfd:{self.name}"):
                file = io.FileIO(path, "r+")
                self.memory = Control(map_file(file.fileno(), WORD))
                return file
        return None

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
