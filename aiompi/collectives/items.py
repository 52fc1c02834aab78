"""Regions whose items vary in size: Python objects, or the blocks of the v and w forms.

A message is one item, or under a ``bundled`` schedule several. Where ``sources`` and
``destinations`` are given, a bundle only announces a long item, which then travels by itself: so
a tree carries the short ones in few messages, and no long one is sent twice.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from aiompi.collectives import bundles, steps
from aiompi.collectives.bundles import Announcement
from aiompi.collectives.data import Data, Slices
from aiompi.collectives.schedule import INPUT, OUTPUT, SCRATCH, Schedule, Step
from aiompi.collectives.staging import private_copy
from aiompi.core.context import Context
from aiompi.datatypes.buffers import Buffer
from aiompi.leaf.memory import Span

LONGEST_BUNDLED = 4096


class Item:
    """One item: its bytes, or for an object its value, or both. ``source`` sent it to this rank."""

    encoded: Buffer | None
    value: Any
    decoded: bool
    source: int
    parts: list[Any] | None
    """Of an object's bytes, once they have been split for decoding."""


def new_item(encoded: Buffer | None, value: Any, source: int = -1) -> Item:
    """An item. A constructor would cost several times as much."""
    item = Item.__new__(Item)
    item.encoded, item.value, item.decoded = encoded, value, encoded is None
    item.source, item.parts = source, None
    return item


class ItemData(Data):
    """A copy step copies no bytes: both places then hold the same `Item`."""

    def arrange(self, context: Context, name: str, inputs: list[Any], outputs: int) -> None:
        """This takes the place of ``__init__``."""
        self.clear()
        self.context = context
        self.name = name
        self.regions: list[list[Any]] = [inputs, [None] * outputs, []]
        self.bundled = False
        self.sources: Sequence[int] | None = None
        """For each item of OUTPUT, the rank that it comes from."""
        self.destinations: Sequence[int] | None = None
        """For each item of INPUT, the rank that it goes to."""

    def begin(self, schedule: Schedule) -> Slices:
        self.bundled = schedule.bundled
        self.regions[SCRATCH] = [None] * schedule.scratch
        return None

    def own(self, items: list[Any]) -> Iterator[None]:
        """Move these items to private memory."""
        copied = 0
        for item in dict.fromkeys(items):
            private, copying = private_copy(item.encoded, self.context.slice_size)
            yield from copying
            item.encoded = private
            copied += private.size
            if copied >= self.context.slice_size:
                copied = 0
                yield

    def bytes_of(self, item: Item) -> Buffer:
        """The item as a message."""
        if item.encoded is None:
            item.encoded = self.context.encode(self.name, item.value)
        return item.encoded

    def outgoing(self, step: Step) -> Buffer:
        region = self.regions[step.region]
        if not self.bundled:
            return self.bytes_of(region[step.start])
        items = [self._for_bundle(item) for item in region[step.start : step.start + step.length]]
        return bundles.pack(items, self.element)

    def _for_bundle(self, item: Item) -> Buffer:
        encoded = self.bytes_of(item)
        if self.sources is not None and encoded.size > LONGEST_BUNDLED:
            return Announcement(encoded.size, encoded.element)
        return encoded

    def incoming(self, step: Step) -> Buffer | None:
        return None

    def received(self, step: Step, payload: Span) -> None:
        if self.bundled:
            if step.length > 1:
                payload.freeze()  # or an object's array would keep the whole bundle alive
            for index, each in enumerate(bundles.unpack(payload, step.length)):
                self.store(step.region, step.start + index, new_item(each, None, step.peer))
        else:
            encoded = Buffer.__new__(Buffer)
            encoded.clear()
            encoded.cover(payload, 0, payload.nbytes, self.element)
            self.store(step.region, step.start, new_item(encoded, None, step.peer))

    def store(self, region: int, index: int, item: Item) -> None:
        """Put an item in its place."""
        self.regions[region][index] = item

    def local(self, step: Step) -> Slices:
        source = self.regions[step.left_region]
        for index in range(step.length):
            self.store(step.region, step.start + index, source[step.left_start + index])
        return None

    def announced(self) -> Schedule:
        """The steps that move the items that bundles have only announced."""
        assert self.sources is not None
        assert self.destinations is not None
        rest = [
            steps.receive(self.sources[index], steps.Segment(OUTPUT, index, 1))
            for index, item in enumerate(self.regions[OUTPUT])
            if isinstance(item.encoded, Announcement)
        ]
        for index, item in enumerate(self.regions[INPUT]):
            destination = self.destinations[index]
            if destination != self.context.rank and item.encoded.size > LONGEST_BUNDLED:
                rest.append(steps.send(destination, steps.Segment(INPUT, index, 1)))
        return Schedule(rest, 0, False)
