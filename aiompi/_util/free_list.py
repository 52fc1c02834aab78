# cython: boundscheck=False, wraparound=False
"""`FreeList`: objects that nothing uses any more, kept to save their allocation.

A class with a free list has a ``recycle`` method. Its caller holds the object in a local variable,
and the object is kept only if that is its one reference. So a call is never wrong, and a missing
call only costs an allocation. A kept object refers to nothing of a rank or of the program.
"""

from typing import Any

MOST_FREE = 256


class FreeList:
    """A stack that never shrinks, so that neither method allocates."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.count = 0

    def take(self) -> Any:
        """An object, or None."""
        if self.count == 0:
            return None
        self.count -= 1
        item = self.items[self.count]
        self.items[self.count] = None
        return item

    def put(self, item: object) -> None:
        """Keep ``item``, unless the list is full."""
        if self.count < len(self.items):
            self.items[self.count] = item
        elif self.count < MOST_FREE:
            self.items.append(item)
        else:
            return
        self.count += 1
