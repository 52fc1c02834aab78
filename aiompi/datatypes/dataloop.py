"""The pack engine: where the bytes of a message lie in memory, and the moving of any range of them.

A `Dataloop` maps packed bytes 0 to ``size`` to displacements from ``low`` up to ``high``. It is
immutable, and keeps no position, so a move can stop and resume at any byte. Make patterns with
`aiompi.datatypes.dataloop_builder`, which keeps every number below 2**62 and every tree shallow.
The leaf checks each copy against its span, so not even a wrong pattern reaches other memory.
"""

from bisect import bisect_right
from itertools import accumulate

from aiompi.leaf.memory import Span

FEW = 8
"""A loop with fewer turns than this is not worth being the innermost."""


class CopyState:
    """The two sides of a copy, and its direction."""

    memory: Span
    packed: Span
    unpacking: bool

    def blocks(
        self, origin: int, stride: int, at: int, step: int, count: int, width: int, reverse: bool
    ) -> None:
        """Copy blocks that are ``stride`` apart in memory, and ``step`` apart when packed."""
        if self.unpacking:
            self.memory.write_blocks(origin, stride, self.packed, at, step, count, width, reverse)
        else:
            self.packed.write_blocks(at, step, self.memory, origin, stride, count, width, reverse)


class Dataloop:
    """No bytes at all. ``overlapping`` means that two bytes are known to share a place."""

    def __init__(self, size: int, low: int, high: int, depth: int) -> None:
        self.size = size
        self.low = low
        self.high = high
        self.depth = depth
        self.overlapping = size > high - low
        self.interleaved = False
        """Whether some part lies within the bounds of another, and so might overlap it."""
        self.solid = size == 0
        """Whether the packed bytes are just the memory from ``low`` on."""

    def part(self, move: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        """Move packed bytes ``start`` to ``stop``, which begin at ``at`` of the packed side.

        ``origin`` is where ``low`` is in memory.
        """

    def many(
        self, move: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        """Move ``count`` whole copies, ``stride`` apart in memory and ``step`` when packed."""


class ContiguousLoop(Dataloop):
    """Neighbouring bytes. A reversed run is one word of the other byte order."""

    def __init__(self, low: int, size: int, reverse: bool) -> None:
        Dataloop.__init__(self, size, low, low + size, 1)
        self.reverse = reverse
        self.solid = not reverse

    def part(self, move: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        origin += self.size - stop if self.reverse else start
        move.blocks(origin, 0, at, 0, 1, stop - start, self.reverse)

    def many(
        self, move: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        move.blocks(origin, stride, at, step, count, self.size, self.reverse)


class VectorLoop(Dataloop):
    """``count`` copies of ``body``, each ``stride`` after the last. The body's ``low`` is moot."""

    def __init__(self, low: int, count: int, stride: int, body: Dataloop) -> None:
        reach = (count - 1) * stride
        high = low + abs(reach) + (body.high - body.low)
        Dataloop.__init__(self, count * body.size, low, high, body.depth + 1)
        self.count = count
        self.stride = stride
        self.body = body
        self.first = max(0, -reach)
        self.overlapping = self.overlapping or body.overlapping or stride == 0
        self.interleaved = body.interleaved or abs(stride) < body.high - body.low

    def part(self, move: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        body, size = self.body, self.body.size
        index = start // size
        origin += self.first
        if start > index * size:
            end = min(stop, (index + 1) * size)
            body.part(
                move, origin + index * self.stride, start - index * size, end - index * size, at
            )
            at += end - start
            start = end
            index += 1
        whole = (stop - start) // size
        if whole:
            body.many(move, origin + index * self.stride, whole, self.stride, at, size)
        rest = stop - start - whole * size
        if rest:
            body.part(move, origin + (index + whole) * self.stride, 0, rest, at + whole * size)

    def many(
        self, move: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        body, size = self.body, self.body.size
        origin += self.first
        if count >= FEW and (self.count < FEW or abs(stride) < abs(self.stride)):
            # The caller's loop goes inside: it is the longer one, or the one that stays in cache.
            for index in range(self.count):
                body.many(
                    move, origin + index * self.stride, count, stride, at + index * size, step
                )
        else:
            for index in range(count):
                body.many(
                    move, origin + index * stride, self.count, self.stride, at + index * step, size
                )


class StructLoop(Dataloop):
    """``rows`` in turn, each with its lowest byte at its offset from ``low``."""

    def __init__(self, low: int, extent: int, offsets: list[int], rows: list[Dataloop]) -> None:
        self.offsets = offsets
        self.rows = rows
        self.starts = list(accumulate([row.size for row in rows], initial=0))
        depth = max([row.depth for row in rows]) + 1
        Dataloop.__init__(self, self.starts[-1], low, low + extent, depth)

    def part(self, move: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        index = bisect_right(self.starts, start) - 1
        skipped = self.starts[index]
        start, stop = start - skipped, stop - skipped
        while stop > 0:
            row, offset = self.rows[index], self.offsets[index]
            row.part(move, origin + offset, start, min(stop, row.size), at)
            at += row.size - start
            start, stop = 0, stop - row.size
            index += 1

    def many(
        self, move: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        for index in range(len(self.rows)):
            row, offset = self.rows[index], self.offsets[index]
            row.many(move, origin + offset, count, stride, at, step)
            at += row.size


class ItemLayout:
    """One item of a datatype: its bytes, the distance to the next item, and its element code."""

    def __init__(self, pattern: Dataloop, extent: int, element: int) -> None:
        self.pattern = pattern
        self.extent = extent
        self.element = element
        self.dense = pattern.solid and pattern.low == 0 and pattern.size == extent
        """Whether any number of items is just the memory from displacement 0 on."""
        self.recent_count = 1
        self.recent = pattern
