"""An algorithm's steps, in the form that the executor runs."""

from collections.abc import Iterable

INPUT, OUTPUT, SCRATCH = 0, 1, 2
"""The regions. With ``IN_PLACE``, INPUT is OUTPUT or a part of it."""
SEND, RECEIVE, REDUCE, COPY, JOIN = 0, 1, 2, 3, 4

Extent = tuple[int, int, int]
"""A region, and the start and length of some items in it."""


class Step:
    """One step. A message uses ``block``; a copy fills it from ``left``; a reduction from both."""

    def __init__(self, action: int, peer: int, block: Extent, left: Extent, right: Extent) -> None:
        self.action = action
        self.peer = peer
        self.region, self.start, self.length = block
        self.left_region, self.left_start, _ = left
        self.right_region, self.right_start, _ = right

    def blocks(self) -> tuple[Extent, Extent, Extent]:
        """``block``, ``left`` and ``right``."""
        return (
            (self.region, self.start, self.length),
            (self.left_region, self.left_start, self.length),
            (self.right_region, self.right_start, self.length),
        )


class Schedule:
    """Steps as a flat list, to be run many times. ``bundled`` messages hold several items."""

    def __init__(self, steps: Iterable[Step], algorithm: int, bundled: bool) -> None:
        self.steps = list(steps)
        self.algorithm = algorithm
        self.bundled = bundled
        self.heavy = False
        """Whether it has so much work for each rank that they should be spread over the cores."""
        self.prefers_frames = False
        """Whether its long messages go in frames, and not by a direct copy."""
        self.scratch = 0
        for step in self.steps:
            if step.region == SCRATCH:
                self.scratch = max(self.scratch, step.start + step.length)
        # What it was made for, which the cache of the latest schedule compares.
        self.root = self.length = self.unit = -1
        self.commutative = False
