"""Files that the ranks on one host can map: for a window's memory, and for its control words."""

import os

from aiompi._util import syscalls
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span
from aiompi.leaf.window import map_file
from aiompi.rma.channel import set_to_zero

PAGE = 4096
POOL_FILE_SIZE = 1 << 20
HOST_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
FileAddress = tuple[int, int, int, int]
"""Identifies a `SharedFile`: the process id, its descriptor, the id in its name, and its length."""


def subspan(span: Span, offset: int, nbytes: int) -> Span:
    """Return a view of part of ``span``."""
    piece = Span()
    piece.narrow(span, offset, nbytes)
    return piece


def check_fits_host(nbytes: int, what: str) -> None:
    """Raise if ``nbytes`` exceeds the host's memory.

    Pages are allocated on first use, so otherwise the kernel would kill the process later.
    """
    if nbytes > HOST_MEMORY:
        raise ArgumentValueError(
            f"{what} is {nbytes} bytes, but this host has {HOST_MEMORY}", ErrorClass.NO_MEM
        )


def _file_name(file_id: int) -> str:
    return f"aiompi-window-{file_id:016x}"


class SharedFile:
    """Zeroed memory in a memfd. Another process can open it without any help from this one."""

    descriptor = -1

    def __init__(self, nbytes: int) -> None:
        """With 0 bytes, it is not mapped until `resize`."""
        file_id = int.from_bytes(os.urandom(8)) >> 1
        self.descriptor = syscalls.memfd_create(_file_name(file_id))
        self.address: FileAddress = os.getpid(), self.descriptor, file_id, nbytes
        self.span = Span()
        if nbytes:
            self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        """Set its length, and map all of it."""
        os.ftruncate(self.descriptor, nbytes)
        self.span = map_file(self.descriptor, nbytes)

    def close(self) -> None:
        """Close the descriptor, so that no more processes can open it. Mappings stay valid."""
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


def map_shared_file(address: FileAddress, resize: bool = False) -> Span:
    """Map another process's `SharedFile`, or raise OSError. ``resize`` sets its length first."""
    process, number, file_id, nbytes = address
    # Process ids are reused, and differ between containers: open nothing but the named file.
    found = os.open(f"/proc/{process}/fd/{number}", os.O_PATH)
    try:
        if not os.readlink(f"/proc/self/fd/{found}").startswith(f"/memfd:{_file_name(file_id)}"):
            raise OSError(f"process {process} does not have the window's file")
        descriptor = os.open(f"/proc/self/fd/{found}", os.O_RDWR)
        try:
            if resize:
                os.ftruncate(descriptor, nbytes)
            return map_file(descriptor, nbytes)
        finally:
            os.close(descriptor)
    finally:
        os.close(found)


ControlBlock = tuple[FileAddress, int, Span]
"""A file, an offset in it, and the memory there."""


class ControlPool:
    """One rank's control words for windows over the program's own memory.

    Many windows share a file, so that a window costs no descriptor and no system call.
    """

    def __init__(self) -> None:
        self.files: list[SharedFile] = []
        self.used = 0
        self.free: dict[int, list[ControlBlock]] = {}
        """By length."""

    def take(self, nbytes: int) -> ControlBlock:
        """Return a zeroed block, or raise OSError."""
        if free := self.free.get(nbytes):
            block = free.pop()
            set_to_zero(block[2])
            return block
        if not self.files or self.used + nbytes > self.files[-1].span.nbytes:
            self.files.append(SharedFile(max(POOL_FILE_SIZE, nbytes)))
            self.used = 0
        file, offset = self.files[-1], self.used
        self.used += nbytes
        return file.address, offset, subspan(file.span, offset, nbytes)

    def give_back(self, block: ControlBlock) -> None:
        """Keep a block for another window. No rank may use it any more."""
        self.free.setdefault(block[2].nbytes, []).append(block)
