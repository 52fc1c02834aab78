"""Dataloops: where the bytes of a message lie in memory, and how to copy any range of them.

A `Dataloop` maps packed bytes 0 to ``size`` to displacements from ``low`` up to ``high``. It is
immutable and keeps no position, so a copy can stop and resume at any byte. Build dataloops with
`aiompi.datatypes.dataloop_builder`, which keeps every number below 2**62 and every tree shallow.
The C code checks each copy against its span, so even a wrong dataloop can't reach other memory.
"""

from bisect import bisect_right
from itertools import accumulate

from aiompi.leaf.memory import Span

MIN_INNER_COUNT = 8
"""A loop with fewer iterations than this is too short to be the innermost loop."""


class CopyState:
    """The two sides of a copy, and its direction."""

    memory: Span
    packed: Span
    unpacking: bool

    def copy_blocks(
        self, origin: int, stride: int, at: int, step: int, count: int, width: int, reverse: bool
    ) -> None:
        """Copy blocks that are ``stride`` apart in memory, and ``step`` apart when packed."""
        if self.unpacking:
            self.memory.write_blocks(origin, stride, self.packed, at, step, count, width, reverse)
        else:
            self.packed.write_blocks(at, step, self.memory, origin, stride, count, width, reverse)


class Dataloop:
    """The base class, and the empty dataloop. ``overlapping``: two bytes have one address."""

    def __init__(self, size: int, low: int, high: int, depth: int) -> None:
        self.size = size
        self.low = low
        self.high = high
        self.depth = depth
        self.overlapping = size > high - low
        self.interleaved = False
        """Whether some part lies within the bounds of another, and so might overlap it."""
        self.contiguous = size == 0
        """Whether the packed bytes are exactly the memory from ``low`` on."""

    def copy_range(self, copy: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        """Copy packed bytes ``start`` to ``stop``, to or from offset ``at`` of the packed side.

        ``origin`` is the offset of ``low`` in memory.
        """

    def copy_repeats(
        self, copy: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        """Copy ``count`` repeats, ``stride`` apart in memory and ``step`` apart when packed."""


class ContiguousLoop(Dataloop):
    """Consecutive bytes. With ``reverse``, one word of the other byte order."""

    def __init__(self, low: int, size: int, reverse: bool) -> None:
        Dataloop.__init__(self, size, low, low + size, 1)
        self.reverse = reverse
        self.contiguous = not reverse

    def copy_range(self, copy: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        origin += self.size - stop if self.reverse else start
        copy.copy_blocks(origin, 0, at, 0, 1, stop - start, self.reverse)

    def copy_repeats(
        self, copy: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        copy.copy_blocks(origin, stride, at, step, count, self.size, self.reverse)


class VectorLoop(Dataloop):
    """``count`` repeats of ``body``, ``stride`` bytes apart. The body's ``low`` is ignored."""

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

    def copy_range(self, copy: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        body, size = self.body, self.body.size
        index = start // size
        origin += self.first
        if start > index * size:
            end = min(stop, (index + 1) * size)
            body.copy_range(
                copy, origin + index * self.stride, start - index * size, end - index * size, at
            )
            at += end - start
            start = end
            index += 1
        whole = (stop - start) // size
        if whole:
            body.copy_repeats(copy, origin + index * self.stride, whole, self.stride, at, size)
        rest = stop - start - whole * size
        if rest:
            body.copy_range(
                copy, origin + (index + whole) * self.stride, 0, rest, at + whole * size
            )

    def copy_repeats(
        self, copy: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        body, size = self.body, self.body.size
        origin += self.first
        if count >= MIN_INNER_COUNT and (
            self.count < MIN_INNER_COUNT or abs(stride) < abs(self.stride)
        ):
            # The caller's loop goes inside: it is the longer one, or the one that stays in cache.
            for index in range(self.count):
                body.copy_repeats(
                    copy, origin + index * self.stride, count, stride, at + index * size, step
                )
        else:
            for index in range(count):
                body.copy_repeats(
                    copy, origin + index * stride, self.count, self.stride, at + index * step, size
                )


class StructLoop(Dataloop):
    """``rows`` in turn, each with its lowest byte at its offset from ``low``."""

    def __init__(self, low: int, extent: int, offsets: list[int], rows: list[Dataloop]) -> None:
        self.offsets = offsets
        self.rows = rows
        self.starts = list(accumulate([row.size for row in rows], initial=0))
        depth = max([row.depth for row in rows]) + 1
        Dataloop.__init__(self, self.starts[-1], low, low + extent, depth)

    def copy_range(self, copy: CopyState, origin: int, start: int, stop: int, at: int) -> None:
        index = bisect_right(self.starts, start) - 1
        skipped = self.starts[index]
        start, stop = start - skipped, stop - skipped
        while stop > 0:
            row, offset = self.rows[index], self.offsets[index]
            row.copy_range(copy, origin + offset, start, min(stop, row.size), at)
            at += row.size - start
            start, stop = 0, stop - row.size
            index += 1

    def copy_repeats(
        self, copy: CopyState, origin: int, count: int, stride: int, at: int, step: int
    ) -> None:
        for index in range(len(self.rows)):
            row, offset = self.rows[index], self.offsets[index]
            row.copy_repeats(copy, origin + offset, count, stride, at, step)
            at += row.size


class ItemLayout:
    """One item of a datatype: its bytes, the distance to the next item, and its element code."""

    def __init__(self, dataloop: Dataloop, extent: int, element: int) -> None:
        self.dataloop = dataloop
        self.extent = extent
        self.element = element
        self.dense = dataloop.contiguous and dataloop.low == 0 and dataloop.size == extent
        """Whether any number of items is exactly the memory from displacement 0 on."""
        self.recent_count = 1
        self.recent = dataloop
