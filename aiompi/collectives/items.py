"""Data whose items vary in size: `ItemData`, and `ObjectData` for Python objects.

A message is one item. Under a ``bundled`` schedule it is several: see `aiompi.collectives.bundles`.

An object is encoded once and relayed as bytes. It is decoded only where it is needed, and always
from a copy, so that no result and no operand is an object that the caller could change.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType
from typing import Any

from aiompi._util.free_list import FreeList
from aiompi.collectives.bundles import LONGEST_BUNDLED, Announcement, pack_bundle, unpack_bundle
from aiompi.collectives.data import NONE, ONE, Data, Slices, copy_in_slices, private_buffer
from aiompi.collectives.schedule import (
    COPY,
    INPUT,
    NOTHING_TO_DO,
    OUTPUT,
    Schedule,
    Segment,
    Step,
    receive,
    send,
)
from aiompi.core.context import Context
from aiompi.datatypes.buffers import Buffer, BufferChain
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MessageError
from aiompi.leaf.lock import call_user_code
from aiompi.leaf.memory import Span
from aiompi.ops.reducer import larger, smaller
from aiompi.serialization.framing import split_in_slices

FREE_DATA = FreeList()


class ItemData(Data):
    """Regions of items that vary in size. A copy step shares the item, and copies no bytes.

    An item is a `Buffer`, unless a subclass overrides `bytes_of` and `item_from`.
    """

    def arrange(self, context: Context, name: str) -> None:
        """Stand for a new call."""
        self.clear()
        self.context = context
        self.name = name
        self.bundled = False
        self.input_count = self.output_count = 0

    def release(self) -> None:
        """Refer to nothing of a call."""
        nothing: Any = None
        self.context = nothing
        self.scratch: list[Any] = nothing
        self.senders: Sequence[int] | None = None
        """For each item of OUTPUT, the rank that gave it, if other ranks may relay it."""
        self.destinations: Sequence[int] | None = None
        """For each item of INPUT, the rank that it goes to, if bundles only announce long ones."""

    def begin(self, schedule: Schedule) -> Slices:
        self.bundled = schedule.bundled
        if schedule.scratch:
            self.scratch = [None] * schedule.scratch
        return None

    def item(self, region: int, index: int) -> Any:
        """The item at a place. A subclass knows INPUT and OUTPUT."""
        return self.scratch[index]

    def store(self, region: int, index: int, item: Any) -> None:
        """Put an item in its place."""
        self.scratch[index] = item

    def bytes_of(self, item: Any) -> Buffer:
        """An item as a message."""
        buffer: Buffer = item
        return buffer

    def item_from(self, message: Buffer, source: int) -> Any:
        """The item for the bytes that ``source`` has sent."""
        return message

    def locate(self, step: Step) -> Buffer:
        if self.bundled:
            payload = self._bundle(step)
        else:
            payload = self.bytes_of(self.item(step.region, step.start))
        self.offset, self.nbytes, self.sent_element = 0, payload.size, payload.element
        self.layout, self.shape = payload.layout, payload.shape
        return payload

    def _bundle(self, step: Step) -> Buffer:
        messages = []
        for index in range(step.start, step.start + step.length):
            message = self.bytes_of(self.item(step.region, index))
            is_long = self.destinations is not None and message.size > LONGEST_BUNDLED
            messages.append(Announcement(message.size, message.element) if is_long else message)
        bundle: Buffer = pack_bundle(messages, self.element)
        return bundle

    def incoming(self, step: Step) -> Buffer | None:
        return None

    def take(
        self, step: Step, frame: Span, at: int, nbytes: int, element: int, layout: int, shape: int
    ) -> bool:
        payload = private_buffer(nbytes, self.element)
        payload.write(0, frame, at, nbytes)
        self._store_message(step, payload)
        return True

    def received(self, step: Step, payload: Span) -> None:
        message = Buffer.__new__(Buffer)
        message.clear()
        message.cover(payload, 0, payload.nbytes, self.element)
        self._store_message(step, message)

    def _store_message(self, step: Step, message: Buffer) -> None:
        if not self.bundled:
            self.store(step.region, step.start, self.item_from(message, step.peer))
            return
        if step.length > 1:
            message.freeze()  # otherwise an object's array would keep the whole bundle alive
        for index, each in enumerate(unpack_bundle(message, step.length)):
            self.store(step.region, step.start + index, self.item_from(each, step.peer))

    def local(self, step: Step) -> Slices:
        for index in range(step.length):
            item = self.item(step.left_region, step.left_start + index)
            self.store(step.region, step.start + index, item)
        return None

    def announced(self) -> Schedule:
        """The steps that move the items that bundles have only announced."""
        assert self.senders is not None
        assert self.destinations is not None
        rest = []
        for index in range(self.output_count):
            if isinstance(self.bytes_of(self.item(OUTPUT, index)), Announcement):
                rest.append(receive(self.senders[index], Segment(OUTPUT, index, 1)))
        for index in range(self.input_count):
            destination, size = (
                self.destinations[index],
                self.bytes_of(self.item(INPUT, index)).size,
            )
            if destination != self.context.rank and size > LONGEST_BUNDLED:
                rest.append(send(destination, Segment(INPUT, index, 1)))
        return Schedule(rest, 0, False) if rest else NOTHING_TO_DO


class Item:
    """One object: its bytes, or its value, or both. ``source`` sent it to this rank."""

    encoded: Buffer | None
    value: Any
    decoded: bool
    source: int
    parts: list[Any] | None
    """Of its bytes, once they have been split for decoding."""


def _new_item(encoded: Buffer | None, value: Any, source: int) -> Item:
    item = Item.__new__(Item)
    item.encoded, item.value, item.decoded = encoded, value, encoded is None
    item.source, item.parts = source, None
    return item


def object_data(
    context: Context, name: str, inputs: list[Any], outputs: int, returns: int
) -> "ObjectData":
    """The data of a call on the objects ``inputs``. It takes over that list."""
    for index in range(len(inputs)):
        value = inputs[index]
        scalar = type(value) is float or type(value) is int or type(value) is str or value is None
        inputs[index] = item = _new_item(context.encode(name, value), None, -1)
        if scalar:
            item.value, item.decoded = value, True  # a copy would be no different
    data: ObjectData | None = FREE_DATA.take()
    if data is None:
        data = ObjectData.__new__(ObjectData)
        data.release()
    data.arrange(context, name)
    data.inputs, data.outputs = inputs, [None] * outputs
    data.input_count, data.output_count = len(inputs), outputs
    data.element = OBJECT
    data.returns = returns
    data.has_value = returns != NONE
    data.snapshot = data.copies_operands = False
    return data


class ObjectData(ItemData):
    """Python objects. With ``snapshot``, `begin` copies them, so the caller may change them."""

    inputs: list[Any]
    outputs: list[Any]
    returns: int
    function: Callable[[Any, Any], Any] | None
    snapshot: bool
    copies_operands: bool
    """Whether an operand may be needed again, and the function might change it."""

    def release(self) -> None:
        ItemData.release(self)
        self.inputs = self.outputs = self.scratch
        self.function = None

    def recycle(self) -> None:
        self.release()
        FREE_DATA.put(self)

    def calls_user(self) -> bool:
        return self.function is not None

    def item(self, region: int, index: int) -> Any:
        if region == INPUT:
            return self.inputs[index]
        return self.outputs[index] if region == OUTPUT else self.scratch[index]

    def store(self, region: int, index: int, item: Any) -> None:
        (self.outputs if region == OUTPUT else self.scratch)[index] = item

    def bytes_of(self, item: Any) -> Buffer:
        entry: Item = item
        if entry.encoded is None:
            entry.encoded = self.context.encode(self.name, entry.value)
        return entry.encoded

    def item_from(self, message: Buffer, source: int) -> Any:
        return _new_item(message, None, source)

    def begin(self, schedule: Schedule) -> Slices:
        ItemData.begin(self, schedule)
        if self.snapshot:
            for item in self.inputs:
                if _is_borrowed(item):
                    return self._copy_borrowed(self.inputs)
        return None

    def _copy_borrowed(self, items: list[Any]) -> Iterator[None]:
        """Copy the items that still use the memory of the caller's objects."""
        copied, slice_size = 0, self.context.slice_size
        for item in items:
            if _is_borrowed(item):
                if copied >= slice_size:
                    copied = 0
                    yield
                original = self.bytes_of(item)
                private = private_buffer(original.size, OBJECT)
                yield from copy_in_slices(private, original, slice_size) or ()
                _set_bytes(item, private, None)
                copied += private.size

    def _bytes_to_split(self, item: Item | None) -> int:
        if item is None or item.decoded or item.parts is not None:
            return 0
        assert item.encoded is not None
        return self.context.slice_size + 1 if _is_borrowed(item) else item.encoded.size

    def _split(self, items: list[Any]) -> Iterator[None]:
        """Make the long copies that decoding these items needs."""
        yield from self._copy_borrowed([item for item in items if self._bytes_to_split(item)])
        work = 0
        for item in items:
            if work > self.context.slice_size:
                work = 0
                yield
            if self._bytes_to_split(item):
                encoded = self.bytes_of(item)
                parts = yield from split_in_slices(encoded, self.context.slice_size)
                _set_bytes(item, encoded, parts)
                work += encoded.size

    def local(self, step: Step) -> Slices:
        if step.action == COPY:
            return ItemData.local(self, step)
        left: Item = self.item(step.left_region, step.left_start)
        right: Item = self.item(step.right_region, step.right_start)
        if self._bytes_to_split(left) + self._bytes_to_split(right) > self.context.slice_size:
            return self._reduce_later(step, [left, right])
        assert self.function is not None
        x, y = self._decode(left, -1), self._decode(right, -1)
        function = self.function
        numbers = (type(x) is float or type(x) is int) and (type(y) is float or type(y) is int)
        known = type(function) is BuiltinFunctionType or function is larger or function is smaller
        if (numbers and known) or self.name[0].isupper():  # which reduces only our own objects
            value = function(x, y)
        elif self.copies_operands:
            value = call_user_code(_apply_to_copies, function, x, y)
        else:
            value = call_user_code(function, x, y)
        self.store(step.region, step.start, _new_item(None, value, -1))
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
        work = 0
        for item in self.outputs:
            work += self._bytes_to_split(item)
        return self._split(self.outputs) if work > self.context.slice_size else None

    def value(self) -> Any:
        if self.returns == NONE:
            return None
        items = self.outputs
        if self.returns == ONE:
            return None if items[0] is None else self._decode(items[0], 0)
        for index in range(len(items)):
            if items[index] is not None:
                items[index] = self._decode(items[index], index)
        return items


def _apply_to_copies(function: Callable[[Any, Any], Any], x: Any, y: Any) -> Any:
    return function(copy.deepcopy(x), copy.deepcopy(y))


def _is_borrowed(item: Item) -> bool:
    return isinstance(item.encoded, BufferChain)


def _set_bytes(item: Item, encoded: Buffer, parts: list[Any] | None) -> None:
    """A generator can't have a compiled type for ``item``, and so can't set these itself."""
    item.encoded, item.parts = encoded, parts
