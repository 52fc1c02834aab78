"""The language that collective algorithms are written in. An algorithm does no I/O.

An algorithm is a generator of one rank's steps over three regions of equal-sized items. Sends and
receives only start; `WAIT` waits for all that have started. `reduce` and `copy` are done before
the next step. Between two ranks, the n-th send meets the n-th receive.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

INPUT, OUTPUT, SCRATCH = 0, 1, 2
"""The regions. With ``IN_PLACE``, INPUT is OUTPUT or a part of it."""
SEND, RECEIVE, REDUCE, COPY, JOIN = 0, 1, 2, 3, 4


class Block(NamedTuple):
    """``length`` items of a region."""

    region: int
    start: int
    length: int

    def part(self, start: int, length: int) -> "Block":
        """Some of the block's items."""
        return Block(self.region, self.start + start, length)


class Problem(NamedTuple):
    """What an algorithm is given. ``length`` is in items, and what it measures is by collective."""

    rank: int
    size: int
    root: int
    length: int
    segment: int
    """The most items that should be in one message, where the algorithm can choose."""


class Step:
    """One step. A message uses ``block``; a copy fills it from ``left``; a reduction from both."""

    def __init__(self, action: int, peer: int, block: Block, left: Block, right: Block) -> None:
        self.action = action
        self.peer = peer
        self.region, self.start, self.length = block
        self.left_region, self.left_start, _ = left
        self.right_region, self.right_start, _ = right

    def blocks(self) -> tuple[Block, Block, Block]:
        """``block``, ``left`` and ``right``."""
        return (
            Block(self.region, self.start, self.length),
            Block(self.left_region, self.left_start, self.length),
            Block(self.right_region, self.right_start, self.length),
        )


Steps = Iterator[Step]
Algorithm = Callable[[Problem], Steps]
EMPTY = Block(INPUT, 0, 0)
WAIT = Step(JOIN, -1, EMPTY, EMPTY, EMPTY)


def send(peer: int, block: Block) -> Step:
    """Start to send ``block``."""
    return Step(SEND, peer, block, block, block)


def receive(peer: int, block: Block) -> Step:
    """Start to receive exactly ``block``."""
    return Step(RECEIVE, peer, block, block, block)


def reduce(into: Block, left: Block, right: Block) -> Step:
    """``into = left op right``, item by item. ``into`` may be either operand."""
    return Step(REDUCE, -1, into, left, right)


def copy(into: Block, source: Block) -> Step:
    """``into = source``. The two are the same block, or do not overlap."""
    return Step(COPY, -1, into, source, source)


def segments(length: int, segment: int) -> list[tuple[int, int]]:
    """(start, length) pairs of at most ``segment`` items that cover ``length``; at least one."""
    return [(start, min(segment, length - start)) for start in range(0, max(length, 1), segment)]


def share(length: int, parts: int, index: int) -> tuple[int, int]:
    """The (start, length) of one of ``parts`` nearly equal shares of ``length`` items."""
    start = length * index // parts
    return start, length * (index + 1) // parts - start


class Schedule:
    """An algorithm's steps as a flat list, to be run many times."""

    def __init__(self, steps: Iterable[Step], algorithm: int, itemwise: bool) -> None:
        self.steps = [part for step in steps for part in (_items(step) if itemwise else [step])]
        self.algorithm = algorithm
        self.scratch = 0
        for step in self.steps:
            if step.region == SCRATCH:
                self.scratch = max(self.scratch, step.start + step.length)


def _items(step: Step) -> list[Step]:
    if step.action == JOIN:
        return [step]
    block, left, right = step.blocks()
    return [
        Step(step.action, step.peer, block.part(at, 1), left.part(at, 1), right.part(at, 1))
        for at in range(step.length)
    ]
