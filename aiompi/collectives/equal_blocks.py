"""The regions of gathers, scatters and all-to-alls of equal blocks, within one group.

A message may hold many blocks, and has one layout and shape for all of them. So a rank keeps every
block that it relays in one order, and passes on flags for what it has seen.
"""

from aiompi._util.free_list import FreeList
from aiompi.collectives.axes import Axes, equal_axes, in_order, place_block
from aiompi.collectives.block_layout import (
    ANY_FORTRAN,
    NO_AXIS,
    REORDERED,
    SHAPES_DIFFER,
    shape_mismatch,
)
from aiompi.collectives.call import Call
from aiompi.collectives.data import BufferData, Slices
from aiompi.collectives.schedule import OUTPUT, Step
from aiompi.datatypes.arrays import transposed
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import FORTRAN

FREE_EXCHANGES, FREE_GATHERS, FREE_SCATTERS = FreeList(), FreeList(), FreeList()


class EqualData(BufferData):
    """What the three kinds share. A block that does not fit is reported at the end."""

    latest: Buffer
    """At the root of a gather, the view of OUTPUT for the block that came last."""

    def prepare(self, call: Call, source: Buffer, target: Buffer) -> None:
        """Stand for the buffers of a new call."""
        self.setup(source, target, call.context.slice_size)
        self.name, self.rank, self.number = call.name, call.rank, call.context.size
        self.mismatched = False
        self.axes: Axes | None = None
        self.axis = NO_AXIS
        self.count = 0
        """The elements in a block, if there are ``axes``."""
        self.whole = target
        """The receive buffer as it was given."""

    def keep_in(self, free: FreeList) -> None:
        """`recycle` into this list."""
        self._release()
        self.axes = None
        self.whole = self.latest = NOTHING
        free.put(self)

    def find_axes(self, buffer: Buffer) -> Axes | None:
        """Set ``axes`` to those of the buffer that has a block for each rank."""
        self.axes = equal_axes(buffer, self.number)
        if self.axes is not None:
            self.count = buffer.size // buffer.datatype._size // self.number
        return self.axes

    def replace(self, source: Buffer, target: Buffer) -> None:
        """Use these views of the buffers, whose elements are in the order in which they travel."""
        self.source = self.input = source
        self.target = self.output = target
        self.scattered = source.nbytes != source.size or target.nbytes != target.size

    def relay(self, step: Step, layout: int, shape: int) -> Buffer | None:
        """`place` on a rank that passes blocks on, and so needs them in its own order."""
        self.layout |= layout & ~FORTRAN
        if shape != self.shape:
            self.layout |= SHAPES_DIFFER
        elif (layout ^ self.layout) & FORTRAN:
            self.layout |= REORDERED
            return self._reordered(step, layout)
        return None

    def _reordered(self, step: Step, layout: int) -> Buffer:
        axes = self.axes
        if axes is None:
            shape, item_size = self.source.array.shape, self.source.datatype._size
        elif step.region == OUTPUT:
            return self.part(axes.end_to_end(self.whole, self.axis, self.number, layout), step)
        else:
            shape, item_size = axes.block_shape(self.axis, self.count), self.whole.datatype._size
        return transposed(self.incoming(step), shape, item_size, self.layout)

    def part(self, blocks: Buffer, step: Step) -> Buffer:
        """The items of ``step`` in a view of OUTPUT."""
        return blocks.window(step.start * self.unit, step.length * self.unit, self.element)

    def end(self) -> Slices:
        if self.mismatched:
            raise shape_mismatch(self.name, self.rank)
        return None


class ExchangeData(EqualData):
    """An allgather or an all-to-all. Each rank finds the axes from its own two buffers."""

    def recycle(self) -> None:
        self.keep_in(FREE_EXCHANGES)

    def for_allgather(self, own: int) -> None:
        """The source is one block with the code ``own``, or else is the target."""
        source, axes = self.source, self.find_axes(self.target)
        if axes is not None:
            self.axis = axes.guess() if self.in_place else axes.axis_for(self.count, own)
        if self._settle() and not self.in_place and self.layout:
            self.replace(in_order(source, self.layout), self.target)

    def for_alltoall(self) -> None:
        """The source has a block for each rank too."""
        source = self.source
        sending, axes = equal_axes(source, self.number), self.find_axes(self.target)
        if sending is not None and axes is not None:
            sending.pair_with(axes, source.size // source.datatype._size // self.number)
            self.axis = axes.axis
        if self._settle() and source is not self.whole:
            assert sending is not None
            blocks = sending.end_to_end(source, sending.axis, self.number, self.layout)
            self.replace(blocks, self.target)

    def _settle(self) -> bool:
        """Lay the target's blocks along ``axis``. False means that they are runs of memory."""
        source, target, axes = self.source, self.target, self.axes
        self.layout = ANY_FORTRAN if (source.layout | target.layout) & FORTRAN else 0
        if axes is None or self.axis == NO_AXIS:
            return False
        self.shape = axes.code(self.axis, self.count)
        self.layout |= axes.layout if self.shape else 0
        if self.axis != axes.slowest:
            blocks = axes.end_to_end(target, self.axis, self.number, axes.layout)
            self.replace(blocks if source is target else source, blocks)
        return True

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        place = self.relay(step, layout, shape)
        self.mismatched = self.layout & ANY_FORTRAN != 0 and self.layout & SHAPES_DIFFER != 0
        return place


class GatherData(EqualData):
    """A gather. The root finds the axis from the shape of each block that it gets."""

    def recycle(self) -> None:
        self.keep_in(FREE_GATHERS)

    def for_sender(self, own: int) -> None:
        """The source is one block with the code ``own``."""
        self.shape = own
        if self.source.shape and self.source.layout & FORTRAN:
            self.layout = FORTRAN | ANY_FORTRAN

    def for_root(self, own: int) -> None:
        """As `for_sender`, unless the root's block is in place."""
        self.shape = -1
        if self.find_axes(self.target) is not None and not self.in_place:
            self.replace(self.source, self._blocks(self.source.layout & FORTRAN, own))

    def _blocks(self, layout: int, shape: int) -> Buffer:
        """The target for blocks of this layout and shape, which must agree with earlier ones."""
        axes = self.axes
        assert axes is not None
        axis = axes.axis_for(self.count, shape)
        if self.shape >= 0 and axes.is_strided(axis) != axes.is_strided(self.axis):
            self.mismatched = True
        self.axis, self.layout, self.shape = axis, layout, shape
        self.latest = axes.end_to_end(self.whole, axis, self.number, layout)
        return self.latest

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        if self.whole is NOTHING:
            return self.relay(step, layout, shape)
        place = None
        if self.axes is not None:
            if layout & FORTRAN != self.layout or shape != self.shape:
                self._blocks(layout & FORTRAN, shape)
            if self.latest is not self.output:
                place = self.part(self.latest, step)
            if layout & SHAPES_DIFFER and (layout & ANY_FORTRAN or self.latest.nbytes == 0):
                self.mismatched = True
        if layout & REORDERED and self.axis == NO_AXIS:
            self.mismatched = True
        return place


class ScatterData(EqualData):
    """A scatter. Blocks travel as the root sends them, and each rank rearranges its own."""

    def recycle(self) -> None:
        self.keep_in(FREE_SCATTERS)

    def for_root(self, own: int) -> None:
        """The target is one block with the code ``own``, which is -1 if it stays in place."""
        axes = self.find_axes(self.source)
        if axes is not None:
            self.layout = axes.for_scatter(self.count, own)
            self.shape = axes.code(axes.axis, self.count)
            source = axes.end_to_end(self.source, axes.axis, self.number, self.layout)
            self.replace(source, self.target if own < 0 else self._own_place(own))

    def for_receiver(self, own: int, root: int) -> None:
        """The target is one block with the code ``own``."""
        self.own, self.root = own, root

    def _own_place(self, own: int) -> Buffer:
        place = place_block(self.whole, own, self.layout, self.shape)
        self.mismatched = place is None
        return self.whole if place is None else place

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        self.layout, self.shape = layout, shape
        if layout == 0 and self.whole.layout == 0:
            return None
        self.output = self._own_place(self.own)
        return self.incoming(step) if step.region == OUTPUT else None


def exchange_data() -> ExchangeData:
    """Data that needs an `EqualData.prepare`."""
    data: ExchangeData | None = FREE_EXCHANGES.take()
    return ExchangeData() if data is None else data


def gather_data() -> GatherData:
    """Data that needs an `EqualData.prepare`."""
    data: GatherData | None = FREE_GATHERS.take()
    return GatherData() if data is None else data


def scatter_data() -> ScatterData:
    """Data that needs an `EqualData.prepare`."""
    data: ScatterData | None = FREE_SCATTERS.take()
    return ScatterData() if data is None else data
