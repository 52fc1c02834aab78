"""The regions of a collective whose blocks of buffers are compared pair by pair.

Each block travels with a layout and a shape of its own, from which its receiver finds its place.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from aiompi.collectives.axes import (
    AMBIGUOUS,
    CONFIRM,
    EXACT,
    FLAT,
    STRIDED,
    Axes,
    Confirm,
    place_block,
    shape_mismatch,
    spec_shape,
)
from aiompi.collectives.data import Slices, copy_slices
from aiompi.collectives.fingerprint import pair_mismatch
from aiompi.collectives.items import Announcement, Item, ItemData, new_item
from aiompi.collectives.schedule import INPUT, OUTPUT, Schedule, Step
from aiompi.core.context import Context
from aiompi.datatypes.block_specs import BufferBlocks
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN, compatible


def axes_of(vector: BufferBlocks) -> Axes | None:
    """The axes of a buffer of blocks, if it is a bare array that has several."""
    buffer, starts = vector.buffer, vector.starts
    if starts is None:
        return None
    counts = [block.size // buffer.datatype._size for block in vector.blocks]
    return Axes(buffer.array.shape, buffer.layout, starts, counts, vector.equal)


def one_block(vector: BufferBlocks, spec: Any) -> list[Buffer]:
    """The block to send from the buffer of ``spec``, which is one block."""
    block = vector.blocks[0]
    block.layout, block.shape = vector.buffer.layout & FORTRAN, spec_shape(spec, vector.buffer)
    return vector.blocks


def flat_blocks(vector: BufferBlocks) -> list[Buffer]:
    """The blocks to send from a buffer that has no axes."""
    for block in vector.blocks:
        block.shape = FLAT
    return vector.blocks


def blocks_along(vector: BufferBlocks, axes: Axes, axis: int | None, layout: int) -> list[Buffer]:
    """The blocks to send along ``axis``, with this layout."""
    blocks = []
    for index, (block, count) in enumerate(zip(vector.blocks, axes.counts, strict=True)):
        if axis is not None and count and axes.is_strided(axis):
            block = axes.block(vector.buffer.array, block.element, axis, index, layout)
        else:
            block = block.window(0, block.size, block.element)
        block.layout, block.shape = layout, axes.code(axis, count)
        blocks.append(block)
    return blocks


def blocks_to_exchange(source: BufferBlocks, target: BufferBlocks, all_ranks: bool) -> list[Buffer]:
    """The blocks that an all-to-all sends. This rank's receive buffer stands for the others'.

    Unless the exchange is among ``all_ranks``, it may well be unlike them.
    """
    axes = axes_of(source)
    if axes is None:
        return flat_blocks(source)
    other = axes_of(target)
    found = [pair[0] for pair in axes.pairs(other)] if other is not None else []
    if found:
        axis: int | None = found[0]
        certain = not axes.layout or len(set(found)) == 1
    else:
        certain = other is not None and all_ranks
        flat = other is None and any(block.size for block in target.blocks)
        axis = axes.run_axis() if certain or flat else axes.guess()
    return blocks_along(source, axes, axis, axes.flags(axis, certain))


class BlockData(ItemData):
    """A block that comes by itself is received in its place. Any other is copied there at the end.

    ``own_shape`` is the code of a target that is one block.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        source: BufferBlocks,
        blocks: Sequence[Buffer],
        target: BufferBlocks,
        senders: Sequence[int],
    ) -> None:
        inputs = [new_item(block, None) for block in blocks]
        self.arrange(context, name, inputs, len(target.blocks))
        self.target = target
        self.places = list(target.blocks)
        self.senders = senders
        self.snapshot = source is target or source.buffer.overlaps(target.buffer)
        self.axes = axes_of(target)
        self.strided: bool | None = None
        """Whether the blocks so far lie along the axis that is not the slowest."""
        self.own_shape: int | None = None
        self.confirm: Confirm | None = None
        self.kept = -1
        self.mismatched = False

    def begin(self, schedule: Schedule) -> Slices:
        super().begin(schedule)
        snapshot, self.snapshot = self.snapshot, False
        return self.make_private(self.regions[INPUT]) if snapshot else None

    def keep_in_place(self, index: int, sent: bool) -> None:
        """The one input is the block that lies at ``index`` of OUTPUT already."""
        axes, block = self.axes, self.places[index]
        block.shape = FLAT
        if sent and axes is not None:
            axis = axes.guess()
            self.strided = axes.is_strided(axis)
            block = blocks_along(self.target, axes, axis, axes.flags(axis, True))[index]
        self.regions[INPUT] = [new_item(block, None)]
        self.places[index], self.kept, self.snapshot = block, index, False

    def outgoing(self, step: Step) -> Buffer:
        payload = super().outgoing(step)
        self.layout, self.shape = payload.layout, payload.shape
        return payload

    def incoming(self, step: Step) -> Buffer | None:
        if self.bundled or step.region != OUTPUT:
            return None
        return self.target.blocks[step.start]

    def place(self, step: Step, buffer: Buffer, layout: int, shape: int) -> Buffer:
        place = self._find_place(step.start, layout, shape)
        # An allgather passes the block on from there, as it came.
        relayed = place.window(0, place.size, place.element) if layout else place
        relayed.layout, relayed.shape = layout, shape
        self.places[step.start] = relayed
        self.regions[OUTPUT][step.start] = new_item(relayed, None)
        return place

    def _find_place(self, index: int, layout: int, shape: int) -> Buffer:
        block, buffer, axes = self.target.blocks[index], self.target.buffer, self.axes
        if layout & CONFIRM and self.confirm is not None:
            self.confirm(self, layout, shape)
        if block.size == 0 or (layout == 0 and axes is None and not buffer.layout):
            return block
        if self.own_shape is not None:
            place = place_block(buffer, self.own_shape, layout, shape)
            self.mismatched |= place is None
            return block if place is None else place.window(0, block.size, block.element)
        if axes is None:
            self.mismatched |= bool(layout & STRIDED)
            return block
        count = axes.counts[index]
        axis = axes.axis_for(count, shape)
        exact = axis is not None and axes.match(axis, count, shape) == EXACT
        self.mismatched |= bool(
            (layout & STRIDED and axis is None) or (layout & AMBIGUOUS and not exact)
        )
        self.mismatched |= self.strided not in (None, axes.is_strided(axis))
        self.strided = axes.is_strided(axis)
        if axis is None or not (self.strided or (layout ^ axes.layout) & FORTRAN):
            return block
        return axes.block(buffer.array, block.element, axis, index, layout)

    def store(self, region: int, index: int, item: Item) -> None:
        if region == OUTPUT and self.places:
            block, place = item.encoded, self.places[index]
            assert block is not None
            typed = block.size == 0 or compatible(block.element, place.element)
            if block.size != place.size or not typed:
                raise pair_mismatch(self.name, self.senders[index], block, self.context.rank, place)
            if index != self.kept and not isinstance(block, Announcement):
                self.places[index] = self._find_place(index, block.layout, block.shape)
        if region != OUTPUT or self.places:
            self.regions[region][index] = item

    def end(self) -> Slices:
        if self.mismatched:
            raise shape_mismatch(self.name, self.context.rank)
        elsewhere = [
            (place, item.encoded)
            for place, item in zip(self.places, self.regions[OUTPUT], strict=True)
            if item is not None and item.encoded is not place
        ]
        if sum(place.size for place, _ in elsewhere) > self.context.slice_size:
            return self._deliver(elsewhere)
        for place, block in elsewhere:
            block.read_into(0, place, 0, block.size)
        return None

    def _deliver(self, elsewhere: list[tuple[Buffer, Buffer]]) -> Iterator[None]:
        for place, block in elsewhere:
            yield from copy_slices(place, block, self.context.slice_size)
            yield
