"""Data whose items vary in size: `ItemData`, and `ObjectData` for Python objects.

A message is one item. Under a ``bundled`` schedule it is a bundle: a table of several items, and
then each one, aligned. Where ``sources`` and ``destinations`` are given, a bundle only announces a
long item, which is sent by itself afterwards. So a tree carries the short items in few messages,
and no long one is sent twice.

An object is encoded once and relayed as bytes. It is decoded only where it is needed, and always
from a copy, so that no result and no operand is an object that the caller could change.
"""

import copy
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiompi.collectives.data import NONE, ONE, Data, Slices, private_copy
from aiompi.collectives.schedule import (
    COPY,
    INPUT,
    OUTPUT,
    SCRATCH,
    Schedule,
    Segment,
    Step,
    receive,
    send,
)
from aiompi.core.context import Context
from aiompi.datatypes.buffers import Buffer, BufferChain, NoncontiguousBuffer, length_of
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MessageError
from aiompi.leaf.memory import Span
from aiompi.serialization.framing import ALIGNMENT, JOIN_LIMIT, JOINED_MESSAGE, split_in_slices

LONGEST_BUNDLED = 4096
NO_SCRATCH: list[Any] = []
ENTRY = struct.Struct("=qiBBxxi")
"""An item's size, element, whether its bytes are there, its layout and its shape."""


class Announcement(Buffer):
    """The size and element of an item, without its bytes."""

    def __init__(self, size: int, element: int) -> None:
        super().__init__()
        self.size, self.element = size, element


def _pack_bundle(items: Sequence[Buffer], element: int) -> Buffer:
    """The bundle. A long one goes on using the items' memory."""
    present = [item for item in items if not isinstance(item, Announcement)]
    run = [
        ENTRY.pack(item.size, item.element, type(item) is not Announcement, item.layout, item.shape)
        for item in items
    ]
    position = ENTRY.size * len(items)
    apart = sum(item.size for item in present) > JOINED_MESSAGE
    spans = []
    for item in present:
        run.append(bytes(-position % ALIGNMENT))
        position += len(run[-1]) + item.size
        offset = 0
        while offset < item.size:
            kept = apart and isinstance(item, NoncontiguousBuffer) and item.size >= JOIN_LIMIT
            piece = item if kept else item.piece(offset, item.size)
            offset += length_of(piece)
            if apart and length_of(piece) >= JOIN_LIMIT:
                spans += [Span(b"".join(run)), piece]
                run = []
            else:
                run.append(piece.read(0, piece.nbytes))
    spans.append(Span(b"".join(run)))
    if len(spans) > 1:
        return BufferChain([span for span in spans if length_of(span)], element, True)
    bundle = Buffer()
    bundle.cover(spans[0], 0, position, element)
    return bundle


def _unpack_bundle(bundle: Span, count: int) -> list[Buffer]:
    """The ``count`` items of a bundle, which go on using its memory."""
    position = ENTRY.size * count
    items = []
    for size, element, present, layout, shape in ENTRY.iter_unpack(bundle.read(0, position)):
        item = Buffer() if present else Announcement(size, element)
        item.layout, item.shape = layout, shape
        if present:
            position += -position % ALIGNMENT
            item.cover(bundle, position, size, element)
            position += size
        items.append(item)
    return items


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
    """Regions of items that vary in size. A copy step shares the `Item`, and copies no bytes."""

    def arrange(self, context: Context, name: str, inputs: list[Any], outputs: int) -> None:
        """This takes the place of ``__init__``."""
        self.clear()
        self.context = context
        self.name = name
        self.regions: list[list[Any]] = [inputs, [None] * outputs, NO_SCRATCH]
        self.bundled = False
        self.sources: Sequence[int] | None = None
        """For each item of OUTPUT, the rank that it comes from."""
        self.destinations: Sequence[int] | None = None
        """For each item of INPUT, the rank that it goes to."""

    def begin(self, schedule: Schedule) -> Slices:
        self.bundled = schedule.bundled
        self.regions[SCRATCH] = [None] * schedule.scratch if schedule.scratch else NO_SCRATCH
        return None

    def make_private(self, items: list[Any]) -> Iterator[None]:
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
        return _pack_bundle(items, self.element)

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
                payload.freeze()  # otherwise an object's array would keep the whole bundle alive
            for index, each in enumerate(_unpack_bundle(payload, step.length)):
                self.store(step.region, step.start + index, new_item(each, None, step.peer))
        else:
            encoded = Buffer.__new__(Buffer)
            encoded.clear()
            encoded.cover(payload, 0, payload.nbytes, self.element)
            self.store(step.region, step.start, new_item(encoded, None, step.peer))

    def store(self, region: int, index: int, item: Item) -> None:
        """Put an item in its place."""
        items = self.regions[region]
        items[index] = item

    def item(self, region: int, index: int) -> Item:
        """The item at a place."""
        items = self.regions[region]
        item: Item = items[index]
        return item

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
            receive(self.sources[index], Segment(OUTPUT, index, 1))
            for index, item in enumerate(self.regions[OUTPUT])
            if isinstance(item.encoded, Announcement)
        ]
        for index, item in enumerate(self.regions[INPUT]):
            destination = self.destinations[index]
            if destination != self.context.rank and item.encoded.size > LONGEST_BUNDLED:
                rest.append(send(destination, Segment(INPUT, index, 1)))
        return Schedule(rest, 0, False)


def _item(context: Context, name: str, value: Any) -> Item:
    item = new_item(context.encode(name, value), None)
    if type(value) is float or type(value) is int:  # a copy would be no different
        item.value, item.decoded = value, True
    return item


class ObjectData(ItemData):
    """Python objects. With ``snapshot``, `begin` copies them, so the caller may change them."""

    def __init__(
        self, context: Context, name: str, inputs: list[Any], outputs: int, returns: int
    ) -> None:
        self.setup(context, name, inputs, outputs, returns)

    def setup(
        self, context: Context, name: str, inputs: list[Any], outputs: int, returns: int
    ) -> None:
        """What ``__init__`` does, callable without its overhead. It takes over ``inputs``."""
        for index in range(len(inputs)):
            inputs[index] = _item(context, name, inputs[index])
        self.arrange(context, name, inputs, outputs)
        self.element = OBJECT
        self.returns = returns
        self.has_value = returns != NONE
        self.function: Callable[[Any, Any], Any] | None = None
        self.senders: Sequence[int] | None = None
        """For each item of OUTPUT, the rank that gave it, if other ranks may relay it."""
        self.snapshot = False
        self.copies_operands = False
        """Whether an operand may be needed again, and the function might change it."""

    def begin(self, schedule: Schedule) -> Slices:
        ItemData.begin(self, schedule)
        return self._copy_borrowed(self.regions[INPUT]) if self.snapshot else None

    def _copy_borrowed(self, items: list[Any]) -> Slices:
        """Copy the items that still use the memory of the caller's objects."""
        for first in items:
            if self._is_borrowed(first):
                return self.make_private([item for item in items if self._is_borrowed(item)])
        return None

    def _is_borrowed(self, item: Item | None) -> bool:
        return item is not None and not item.decoded and isinstance(item.encoded, BufferChain)

    def _bytes_to_split(self, item: Item | None) -> int:
        if item is None or item.decoded or item.parts is not None:
            return 0
        assert item.encoded is not None
        return self.context.slice_size + 1 if self._is_borrowed(item) else item.encoded.size

    def _split(self, items: list[Any]) -> Iterator[None]:
        """Make the long copies that decoding these items needs."""
        yield from self._copy_borrowed(items) or ()
        work = 0
        for item in items:
            if work > self.context.slice_size:
                work = 0
                yield
            if self._bytes_to_split(item):
                item.parts = yield from split_in_slices(item.encoded, self.context.slice_size)
                work += item.encoded.size

    def local(self, step: Step) -> Slices:
        if step.action == COPY:
            return ItemData.local(self, step)
        left = self.item(step.left_region, step.left_start)
        right = self.item(step.right_region, step.right_start)
        if self._bytes_to_split(left) + self._bytes_to_split(right) > self.context.slice_size:
            return self._reduce_later(step, [left, right])
        assert self.function is not None
        x, y = self._decode(left, -1), self._decode(right, -1)
        if self.copies_operands:
            x, y = copy.deepcopy(x), copy.deepcopy(y)
        self.store(step.region, step.start, new_item(None, self.function(x, y)))
        return None

    def _reduce_later(self, step: Step, operands: list[Any]) -> Iterator[None]:
        yield from self._split(operands)
        self.local(step)

    def _decode(self, item: Item, index: int) -> Any:
        """The value of an item, which has ``index`` in OUTPUT or else -1."""
        if not item.decoded:
            assert item.encoded is not None
            try:
                item.value = self.context.codec.decode(item.encoded, item.parts)
            except Exception as cause:
                source = item.source if self.senders is None or index < 0 else self.senders[index]
                raise self._undecodable(source, cause) from cause
            item.decoded = True
        return item.value

    def _undecodable(self, source: int, cause: Exception) -> MessageError:
        context = self.context
        source = context.rank if source < 0 else source
        group = context.own_group if source in context.own_group else context.other_group
        error = MessageError(
            f"{self.name} on rank {context.own_group.index(context.rank)}: the object from "
            f"{'' if group is context.own_group else 'remote '}rank {group.index(source)} can't "
            f"be decoded: {type(cause).__name__}: {cause}",
            ErrorClass.CONVERSION,
        )
        error.source = group.index(source)
        return error

    def end(self) -> Slices:
        if self.returns == NONE:
            return None
        work, items = 0, self.regions[OUTPUT]
        for item in items:
            work += self._bytes_to_split(item)
        return self._split(items) if work > self.context.slice_size else None

    def value(self) -> Any:
        if self.returns == NONE:
            return None
        items = self.regions[OUTPUT]
        if self.returns == ONE:
            return None if items[0] is None else self._decode(items[0], 0)
        return [
            None if item is None else self._decode(item, index) for index, item in enumerate(items)
        ]
