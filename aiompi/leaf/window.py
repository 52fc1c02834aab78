"""A window's control words, for an installation without a compiler. ``window.pyx`` shadows it."""

import mmap

import numpy as np

from aiompi.leaf.memory import Span

ATOMIC = False
"""Whether several processes may use one `Control`."""


class Control:
    """Signed 64-bit words, by index. Word 0 is the guard."""

    def __init__(self, memory: Span) -> None:
        self.memory = memory

    def claim(self, holder: int) -> int:
        """Take the guard for ``holder``, which is not 0, and return 0; or say who has it."""
        return 0 if self.replace(0, 0, holder) else self.memory.word(0)

    def leave(self) -> None:
        """Give the guard back."""
        self.store(0, 0)

    def load(self, index: int) -> int:
        """Read a word."""
        return self.memory.word(8 * index)

    def store(self, index: int, value: int) -> None:
        """Set a word. Later loads of this process wait until the others can see it."""
        self.memory.set_word(8 * index, value)

    def publish(self, index: int, value: int) -> None:
        """Set a word, after all earlier writes. It is cheaper than `store`: no load waits."""
        self.store(index, value)

    def add(self, index: int, amount: int) -> int:
        """Add to a word, and return what it was."""
        old = self.memory.word(8 * index)
        self.store(index, old + amount)
        return old

    def replace(self, index: int, old: int, value: int) -> bool:
        """Set a word if it is ``old``, and say whether it was."""
        if self.memory.word(8 * index) != old:
            return False
        self.store(index, value)
        return True


def address_of(span: Span) -> int:
    """Where a span begins, or 0 if it is empty."""
    return np.frombuffer(span.view(0, span.nbytes), np.uint8).ctypes.data if span.nbytes else 0


def copy_process(
    pid: int, address: int, here: Span, offset: int, nbytes: int, outward: bool
) -> bool:
    """Copy to or from another process's memory. Return False if the kernel refuses."""
    return False


def fence() -> None:
    """Order this process's loads and stores. Here no other process writes without a message."""


def map_file(descriptor: int, nbytes: int) -> Span:
    """Map a file, shared and writable, for as long as any view of the span lives."""
    return Span(mmap.mmap(descriptor, nbytes))
