"""`BlockData`: the regions of a collective whose blocks of buffers are compared pair by pair.

Each block travels with a layout and a shape of its own, from which its receiver finds its place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from aiompi._util.free_list import FreeList
from aiompi.collectives.axes import Axes, axes_of, place_block, spec_shape
from aiompi.collectives.block_layout import AMBIGUOUS, EXACT, FLAT, NO_AXIS, STRIDED, shape_mismatch
from aiompi.collectives.bundles import Announcement
from aiompi.collectives.data import Slices, copy_in_slices, private_buffer
from aiompi.collectives.fingerprint import BlockSignature, pair_mismatch
from aiompi.collectives.items import ItemData
from aiompi.collectives.schedule import INPUT, OUTPUT, SCRATCH, Schedule, Step
from aiompi.core.context import Context
from aiompi.datatypes.block_specs import BufferBlocks
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN, compatible
from aiompi.leaf.memory import Span

FREE_DATA = FreeList()


def block_data(context: Context, name: str) -> "BlockData":
    """The data of a call, with no blocks yet. The plan reads its specs, and then calls `ready`."""
    data: BlockData | None = FREE_DATA.take()
    if data is None:
        data = BlockData()
    data.arrange(context, name)
    data.strided = data.own_shape = data.kept = data.unchanged = -1
    data.found_layout = data.found_shape = 0
    data.one_input = data.mismatched = False
    return data


class BlockData(ItemData):
    """INPUT is the blocks of ``source``, and OUTPUT those of ``target``.

    A block that comes by itself is received in its place. One from a bundle waits in ``arrived``,
    and is copied there last.
    """

    one_input: bool
    """Whether every item of INPUT is the one block of ``source``."""
    kept: int
    """The block of OUTPUT that is in place already, and is the one input; or -1."""
    unchanged: int
    """A block of ``source`` that is copied only onto itself, and so needs no snapshot; or -1."""
    strided: int
    """Whether the blocks so far lie along the axis that is not the slowest, or -1."""
    own_shape: int
    """The code of a target that is one block, or -1."""
    found_layout: int
    found_shape: int
    """Of the block that has come last."""
    from_row: bool
    """Whether `locate` has given the memory of a block, and not a buffer that is the block."""
    mismatched: bool

    def __init__(self) -> None:
        self.source, self.target = BufferBlocks(), BufferBlocks()
        self.release()

    def release(self) -> None:
        ItemData.release(self)
        self.source.clear()
        self.target.clear()
        self.axes: Axes | None = None
        self.arrived: list[Any] | None = None
        self.copies: list[tuple[Buffer, Buffer]] | None = None
        """The snapshot of each block, and the block. A persistent call uses them again."""

    def recycle(self) -> None:
        self.release()
        FREE_DATA.put(self)

    def ready(self, senders: Sequence[int]) -> None:
        """``source`` and ``target`` have been read. The target's blocks come from ``senders``."""
        self.senders = senders
        self.input_count, self.output_count = self.source.number, self.target.number
        if self.target.has_axes:
            self.axes = axes_of(self.target)
        self.snapshot = self.source.buffer.overlaps(self.target.buffer)

    # How the blocks are sent

    def send_whole(self, spec: Any) -> None:
        """``source`` is the buffer of ``spec``, as one block."""
        buffer = self.source.buffer
        self.source.describe(0, buffer.layout & FORTRAN, spec_shape(spec, buffer))
        self.one_input = True

    def send_flat(self) -> None:
        """``source`` has no axes."""
        for index in range(self.source.number):
            self.source.describe(index, 0, FLAT)

    def send_along(self, axes: Axes, axis: int, layout: int) -> None:
        """The blocks of ``source`` lie along ``axis``, and travel with this layout."""
        for index in range(self.source.number):
            _lay_along(self.source, index, axes, axis, layout)

    def send_exchanged(self, all_ranks: bool) -> None:
        """For an all-to-all, in which this rank's receive buffer stands for the others'.

        Unless the exchange is among ``all_ranks``, it may well be unlike them.
        """
        if not self.source.has_axes:
            self.send_flat()
            return
        axes, other, largest = axes_of(self.source), self.axes, 0
        assert axes is not None
        for index in range(self.source.number):
            largest = max(largest, self.source.count(index))
        if other is not None and axes.pair_with(other, largest):
            axis, certain = axes.axis, axes.certain or not axes.layout
        else:
            certain = other is not None and all_ranks
            flat = other is None and self.output_size() != 0
            axis = axes.run_axis() if certain or flat else axes.guess()
        self.send_along(axes, axis, axes.flags(axis, certain))

    def keep_in_place(self, index: int, sent: bool) -> None:
        """The one input is the block that lies at ``index`` of OUTPUT already."""
        axes, self.kept = self.axes, index
        self.target.describe(index, 0, FLAT)
        if sent and axes is not None:
            axis = axes.guess()
            self.strided = axes.is_strided(axis)
            _lay_along(self.target, index, axes, axis, axes.flags(axis, True))

    def output_size(self) -> int:
        """The bytes in all the blocks of OUTPUT."""
        total = 0
        for index in range(self.target.number):
            total += self.target.size(index)
        return total

    # The steps

    def begin(self, schedule: Schedule) -> Slices:
        ItemData.begin(self, schedule)
        if not self.snapshot:
            return None
        self.snapshot = False  # a later round must not copy what this one has received
        if self.copies is None:
            self.copies = []
            for index in range(self.source.number):
                if index != self.unchanged:
                    block = self.source.block(index)
                    private = private_buffer(block.size, block.element)
                    self.source.set_block(index, private)
                    self.copies.append((private, block))
        return _copy_blocks(self.copies, self.context.slice_size)

    def _blocks(self, region: int) -> BufferBlocks:
        return self.source if region == INPUT and self.kept < 0 else self.target

    def _row(self, region: int, index: int) -> int:
        if region != INPUT:
            return index
        return self.kept if self.kept >= 0 else 0 if self.one_input else index

    def item(self, region: int, index: int) -> Any:
        if region == SCRATCH:
            return self.scratch[index]
        if region == OUTPUT and self.arrived is not None and self.arrived[index] is not None:
            return self.arrived[index]
        blocks, row = self._blocks(region), self._row(region, index)
        block = blocks.block(row)
        block.layout, block.shape = blocks.layout(row), blocks.shape(row)
        return block

    def locate(self, step: Step) -> Buffer:
        self.from_row = not (self.bundled or step.region == SCRATCH or self.arrived is not None)
        if not self.from_row:
            return ItemData.locate(self, step)
        blocks, row = self._blocks(step.region), self._row(step.region, step.start)
        self.offset, self.nbytes = blocks.start(row), blocks.size(row)
        self.sent_element = blocks.element(row)
        self.layout, self.shape = blocks.layout(row), blocks.shape(row)
        return blocks.memory_of(row)

    def payload(self, memory: Buffer) -> Buffer:
        if not self.from_row:
            return memory
        block = memory.window(self.offset, self.nbytes, self.sent_element)
        block.layout = self.layout
        return block

    def incoming(self, step: Step) -> Buffer | None:
        if self.bundled or step.region != OUTPUT:
            return None
        return self.target.block(step.start)

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        if self.bundled or step.region != OUTPUT:
            return ItemData.take(self, step, frame, at, nbytes, element, layout, shape)
        if not self._fits(step.start, nbytes, element):
            return False
        self._find_place(step.start, layout, shape)
        self.target.memory_of(step.start).write(self.target.start(step.start), frame, at, nbytes)
        return True

    def _fits(self, index: int, nbytes: int, element: int) -> bool:
        if nbytes != self.target.size(index):
            return False
        wanted = self.target.element(index)
        return element == wanted or nbytes == 0 or compatible(element, wanted)

    def place(self, step: Step, layout: int, shape: int) -> Buffer | None:
        return (
            self.target.block(step.start) if self._find_place(step.start, layout, shape) else None
        )

    def _find_place(self, index: int, layout: int, shape: int) -> bool:
        """Have ``target`` say where a block belongs. True means that this has changed."""
        self.target.describe(index, layout, shape)  # an allgather passes the block on as it came
        self.found_layout, self.found_shape = layout, shape
        if self.arrived is not None:
            self.arrived[index] = None
        if layout == 0 and self.axes is None and not self.target.buffer.layout:
            return False
        return self.target.size(index) != 0 and self._rearrange(index, layout, shape)

    def _rearrange(self, index: int, layout: int, shape: int) -> bool:
        target, axes = self.target, self.axes
        if self.own_shape >= 0:
            place = place_block(target.buffer, self.own_shape, layout, shape)
            self.mismatched |= place is None
        elif axes is None:
            self.mismatched |= layout & STRIDED != 0
            place = None
        else:
            place = self._place_along(axes, index, layout, shape)
        if place is not None:
            target.set_block(index, place)
        return place is not None

    def _place_along(self, axes: Axes, index: int, layout: int, shape: int) -> Buffer | None:
        count = self.target.count(index)
        axis = axes.axis_for(count, shape)
        strided = axes.is_strided(axis)
        if axis == NO_AXIS:
            self.mismatched |= layout & (STRIDED | AMBIGUOUS) != 0
        elif layout & AMBIGUOUS:
            self.mismatched |= axes.match(axis, count, shape) != EXACT
        self.mismatched |= self.strided >= 0 and self.strided != strided
        self.strided = strided
        if axis == NO_AXIS or not (strided or (layout ^ axes.layout) & FORTRAN):
            return None
        first = self.target.displacement(index)
        return axes.block(self.target.element(index), axis, first, count, layout)

    def local(self, step: Step) -> Slices:
        if step.left_region == INPUT and step.region == OUTPUT and step.length == 1:
            if self.target.number == 0 or step.start == self.kept:
                return None
            row, index = self._row(INPUT, step.left_start), step.start
            size = self.source.size(row)
            if size <= self.context.slice_size:
                self._check(index, size, self.source.element(row))
                self._find_place(index, self.source.layout(row), self.source.shape(row))
                place, at = self.target.memory_of(index), self.target.start(index)
                self.source.memory_of(row).read_into(self.source.start(row), place, at, size)
                return None
        return ItemData.local(self, step)

    def _check(self, index: int, nbytes: int, element: int) -> None:
        if not self._fits(index, nbytes, element):
            assert self.senders is not None
            sent, expected = BlockSignature(nbytes, element), self.target.block(index)
            raise pair_mismatch(self.name, self.senders[index], sent, self.context.rank, expected)

    def store(self, region: int, index: int, item: Any) -> None:
        if region != OUTPUT:
            self.scratch[index] = item
        elif self.target.number and index != self.kept:
            block: Buffer = item
            self._check(index, block.size, block.element)
            if type(block) is not Announcement:
                self._find_place(index, block.layout, block.shape)
            if self.arrived is None:
                self.arrived = [None] * self.target.number
            self.arrived[index] = block

    def end(self) -> Slices:
        if self.mismatched:
            raise shape_mismatch(self.name, self.context.rank)
        self.snapshot = self.copies is not None
        if self.arrived is None:
            return None
        arrived, self.arrived, copies = self.arrived, None, []
        for index in range(self.target.number):
            if arrived[index] is not None:
                copies.append((self.target.block(index), arrived[index]))
        return _copy_blocks(copies, self.context.slice_size)


def _lay_along(blocks: BufferBlocks, index: int, axes: Axes, axis: int, layout: int) -> None:
    count, first = blocks.count(index), blocks.displacement(index)
    if count and axes.is_strided(axis):
        blocks.set_block(index, axes.block(blocks.element(index), axis, first, count, layout))
    blocks.describe(index, layout, axes.code(axis, count))


def _copy_blocks(copies: list[tuple[Buffer, Buffer]], slice_size: int) -> Slices:
    """Copy the second of each pair to the first: up to a slice now, the rest by the iterator."""
    room = slice_size
    for index in range(len(copies)):
        place, block = copies[index]
        room -= place.size
        if room < 0:
            return _copy_later(copies[index:], slice_size)
        block.read_into(0, place, 0, place.size)
    return None


def _copy_later(copies: list[tuple[Buffer, Buffer]], slice_size: int) -> Iterator[None]:
    for place, block in copies:
        yield
        yield from copy_in_slices(place, block, slice_size) or ()
