"""Which axis of an array a collective's blocks lie along, and in what order their elements travel.

Blocks lie along the first or the last axis, whichever gives the other side's shape. If both do, it
is the slowest in memory. If neither does, the axis is None: the blocks are runs of memory.

A message carries its blocks in the sender's order, with a `shape_of` code. The receiver compares
that with its own shape, and rearranges what differs. A sender has to choose its axis without seeing
the receiver, so it flags a choice that may be wrong.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from aiompi.collectives.fingerprint import SHAPE_MASK
from aiompi.datatypes.arrays import native, native_view
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN, UNTYPED, Array
from aiompi.errors import ErrorClass, MismatchError

Shape = tuple[int, ...]
FIRST, LAST = 0, -1
FLAT = 2
"""The code of a block that has no shape: its spec has a count or a datatype, or it is bytes."""
NO_MATCH, LOOSE, EXACT = range(3)

# A message's layout has FORTRAN, and these flags if it was taken from a buffer of blocks.
STRIDED = 2
"""The block is not a run of the sender's memory, so the receiver must have its shape."""
AMBIGUOUS = 4
"""The other axis was possible too, so a receiver with several axes must have the block's shape."""
CONFIRM = 8
"""The root had no block to compare with. The receiver is to reply with its shape."""
Confirm = Callable[[Any, int, int], None]
"""Arranges that reply, given the call's data and the layout and shape of the block."""


def shape_of(shape: Shape) -> int:
    """The code of a shape: odd, or 0 for one axis."""
    return hash(shape) & SHAPE_MASK | 1 if len(shape) > 1 else 0


def spec_shape(spec: Any, buffer: Buffer) -> int:
    """The code of a spec that is one block."""
    if buffer.shape:
        return buffer.shape & SHAPE_MASK
    return FLAT if buffer.element == UNTYPED or isinstance(spec, list | tuple) else 0


def shape_mismatch(name: str, rank: int) -> MismatchError:
    """The error for blocks whose elements can't be told to belong at one place."""
    return MismatchError(
        f"{name} on rank {rank}: the ranks' blocks differ in shape, so it is not clear where each "
        "element belongs; give bare arrays that match on every rank, or a datatype on every rank",
        ErrorClass.NOT_SAME,
    )


def _trimmed(shape: Shape, axis: int) -> list[Shape]:
    """``shape``, and what is left of it as axes of length 1 are taken from that end."""
    shapes = [shape]
    while len(shape) > 1 and shape[axis] == 1:
        shape = shape[1:] if axis == FIRST else shape[:-1]
        shapes.append(shape)
    return shapes


@lru_cache(maxsize=256)
def _codes(shape: Shape) -> set[int]:
    """The codes of ``shape``, give or take an axis of length 1 at one end."""
    shapes = [*_trimmed(shape, FIRST), *_trimmed(shape, LAST), (1, *shape), (*shape, 1)]
    return set(map(shape_of, shapes))


def in_order(buffer: Buffer, layout: int) -> Buffer:
    """A bare array's elements, natively, in Fortran order if ``layout`` says so, or by index."""
    if not (buffer.shape and (layout ^ buffer.layout) & FORTRAN):
        return native(buffer)
    return native_view(buffer.array.T if layout & FORTRAN else buffer.array, buffer.element)


def place_block(buffer: Buffer, own: int, layout: int, shape: int) -> Buffer | None:
    """Where a block lands in a buffer that is one block, of code ``own``. None is a mismatch."""
    if has_shape(buffer, own, shape):
        return in_order(buffer, layout)
    if layout & (STRIDED | CONFIRM) == STRIDED or (layout & AMBIGUOUS and buffer.shape):
        return None if buffer.size else buffer
    return native(buffer)


def has_shape(buffer: Buffer, own: int, shape: int) -> bool:
    """Whether a buffer that is one block, of code ``own``, has the shape of the code ``shape``."""
    count = buffer.size // max(1, buffer.datatype._size)
    return own != FLAT and shape in _codes(buffer.array.shape if own else (count,))


class Axes:
    """The ways in which an array of ``shape`` can hold blocks at ``starts``, all in elements.

    ``stacked`` says that the blocks are equal, so one of length 1 along the axis is without it.
    """

    def __init__(
        self, shape: Shape, layout: int, starts: Sequence[int], counts: Sequence[int], stacked: bool
    ) -> None:
        self.shape, self.starts, self.counts, self.stacked = shape, starts, counts, stacked
        self.layout = layout & FORTRAN
        self.slowest = LAST if self.layout else FIRST
        self.rows = {FIRST: math.prod(shape[1:]), LAST: math.prod(shape[:-1])}
        """The elements in one step along each axis."""
        self.possible = [axis for axis in (self.slowest, ~self.slowest) if self._divides(axis)]
        self.one_dimensional = sum(length > 1 for length in shape) < 2

    def _divides(self, axis: int) -> bool:
        row = self.rows[axis]
        ranges = zip(self.starts, self.counts, strict=True)
        return row > 0 and not any(
            count and (count % row or start % row) for start, count in ranges
        )

    def is_strided(self, axis: int | None) -> bool:
        """Whether the blocks along ``axis`` are anything but runs of memory."""
        return axis == ~self.slowest and not self.one_dimensional

    def block_shape(self, axis: int, count: int) -> Shape:
        """The shape of a block of ``count`` elements, with all the array's axes."""
        length = count // self.rows[axis]
        return (length, *self.shape[1:]) if axis == FIRST else (*self.shape[:-1], length)

    def sent_shape(self, axis: int, count: int) -> Shape:
        """The shape that a block travels with."""
        shapes = _trimmed(self.block_shape(axis, count), axis)
        return shapes[1] if self.stacked and len(shapes) > 1 else shapes[0]

    def code(self, axis: int | None, count: int) -> int:
        """The code that a block travels with."""
        return FLAT if axis is None else shape_of(self.sent_shape(axis, count))

    def match(self, axis: int, count: int, code: int) -> int:
        """How well a block along ``axis`` has the shape of ``code``."""
        if count % self.rows[axis]:
            return NO_MATCH
        shapes = _trimmed(self.block_shape(axis, count), axis)
        if code in map(shape_of, shapes):
            return EXACT
        return LOOSE if code in _codes(shapes[-1]) else NO_MATCH

    def axis_for(self, count: int, code: int) -> int | None:
        """The axis along which a block of ``count`` elements has the shape of ``code``."""
        matches = [self.match(axis, count, code) for axis in self.possible]
        best = max(matches, default=NO_MATCH)
        return self.possible[matches.index(best)] if best else None

    def guess(self) -> int | None:
        """The axis where no other shape is known."""
        return self.possible[0] if self.possible else None

    def run_axis(self) -> int | None:
        """The axis along which the blocks are runs of memory, if there is one."""
        return None if self.is_strided(self.guess()) else self.guess()

    def flags(self, axis: int | None, certain: bool) -> int:
        """The layout of blocks that are sent along ``axis``."""
        others = [each for each in self.possible if each != axis and not self.one_dimensional]
        doubt = AMBIGUOUS if others and not certain else 0
        return self.layout | doubt | (STRIDED if self.is_strided(axis) else 0)

    def for_scatter(self, count: int, own: int) -> tuple[int | None, int]:
        """The axis and the layout with which a root sends. ``own`` is its block's code, or -1."""
        axis = self.axis_for(count, own)
        if axis is None and (own < 0 or count == 0):
            axis = self.guess()
            layout = self.flags(axis, False)
            # Rows of a C array are so common that they are not worth a reply from every rank.
            if layout & STRIDED or (layout & FORTRAN and layout & AMBIGUOUS):
                layout = layout & ~AMBIGUOUS | CONFIRM
            return axis, layout
        matches = [each for each in self.possible if self.match(each, count, own)]
        certain = len(matches) == 1 or (own & 1 == 1 and not matches)
        axis = self.run_axis() if axis is None else axis
        return axis, self.flags(axis, certain)

    def pairs(self, target: "Axes") -> list[tuple[int, int]]:
        """The axes here and in ``target`` that give blocks of one shape, the best pair first."""
        count, found = max(self.counts), []
        for ours in self.possible:
            for theirs in target.possible:
                if match := target.match(theirs, count, self.code(ours, count)):
                    strided = (ours != self.slowest) + (theirs != target.slowest)
                    found.append(((-match, strided, ours != FIRST), (ours, theirs)))
        return [pair for _, pair in sorted(found)]

    def block(self, array: Array, element: int, axis: int, index: int, layout: int) -> Buffer:
        """One block, with its elements in the order of ``layout``."""
        first = self.starts[index] // self.rows[axis]
        rows = slice(first, first + self.counts[index] // self.rows[axis])
        view = array[rows] if axis == FIRST else array[..., rows]
        return native_view(view.T if layout & FORTRAN else view, element)

    def end_to_end(self, buffer: Buffer, axis: int | None, layout: int) -> Buffer:
        """All the equal blocks in turn, each with its elements in the order of ``layout``."""
        if axis is None or (axis == self.slowest and layout & FORTRAN == self.layout):
            return native(buffer)
        array = buffer.array
        shape, strides = self.block_shape(axis, self.counts[0]), array.strides
        step, order = strides[axis] * shape[axis], -1 if layout & FORTRAN else 1
        dimensions = (len(self.counts), *shape[::order]), (step, *strides[::order])
        return native_view(array, buffer.element, dimensions)


@lru_cache(maxsize=256)
def equal_axes(shape: Shape, layout: int, number: int) -> Axes:
    """The axes of an array that is ``number`` equal blocks."""
    count = math.prod(shape) // number
    return Axes(shape, layout, [index * count for index in range(number)], [count] * number, True)
