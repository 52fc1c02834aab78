"""Reads and writes at an offset, for an installation without a compiler. See ``files.pyx``."""

import os

from aiompi.leaf.memory import Span


def transfer(descriptor: int, writing: bool, memory: Span, offset: int, read_flags: int) -> int:
    """Write ``memory``, or read into it, with one system call. Return the count, or -1."""
    view = memory.view(0, memory.nbytes)
    try:
        if writing:
            return os.pwrite(descriptor, view, offset)
        return os.preadv(descriptor, [view], offset, read_flags)
    except OSError:
        return -1


def transfer_runs(descriptor: int, writing: bool, memory: Span, runs: Span, read_flags: int) -> int:
    """Read or write runs without taking the GIL between them, up to the first that falls short.

    A run is three 64-bit words: its offset in the file, its offset in ``memory``, and its length.
    Return how many are complete. Python can't do that, so here it is none.
    """
    return 0
