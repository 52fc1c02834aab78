"""Dataloops: where the bytes of a message lie in memory, and how to copy any range of them.

A `Dataloop` maps packed bytes 0 to ``size`` to displacements from ``low`` up to ``high``. It is
immutable and keeps no position, so a copy can stop and resume at any byte. Build dataloops with
`aiompi.datatypes.dataloop_builder`, which keeps every number below 2**62 and every tree shallow.
The C code checks each copy against its span, so even a wrong dataloop can't reach other memory.
"""

from array import array
from typing import Any

from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span

LIMIT = 1 << 62
SMALL_NUMBER = 1 << 30
"""Sums and products of a few numbers below this are within `LIMIT`."""
MIN_INNER_COUNT = 8
"""A loop with fewer iterations than this is too short to be the innermost loop."""
PASS_SIZE = 16 * 1024
"""Records are copied a field at a time, in groups of this many bytes, which stay in cache."""


class Dataloop:
    """The base class, and the empty dataloop.

    A copy packs from ``memory`` into ``packed``, or with ``unpack`` the other way. ``origin`` is
    the offset of ``low`` in ``memory``, and ``at`` is the offset in ``packed``.
    """

    def __init__(self, size: int, low: int, high: int, depth: int) -> None:
        self.set_bounds(size, low, high, depth)

    def set_bounds(self, size: int, low: int, high: int, depth: int) -> None:
        """Set the fields of the base class."""
        self.size = size
        self.low = low
        self.high = high
        self.depth = depth
        self.overlapping = size > high - low
        """Whether two bytes are known to have one address."""
        self.interleaved = False
        """Whether some part lies within the bounds of another, and so might overlap it."""
        self.contiguous = size == 0
        """Whether the packed bytes are exactly the memory from ``low`` on."""

    def copy_range(
        self, memory: Span, origin: int, packed: Span, at: int, start: int, stop: int, unpack: bool
    ) -> None:
        """Copy packed bytes ``start`` to ``stop``."""

    def copy_repeats(
        self,
        memory: Span,
        origin: int,
        stride: int,
        packed: Span,
        at: int,
        step: int,
        count: int,
        unpack: bool,
    ) -> None:
        """Copy ``count`` repeats, ``stride`` apart in memory and ``step`` apart when packed."""

    def reach_inside(self, loop: "Dataloop", stride: int) -> int:
        """The extent without ``loop``, and without the loops whose stride is above ``stride``."""
        return self.high - self.low

    def nests(self, top: "Dataloop") -> bool:
        """Whether each loop here steps over all of ``top``'s shorter ones, so nothing overlaps."""
        return not self.interleaved


EMPTY = _EMPTY = Dataloop(0, 0, 0, 0)


class ContiguousLoop(Dataloop):
    """Consecutive bytes. With ``reverse``, one word of the other byte order."""

    def __init__(self, low: int, size: int, reverse: bool) -> None:
        self.set_bounds(size, low, low + size, 1)
        self.reverse = reverse
        self.contiguous = not reverse

    def copy_range(
        self, memory: Span, origin: int, packed: Span, at: int, start: int, stop: int, unpack: bool
    ) -> None:
        origin += self.size - stop if self.reverse else start
        if unpack:
            memory.write_blocks(origin, 0, packed, at, 0, 1, stop - start, self.reverse)
        else:
            packed.write_blocks(at, 0, memory, origin, 0, 1, stop - start, self.reverse)

    def copy_repeats(
        self,
        memory: Span,
        origin: int,
        stride: int,
        packed: Span,
        at: int,
        step: int,
        count: int,
        unpack: bool,
    ) -> None:
        if unpack:
            memory.write_blocks(origin, stride, packed, at, step, count, self.size, self.reverse)
        else:
            packed.write_blocks(at, step, memory, origin, stride, count, self.size, self.reverse)


class VectorLoop(Dataloop):
    """``count`` repeats of ``body``, ``stride`` bytes apart. The body's ``low`` is ignored."""

    def __init__(self, low: int, count: int, stride: int, body: Dataloop) -> None:
        self.setup(low, count, stride, body)

    def setup(self, low: int, count: int, stride: int, body: Dataloop) -> None:
        """Set every field. Call it after ``__new__`` in place of ``__init__``."""
        reach = (count - 1) * stride
        high = low + _abs(reach) + (body.high - body.low)
        self.set_bounds(count * body.size, low, high, body.depth + 1)
        self.count = count
        self.stride = stride
        self.body = body
        self.first = max(0, -reach)
        self.overlapping = self.overlapping or body.overlapping or stride == 0
        self.interleaved = body.interleaved or _abs(stride) < body.high - body.low

    def copy_range(
        self, memory: Span, origin: int, packed: Span, at: int, start: int, stop: int, unpack: bool
    ) -> None:
        body, size, stride = self.body, self.body.size, self.stride
        index = start // size if start else 0
        origin += self.first + index * stride
        start, stop = start - index * size, stop - index * size
        if start:
            body.copy_range(memory, origin, packed, at, start, min(stop, size), unpack)
            origin, at, stop = origin + stride, at + size - start, max(0, stop - size)
        whole = stop // size
        if whole:
            body.copy_repeats(memory, origin, stride, packed, at, size, whole, unpack)
        if stop > whole * size:
            origin, at = origin + whole * stride, at + whole * size
            body.copy_range(memory, origin, packed, at, 0, stop - whole * size, unpack)

    def copy_repeats(
        self,
        memory: Span,
        origin: int,
        stride: int,
        packed: Span,
        at: int,
        step: int,
        count: int,
        unpack: bool,
    ) -> None:
        body, size = self.body, self.body.size
        origin += self.first
        transposes = _abs(stride) < _abs(self.stride)
        if count >= MIN_INNER_COUNT and (self.count < MIN_INNER_COUNT or transposes):
            # The caller's loop goes inside: it is the longer one, or the one that stays in cache.
            while count:
                tile = min(count, 2 * MIN_INNER_COUNT) if transposes else count
                for index in range(self.count):
                    here, there = origin + index * self.stride, at + index * size
                    body.copy_repeats(memory, here, stride, packed, there, step, tile, unpack)
                origin, at, count = origin + tile * stride, at + tile * step, count - tile
        else:
            for index in range(count):
                here, there = origin + index * stride, at + index * step
                body.copy_repeats(
                    memory, here, self.stride, packed, there, size, self.count, unpack
                )

    def reach_inside(self, loop: Dataloop, stride: int) -> int:
        inside = self is not loop and _abs(self.stride) <= stride
        reach = _abs(self.stride) * (self.count - 1) if inside else 0
        return reach + self.body.reach_inside(loop, stride)

    def nests(self, top: Dataloop) -> bool:
        return top.reach_inside(self, _abs(self.stride)) <= _abs(self.stride) and self.body.nests(
            top
        )


class StructLoop(Dataloop):
    """``rows`` in turn, each with its lowest byte at its offset from ``low``.

    ``table`` is for `Span.copy_runs`, which copies the contiguous rows and stops at any other.
    """

    def __init__(self, low: int, extent: int, offsets: list[int], rows: list[Dataloop]) -> None:
        self.offsets = offsets
        self.rows = rows
        words, size = array("q"), 0
        for offset, row in zip(offsets, rows, strict=True):
            words.extend((offset if row.contiguous else -1, size))
            size = size + row.size
        words.extend((-1, size))
        self.table = Span(words.tobytes())
        self.set_bounds(size, low, low + extent, max([each.depth for each in rows]) + 1)

    def row_at(self, position: int) -> int:
        """The index of the row that has this packed byte."""
        low, high = 0, len(self.rows) - 1
        while low < high:
            middle = (low + high + 1) >> 1
            if self.table.word(16 * middle + 8) <= position:
                low = middle
            else:
                high = middle - 1
        return low

    def copy_range(
        self, memory: Span, origin: int, packed: Span, at: int, start: int, stop: int, unpack: bool
    ) -> None:
        index = self.row_at(start) if start else 0
        end = self.row_at(stop) if stop < self.size else len(self.rows)
        base = at - start
        while start < stop:
            begin = self.table.word(16 * index + 8)
            if begin == start:
                index = memory.copy_runs(origin, packed, base, self.table, index, end, unpack)
                begin = start = self.table.word(16 * index + 8)
                if start == stop:
                    break
            row, offset = self.rows[index], self.offsets[index]
            limit = min(stop - begin, row.size)
            row.copy_range(
                memory, origin + offset, packed, base + start, start - begin, limit, unpack
            )
            start = begin + limit
            index += 1

    def copy_repeats(
        self,
        memory: Span,
        origin: int,
        stride: int,
        packed: Span,
        at: int,
        step: int,
        count: int,
        unpack: bool,
    ) -> None:
        group = PASS_SIZE // max(_abs(stride), step)
        if min(count, group) < MIN_INNER_COUNT:
            for index in range(count):
                here, there = origin + index * stride, at + index * step
                self.copy_range(memory, here, packed, there, 0, self.size, unpack)
            count = 0
        while count:
            group, there = min(group, count), at
            for index in range(len(self.rows)):
                row, offset = self.rows[index], self.offsets[index]
                row.copy_repeats(
                    memory, origin + offset, stride, packed, there, step, group, unpack
                )
                there += row.size
            origin, at, count = origin + group * stride, at + group * step, count - group


class ItemLayout:
    """One item of a datatype: its bytes, the distance to the next item, and its element code."""

    def __init__(self, dataloop: Dataloop, extent: int, element: int) -> None:
        self.dataloop = dataloop
        self.size = dataloop.size
        self.extent = extent
        self.element = element
        self.dense = dataloop.contiguous and dataloop.low == 0 and dataloop.size == extent
        """Whether any number of items is exactly the memory from displacement 0 on."""


class DatatypeHandle:
    """The fields of a datatype handle that every call reads. Compiled, they are C fields."""

    _item_layout: ItemLayout | None
    """None unless the type was committed when this handle last looked."""
    _size: int
    """An item's packed length."""
    _element: int
    _operand: int
    """The same number for all types whose elements a predefined operation treats alike, or 0."""


def check_range(*numbers: Any) -> None:
    """Refuse sizes and displacements whose sums could overflow."""
    for number in numbers:
        if not -LIMIT < number < LIMIT:
            raise ArgumentValueError(
                f"the datatype would reach {number} bytes; the limit is 2**62", ErrorClass.COUNT
            )


def check_repeats(body: Any, count: Any, stride: Any) -> None:
    """Refuse repeats that would reach too far. The arithmetic is Python's, so it can't overflow."""
    reach = (count - 1) * stride
    low, extent = body.low + min(0, reach), abs(reach) + body.high - body.low
    check_range(low, extent, low + extent, count * body.size)


def repeated(body: Dataloop, count: int, stride: int) -> Dataloop:
    """``count`` copies of ``body``, each ``stride`` bytes after the last."""
    if count == 1 or not body.size:
        return body
    if count == 0:
        return _EMPTY
    if max(count, _abs(stride), body.size, _abs(body.low), _abs(body.high)) >= SMALL_NUMBER:
        check_repeats(body, count, stride)
    if body.contiguous and stride == body.size:
        run = ContiguousLoop.__new__(ContiguousLoop)
        run.set_bounds(count * stride, body.low, body.low + count * stride, 1)
        run.reverse, run.contiguous = False, True
        return run
    low = body.low + min(0, (count - 1) * stride)
    if isinstance(body, VectorLoop):
        vector: VectorLoop = body
        if stride == vector.count * vector.stride:
            count, stride, body = count * vector.count, vector.stride, vector.body
    vector = VectorLoop.__new__(VectorLoop)
    vector.setup(low, count, stride, body)
    return vector


def _abs(number: int) -> int:
    return -number if number < 0 else number  # Cython's abs would make a Python int
