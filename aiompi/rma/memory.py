"""The memory behind a window: files that neighbours can map, and the check of every access."""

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
Address = tuple[int, int, str, int]
"""Of a `SharedFile`: the process, its descriptor, the name and the length."""


def part(span: Span, offset: int, nbytes: int) -> Span:
    """Some of ``span``, not copied."""
    piece = Span()
    piece.narrow(span, offset, nbytes)
    return piece


def address_of(span: Span) -> int:
    """Where a span begins, or 0 if it is empty."""
    return np.frombuffer(span.view(0, span.nbytes), np.uint8).ctypes.data if span.nbytes else 0


def check_affordable(nbytes: int, what: str) -> None:
    """Refuse more than the host has. Pages are given lazily, so the failure would be a kill."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > limit:
        raise ArgumentValueError(
            f"{what} is {nbytes} bytes, but this host has {limit}", ErrorClass.NO_MEM
        )


class SharedFile:
    """Zeroed memory in a memfd, which a neighbour can open while we block or sleep."""

    def __init__(self, nbytes: int) -> None:
        name = f"aiompi-window-{os.urandom(8).hex()}"
        descriptor = syscalls.memfd_create(name)
        self.close = weakref.finalize(self, os.close, descriptor)
        """Lets nobody else open it. Mappings stay."""
        os.ftruncate(descriptor, nbytes)
        self.span = map_file(descriptor, nbytes)
        self.address: Address = os.getpid(), descriptor, name, nbytes


def map_neighbour(address: Address) -> Span:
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


def outside(low: int, high: int, rank: int, size: int) -> str:
    """The words for an access that a window has no room for."""
    return f"bytes {low} to {high} are outside the window of rank {rank}, which has {size} bytes"


class Exposure:
    """What this rank lets others reach: ``memory``, or in a dynamic window what is attached."""

    def __init__(self, rank: int, memory: Span | None) -> None:
        self.rank = rank
        self.dynamic = memory is None
        self.starts: list[int] = [] if memory is None else [0]
        self.spans: list[Span] = [] if memory is None else [memory]

    def attach(self, span: Span, call: str) -> None:
        """Add memory, under its address."""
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

    def place(self, offset: int, pattern: Dataloop) -> Buffer:
        """The bytes of ``pattern`` at ``offset``, or an `MPIError` if any of them is not ours."""
        low, high = offset + pattern.low, offset + pattern.high
        index = bisect_right(self.starts, low) - 1
        if index >= 0 and high - self.starts[index] <= self.spans[index].nbytes:
            return over(self.spans[index], offset - self.starts[index], pattern, 0)
        if self.dynamic:
            why = f"rank {self.rank} has no attached memory that holds addresses {low} to {high}"
        else:
            why = outside(low, high, self.rank, self.spans[0].nbytes)
        raise MPIError(why, ErrorClass.RMA_RANGE)
