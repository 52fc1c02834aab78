"""A window's control words, for an installation without a compiler. ``window.pyx`` shadows it."""

import mmap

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

    def store(self, index: int, value: int) -> None:
        """Set a word."""
        self.memory.set_word(8 * index, value)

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

    def nonzero(self, first: int, count: int) -> list[tuple[int, int]]:
        """Of ``count`` words, those that are not 0, each with its distance from ``first``."""
        words = self.memory.view(8 * first, 8 * count).cast("q")
        return [(value, place) for place, value in enumerate(words) if value]


def fence() -> None:
    """Order this process's loads and stores. Here no other process writes without a message."""


def map_file(descriptor: int, nbytes: int) -> Span:
    """Map a file, shared and writable, for as long as any view of the span lives."""
    return Span(mmap.mmap(descriptor, nbytes))
