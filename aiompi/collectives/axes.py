# cython: cdivision=True
"""Which axis of an array a collective's blocks lie along, and in what order their elements travel.

Blocks lie along the first or the last axis, whichever gives the other side's shape. If both do, it
is the slowest in memory. If neither does, the blocks are runs of memory.

A message carries its blocks in the sender's order, with a code of their shape. The receiver
compares that with its own shape, and rearranges what differs. A sender has to choose its axis
without seeing the receiver, so it flags a choice that may be wrong.
"""

from typing import Any

import numpy as np

from aiompi.collectives.block_layout import (
    AMBIGUOUS,
    CONFIRM,
    EXACT,
    FIRST,
    FLAT,
    LAST,
    LOOSE,
    NO_AXIS,
    NO_MATCH,
    STRIDED,
)
from aiompi.collectives.fingerprint import SHAPE_MASK
from aiompi.datatypes.arrays import native, native_view
from aiompi.datatypes.block_specs import BufferBlocks
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN, UNTYPED
from aiompi.leaf.memory import length_along, ndim_of

ONE_AXIS = np.empty(0)

# The next three functions are about a part of an array: it has ``length`` along the axis ``index``,
# and only the axes from ``first`` to before ``end``. An index of -1 leaves every length as it is.


def _length(array: Any, index: int, length: int, axis: int) -> int:
    """Its length along ``axis``, which is 1 if the array has no such axis."""
    if not 0 <= axis < ndim_of(array):
        return 1
    return length if axis == index else length_along(array, axis)


def _code(array: Any, index: int, length: int, first: int, end: int) -> int:
    """The code of its shape: odd, or 0 for one axis."""
    if end - first < 2:
        return 0
    code = 0
    for axis in range(first, end):
        code = (code + _length(array, index, length, axis) % 2147483647 + 1) * 1000003 % 2147483647
    return (code << 1 | 1) & SHAPE_MASK


def _is_nearly(array: Any, index: int, length: int, first: int, end: int, code: int) -> bool:
    """Whether it has this code, give or take axes of length 1 at one end."""
    if code == _code(array, index, length, first, end + 1):
        return True
    for start in range(first - 1, end):
        if code == _code(array, index, length, start, end):
            return True
        if _length(array, index, length, start) != 1:
            break
    while end - first > 1 and _length(array, index, length, end - 1) == 1:
        end -= 1
        if code == _code(array, index, length, first, end):
            return True
    return False


def spec_shape(spec: Any, buffer: Buffer) -> int:
    """The code of a spec that is one block."""
    if buffer.shape:
        return _code(buffer.array, -1, 0, 0, ndim_of(buffer.array))
    listed = isinstance(spec, list) or isinstance(spec, tuple)  # noqa: SIM101 (compiles to less)
    return FLAT if listed or buffer.element == UNTYPED else 0


def in_order(buffer: Buffer, layout: int) -> Buffer:
    """A bare array's elements, natively, in Fortran order if ``layout`` says so, or by index."""
    if not (buffer.shape and (layout ^ buffer.layout) & FORTRAN):
        return native(buffer) if buffer.layout else buffer
    return native_view(buffer.array.T if layout & FORTRAN else buffer.array, buffer.element)


def place_block(buffer: Buffer, own: int, layout: int, shape: int) -> Buffer | None:
    """Where a block lands in a buffer that is one block, of code ``own``. None is a mismatch."""
    if layout == 0 and buffer.layout == 0:
        return buffer
    if has_shape(buffer, own, shape):
        return in_order(buffer, layout)
    if layout & (STRIDED | CONFIRM) == STRIDED or (layout & AMBIGUOUS and buffer.shape):
        return None if buffer.size else buffer
    return in_order(buffer, buffer.layout)


def has_shape(buffer: Buffer, own: int, shape: int) -> bool:
    """Whether a buffer that is one block, of code ``own``, has the shape of the code ``shape``."""
    if own == FLAT:
        return False
    if own:
        return _is_nearly(buffer.array, -1, 0, 0, ndim_of(buffer.array), shape)
    return _is_nearly(ONE_AXIS, 0, buffer.size // max(1, buffer.datatype._size), 0, 1, shape)


class Axes:
    """The ways in which a bare array with several axes can hold blocks. Counts are in elements."""

    def setup(self, buffer: Buffer, divisor: int, stacked: bool) -> None:
        """This takes the place of ``__init__``.

        ``divisor`` is the greatest common one of the blocks' starts and counts. ``stacked`` says
        that the blocks are equal, so one of length 1 along the axis is without it.
        """
        self.array, self.ndim = buffer.array, ndim_of(buffer.array)
        self.stacked = stacked
        self.layout = buffer.layout & FORTRAN
        self.slowest = LAST if self.layout else FIRST
        self.first_row = self.last_row = 1
        long_axes = 0
        for axis in range(self.ndim):
            length = length_along(self.array, axis)
            long_axes += length > 1
            self.first_row *= length if axis > 0 else 1
            self.last_row *= length if axis < self.ndim - 1 else 1
        self.one_dimensional = long_axes < 2
        self.along_first = self.first_row > 0 and divisor % self.first_row == 0
        self.along_last = self.last_row > 0 and divisor % self.last_row == 0
        self.axis, self.certain = NO_AXIS, False
        """What `pair_with` has found: the best axis, and whether no other would do."""

    def row(self, axis: int) -> int:
        """The elements in one step along ``axis``."""
        return self.first_row if axis == FIRST else self.last_row

    def is_possible(self, axis: int) -> bool:
        """Whether each block is a number of whole steps along ``axis``."""
        return self.along_first if axis == FIRST else self.along_last

    def is_strided(self, axis: int) -> bool:
        """Whether the blocks along ``axis`` are anything but runs of memory."""
        return axis == ~self.slowest and not self.one_dimensional

    def block_shape(self, axis: int, count: int) -> tuple[int, ...]:
        """The shape of a block of ``count`` elements, with all the array's axes."""
        length, shape = count // self.row(axis), self.array.shape
        return (length, *shape[1:]) if axis == FIRST else (*shape[:-1], length)

    def code(self, axis: int, count: int) -> int:
        """The code that a block travels with."""
        if axis == NO_AXIS:
            return FLAT
        length = count // self.row(axis)
        dropped = 1 if self.stacked and length == 1 else 0
        if axis == FIRST:
            return _code(self.array, 0, length, dropped, self.ndim)
        return _code(self.array, self.ndim - 1, length, 0, self.ndim - dropped)

    def match(self, axis: int, count: int, code: int) -> int:
        """How well a block along ``axis`` has the shape of ``code``."""
        if not self.is_possible(axis) or count % self.row(axis) or code == FLAT:
            return NO_MATCH
        array, length = self.array, count // self.row(axis)
        index, first, end = 0 if axis == FIRST else self.ndim - 1, 0, self.ndim
        while _code(array, index, length, first, end) != code:
            outermost = first if axis == FIRST else end - 1
            if end - first == 1 or _length(array, index, length, outermost) != 1:
                return LOOSE if _is_nearly(array, index, length, first, end, code) else NO_MATCH
            if axis == FIRST:
                first += 1
            else:
                end -= 1
        return EXACT

    def axis_for(self, count: int, code: int) -> int:
        """The axis along which a block of ``count`` elements has the shape of ``code``."""
        match = self.match(self.slowest, count, code)
        if match != EXACT and self.match(~self.slowest, count, code) > match:
            return ~self.slowest
        return NO_AXIS if match == NO_MATCH else self.slowest

    def guess(self) -> int:
        """The axis where no other shape is known."""
        if self.is_possible(self.slowest):
            return self.slowest
        return ~self.slowest if self.is_possible(~self.slowest) else NO_AXIS

    def run_axis(self) -> int:
        """The axis along which the blocks are runs of memory, if there is one."""
        return NO_AXIS if self.is_strided(self.guess()) else self.guess()

    def flags(self, axis: int, certain: bool) -> int:
        """The layout of blocks that are sent along ``axis``."""
        other = (axis != FIRST and self.along_first) or (axis != LAST and self.along_last)
        doubt = AMBIGUOUS if other and not (certain or self.one_dimensional) else 0
        return self.layout | doubt | (STRIDED if self.is_strided(axis) else 0)

    def for_scatter(self, count: int, own: int) -> int:
        """Set the ``axis`` along which a root sends, and return the layout.

        ``own`` is the code of its own block, or -1.
        """
        self.axis = self.axis_for(count, own)
        if self.axis == NO_AXIS and (own < 0 or count == 0):
            self.axis = self.guess()
            layout = self.flags(self.axis, False)
            # Rows of a C array are so common that they are not worth a reply from every rank.
            if layout & STRIDED or (layout & FORTRAN and layout & AMBIGUOUS):
                layout = layout & ~AMBIGUOUS | CONFIRM
            return layout
        if self.axis == NO_AXIS:
            self.axis = self.run_axis()
            return self.flags(self.axis, own & 1 == 1)
        return self.flags(self.axis, self.match(~self.axis, count, own) == NO_MATCH)

    def pair_with(self, target: "Axes", count: int) -> bool:
        """Set ``axis`` here and in ``target``, to give blocks of one shape. False if none do."""
        best, self.certain = 0, True
        self.axis = target.axis = NO_AXIS
        for turn in range(4):
            ours, theirs = LAST if turn & 2 else FIRST, LAST if turn & 1 else FIRST
            if not self.is_possible(ours):
                continue
            match = target.match(theirs, count, self.code(ours, count))
            if match == NO_MATCH:
                continue
            if self.axis != NO_AXIS and self.axis != ours:
                self.certain = False
            # The better match wins, then the fewer strided sides, then our first axis.
            rating = 8 * match + 2 * ((ours == self.slowest) + (theirs == target.slowest))
            rating += ours == FIRST
            if rating > best:
                best, self.axis, target.axis = rating, ours, theirs
        return best != 0

    def block(self, element: int, axis: int, start: int, count: int, layout: int) -> Buffer:
        """One block, with its elements in the order of ``layout``."""
        first = start // self.row(axis)
        rows = slice(first, first + count // self.row(axis))
        view = self.array[rows] if axis == FIRST else self.array[..., rows]
        return native_view(view.T if layout & FORTRAN else view, element)

    def end_to_end(self, buffer: Buffer, axis: int, number: int, layout: int) -> Buffer:
        """All ``number`` equal blocks in turn, each in the order of ``layout``."""
        if axis == NO_AXIS or (axis == self.slowest and layout & FORTRAN == self.layout):
            return in_order(buffer, buffer.layout)
        shape, strides = self.block_shape(axis, self.array.size // number), self.array.strides
        step, order = strides[axis] * shape[axis], -1 if layout & FORTRAN else 1
        dimensions = (number, *shape[::order]), (step, *strides[::order])
        return native_view(self.array, buffer.element, dimensions)


def equal_axes(buffer: Buffer, number: int) -> Axes | None:
    """The axes of a buffer of ``number`` equal blocks, if it is a bare array that has several."""
    if not (buffer.shape and buffer.size):
        return None
    axes = Axes.__new__(Axes)
    axes.setup(buffer, buffer.size // buffer.datatype._size // number, True)
    return axes


def axes_of(blocks: BufferBlocks) -> Axes | None:
    """The axes of a buffer of blocks, if it is a bare array that has several."""
    if not blocks.has_axes:
        return None
    divisor = 0
    for index in range(blocks.number):
        if blocks.count(index):
            divisor = _gcd(_gcd(divisor, blocks.count(index)), blocks.displacement(index))
    axes = Axes.__new__(Axes)
    axes.setup(blocks.buffer, divisor, blocks.equal)
    return axes


def _gcd(one: int, other: int) -> int:
    while other:
        one, other = other, one % other
    return one
