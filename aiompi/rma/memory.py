"""A window's memory: files that ranks on one host can map, and the range check of each access."""

import os
import weakref
from bisect import bisect_right

import numpy as np

from aiompi._util import syscalls
from aiompi.datatypes.buffers import Buffer, over
from aiompi.datatypes.dataloop import Dataloop
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.leaf.memory import Span
from aiompi.leaf.window import map_file

PAGE = 4096
FileAddress = tuple[int, int, str, int]
"""Identifies a `SharedFile`: the process id, its descriptor, the name and the length."""


def subspan(span: Span, offset: int, nbytes: int) -> Span:
    """Return a view of part of ``span``."""
    piece = Span()
    piece.narrow(span, offset, nbytes)
    return piece


def address_of(span: Span) -> int:
    """Where a span begins, or 0 if it is empty."""
    return np.frombuffer(span.view(0, span.nbytes), np.uint8).ctypes.data if span.nbytes else 0


def check_fits_host(nbytes: int, what: str) -> None:
    """Raise if ``nbytes`` exceeds the host's memory.

    Pages are allocated on first use, so otherwise the kernel would kill the process later.
    """
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > limit:
        raise ArgumentValueError(
            f"{what} is {nbytes} bytes, but this host has {limit}", ErrorClass.NO_MEM
        )


class SharedFile:
    """Zeroed memory in a memfd. Another process can open it without any help from this one."""

    def __init__(self, nbytes: int) -> None:
        name = f"aiompi-window-{os.urandom(8).hex()}"
        descriptor = syscalls.memfd_create(name)
        self.close = weakref.finalize(self, os.close, descriptor)
        """Closes the descriptor, so that no more processes can open it. Mappings stay valid."""
        os.ftruncate(descriptor, nbytes)
        self.span = map_file(descriptor, nbytes)
        self.address: FileAddress = os.getpid(), descriptor, name, nbytes


def map_shared_file(address: FileAddress) -> Span:
    """Map another process's `SharedFile`, or raise OSError."""
    process, number, name, nbytes = address
    # Process ids are reused, and differ between containers: open nothing but the named file.
    found = os.open(f"/proc/{process}/fd/{number}", os.O_PATH)
    try:
        if not os.readlink(f"/proc/self/fd/{found}").startswith(f"/memfd:{name}"):
            raise OSError(f"process {process} does not have the window's file")
        with open(f"/proc/self/fd/{found}", "r+b", buffering=0) as file:
            return map_file(file.fileno(), nbytes)
    finally:
        os.close(found)


def out_of_range_text(low: int, high: int, rank: int, size: int) -> str:
    """The error message for an access outside a window."""
    return f"bytes {low} to {high} are outside the window of rank {rank}, which has {size} bytes"


class ExposedMemory:
    """The memory that other ranks may access: ``memory``, or if that is None what is attached."""

    def __init__(self, rank: int, memory: Span | None) -> None:
        self.rank = rank
        self.dynamic = memory is None
        self.starts: list[int] = [] if memory is None else [0]
        self.spans: list[Span] = [] if memory is None else [memory]

    def attach(self, span: Span, call: str) -> None:
        """Add memory, whose displacement is its address."""
        start = address_of(span)
        index = bisect_right(self.starts, start)
        for other in range(max(0, index - 1), min(index + 1, len(self.starts))):
            if span.overlaps(self.spans[other]):
                raise ArgumentValueError(
                    f"{call}: the {span.nbytes} bytes at {start} overlap the "
                    f"{self.spans[other].nbytes} at {self.starts[other]}, which are attached",
                    ErrorClass.RMA_ATTACH,
                )
        self.starts.insert(index, start)
        self.spans.insert(index, span)

    def detach(self, span: Span, call: str) -> None:
        """Undo `attach`."""
        start = address_of(span)
        index = bisect_right(self.starts, start) - 1
        if index < 0 or self.starts[index] != start:
            raise ArgumentValueError(
                f"{call}: no attached memory begins at {start}", ErrorClass.RMA_ATTACH
            )
        del self.starts[index], self.spans[index]

    def buffer_at(self, offset: int, dataloop: Dataloop) -> Buffer:
        """Return the bytes of ``dataloop`` at ``offset``, or raise if any is outside the window."""
        low, high = offset + dataloop.low, offset + dataloop.high
        index = bisect_right(self.starts, low) - 1
        if index >= 0 and high - self.starts[index] <= self.spans[index].nbytes:
            return over(self.spans[index], offset - self.starts[index], dataloop, 0)
        if self.dynamic:
            why = f"rank {self.rank} has no attached memory that holds addresses {low} to {high}"
        else:
            why = out_of_range_text(low, high, self.rank, self.spans[0].nbytes)
        raise MPIError(why, ErrorClass.RMA_RANGE)
