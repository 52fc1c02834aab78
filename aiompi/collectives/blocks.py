"""The regions of a collective whose blocks of buffers are compared pair by pair."""

from collections.abc import Iterator, Sequence

from aiompi.collectives.data import Slices
from aiompi.collectives.fingerprint import pair_mismatch
from aiompi.collectives.items import Item, ItemData, new_item
from aiompi.collectives.schedule import INPUT, OUTPUT, Schedule, Step
from aiompi.collectives.staging import copy_slices
from aiompi.core.context import Context
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import compatible
from aiompi.datatypes.vectors import Vector


class BlockData(ItemData):
    """A block that comes by itself lands in its place. Any other is copied there at the end."""

    def __init__(
        self, context: Context, name: str, source: Vector, target: Vector, senders: Sequence[int]
    ) -> None:
        inputs = [new_item(block, None) for block in source.blocks]
        self.arrange(context, name, inputs, len(target.blocks))
        self.places = target.blocks
        self.senders = senders
        self.snapshot = source is target or source.buffer.overlaps(target.buffer)

    def begin(self, schedule: Schedule) -> Slices:
        super().begin(schedule)
        snapshot, self.snapshot = self.snapshot, False
        return self.own(self.regions[INPUT]) if snapshot else None

    def keep_in_place(self, index: int) -> None:
        """The one input is the block that lies at ``index`` of OUTPUT already."""
        self.regions[INPUT] = [new_item(self.places[index], None)]
        self.snapshot = False

    def incoming(self, step: Step) -> Buffer | None:
        if self.bundled or step.region != OUTPUT:
            return None
        place = self.places[step.start]
        self.regions[OUTPUT][step.start] = new_item(place, None)
        return place

    def store(self, region: int, index: int, item: Item) -> None:
        if region == OUTPUT and self.places:
            block, place = item.encoded, self.places[index]
            assert block is not None
            typed = block.size == 0 or compatible(block.element, place.element)
            if block.size != place.size or not typed:
                raise pair_mismatch(self.name, self.senders[index], block, self.context.rank, place)
        if region != OUTPUT or self.places:
            self.regions[region][index] = item

    def end(self) -> Slices:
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
