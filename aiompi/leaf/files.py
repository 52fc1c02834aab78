"""One read or write at an offset. Compiled code makes it directly, through ``files.pxd``."""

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
