"""The regions of gathers, scatters and all-to-alls of equal blocks, within one group.

A message may hold many blocks, and has one layout and shape for all of them. So a rank keeps every
block that it relays in one order, and passes on flags for what it has seen.
"""

from functools import lru_cache

from aiompi.collectives.axes import (
    CONFIRM,
    Axes,
    Confirm,
    equal_axes,
    in_order,
    place_block,
    shape_mismatch,
    shape_of,
)
from aiompi.collectives.call import Call
from aiompi.collectives.data import BufferData, Slices
from aiompi.collectives.schedule import OUTPUT, Step
from aiompi.datatypes.arrays import transposed
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import FORTRAN

REORDERED = 2
"""Some block has been put in another order than its sender's."""
ANY_FORTRAN = 4
"""Some block is from or for a Fortran array."""
SHAPES_DIFFER = 8


def axes_of(buffer: Buffer, number: int) -> Axes | None:
    """The axes of a buffer of ``number`` blocks, if it is a bare array that has several."""
    if buffer.shape and buffer.size:
        return equal_axes(buffer.array.shape, buffer.layout & FORTRAN, number)
    return None


@lru_cache(maxsize=256)
def _axis_for(axes: Axes, code: int) -> int | None:
    return axes.axis_for(axes.counts[0], code)


@lru_cache(maxsize=256)
def _pair_for(source: Axes, target: Axes) -> tuple[int, int] | None:
    return next(iter(source.pairs(target)), None)


@lru_cache(maxsize=256)
def _sent_shape(axes: Axes, axis: int) -> tuple[tuple[int, ...], int]:
    shape = axes.sent_shape(axis, axes.counts[0])
    return shape, shape_of(shape)


@lru_cache(maxsize=256)
def _for_scatter(axes: Axes, own: int) -> tuple[int | None, int, int]:
    axis, layout = axes.for_scatter(axes.counts[0], own)
    return axis, layout, axes.code(axis, axes.counts[0])


class EqualData(BufferData):
    """What the three kinds share. A block that does not fit is reported at the end."""

    def __init__(self, call: Call, source: Buffer, target: Buffer) -> None:
        self.scratch = NOTHING
        self.setup(source, target, 1, call.context.slice_size)
        self.name, self.rank = call.name, call.rank
        self.mismatched = False
        self.axes: Axes | None = None
        self.axis: int | None = None
        self.whole = target
        """The receive buffer as it was given."""
        self.block_shape: tuple[int, ...] = ()
        self.item_size = 0

    def replace(self, source: Buffer, target: Buffer) -> None:
        """Use these views of the buffers, whose elements are in the order in which they travel."""
        self.source = self.input = source
        self.target = self.output = target
        self.scattered = source.nbytes != source.size or target.nbytes != target.size

    def relay(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        """`place` on a rank that passes blocks on, and so needs them in its own order."""
        self.layout |= layout & ~FORTRAN
        if shape != self.shape:
            self.layout |= SHAPES_DIFFER
        elif (layout ^ self.layout) & FORTRAN:
            self.layout |= REORDERED
            if step.region != OUTPUT:
                return transposed(buffer, self.block_shape, self.item_size, self.layout)
            assert self.axes is not None
            blocks = self.axes.end_to_end(self.whole, self.axis, layout)
            return blocks.window(step.start, buffer.size, buffer.element)
        return buffer

    def end(self) -> Slices:
        if self.mismatched:
            raise shape_mismatch(self.name, self.rank)
        return None


class ExchangeData(EqualData):
    """An allgather or an all-to-all. Each rank finds the axes from its own two buffers."""

    def for_allgather(self, number: int, own: int) -> None:
        """The source is one block with the code ``own``, or else is the target."""
        source, axes = self.source, axes_of(self.target, number)
        axis = None
        if axes is not None:
            axis = axes.guess() if self.in_place else _axis_for(axes, own)
        if self._settle(axes, axis) and not self.in_place and self.layout:
            self.replace(in_order(source, self.layout), self.target)

    def for_alltoall(self, number: int) -> None:
        """The source has ``number`` blocks too."""
        source = self.source
        sending, axes = axes_of(source, number), axes_of(self.target, number)
        pair = None if sending is None or axes is None else _pair_for(sending, axes)
        self._settle(axes, None if pair is None else pair[1])
        if sending is not None and pair is not None and source is not self.whole:
            self.replace(sending.end_to_end(source, pair[0], self.layout), self.target)

    def _settle(self, axes: Axes | None, axis: int | None) -> bool:
        """Lay the target's blocks along ``axis``. False means that they are runs of memory."""
        source, target = self.source, self.target
        self.layout = ANY_FORTRAN if (source.layout | target.layout) & FORTRAN else 0
        if axes is None or axis is None:
            return False
        self.axes, self.axis = axes, axis
        self.block_shape, self.shape = _sent_shape(axes, axis)
        self.item_size = target.datatype._size
        self.layout |= axes.layout if self.shape else 0
        if axis != axes.slowest:
            blocks = axes.end_to_end(target, axis, axes.layout)
            self.replace(blocks if source is target else source, blocks)
        return True

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        buffer = self.relay(step, buffer, layout, shape)
        self.mismatched = self.layout & ANY_FORTRAN != 0 and self.layout & SHAPES_DIFFER != 0
        return buffer


class GatherData(EqualData):
    """A gather. The root finds the axis from the shape of each block that it gets."""

    def for_sender(self, own: int) -> None:
        """The source is one block with the code ``own``."""
        self.shape = own
        if self.source.shape:
            self.block_shape, self.item_size = self.source.array.shape, self.source.datatype._size
            self.layout = FORTRAN | ANY_FORTRAN if self.source.layout & FORTRAN else 0

    def for_root(self, number: int, own: int) -> None:
        """As `for_sender`, unless the root's block is in place."""
        self.axes = axes_of(self.target, number)
        self.shape = -1
        if self.axes is not None and not self.in_place:
            self.replace(self.source, self._blocks(self.source.layout & FORTRAN, own))

    def _blocks(self, layout: int, shape: int) -> Buffer:
        """The target for blocks of this layout and shape, which must agree with earlier ones."""
        axes = self.axes
        assert axes is not None
        axis = _axis_for(axes, shape)
        if self.shape >= 0 and axes.is_strided(axis) != axes.is_strided(self.axis):
            self.mismatched = True
        self.axis, self.layout, self.shape = axis, layout, shape
        self.latest = axes.end_to_end(self.whole, axis, layout)
        return self.latest

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        if self.whole is NOTHING:
            return self.relay(step, buffer, layout, shape)
        axes = self.axes
        if axes is not None:
            if layout & FORTRAN != self.layout or shape != self.shape:
                self._blocks(layout & FORTRAN, shape)
            buffer = self.latest.window(step.start, buffer.size, buffer.element)
            if layout & SHAPES_DIFFER and (layout & ANY_FORTRAN or self.latest.nbytes == 0):
                self.mismatched = True
        if layout & REORDERED and self.axis is None:
            self.mismatched = True
        return buffer


class ScatterData(EqualData):
    """A scatter. Blocks travel as the root sends them, and each rank rearranges its own."""

    def for_root(self, number: int, own: int) -> None:
        """The target is one block with the code ``own``, which is -1 if it stays in place."""
        source, target = self.source, self.target
        self.axes = axes_of(source, number)
        if self.axes is not None:
            self.axis, self.layout, self.shape = _for_scatter(self.axes, own)
            source = self.axes.end_to_end(source, self.axis, self.layout)
            self.replace(source, target if own < 0 else self._own_place(own))

    def for_receiver(self, own: int, confirm: Confirm) -> None:
        """The target is one block with the code ``own``."""
        self.own, self.confirm = own, confirm

    def _own_place(self, own: int) -> Buffer:
        place = place_block(self.whole, own, self.layout, self.shape)
        self.mismatched = place is None
        return self.whole if place is None else place

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        self.layout, self.shape = layout, shape
        if layout == 0 and self.whole.layout == 0:
            return buffer
        if layout & CONFIRM:
            self.confirm(self, layout, shape)
        self.output = self._own_place(self.own)
        return self.outgoing(step) if step.region == OUTPUT else buffer
