"""The regions of a collective on Python objects.

An object is encoded once and relayed as bytes. It is decoded only where it is needed, and always
from a copy, so that no result and no operand is an object that the caller could change.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from aiompi.collectives.data import Slices
from aiompi.collectives.items import Item, ItemData, new_item
from aiompi.collectives.schedule import COPY, INPUT, OUTPUT, Schedule, Step
from aiompi.core.context import Context
from aiompi.datatypes.buffers import BufferChain
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MessageError
from aiompi.serialization.framing import split_in_slices

NONE, ONE, LIST = 0, 1, 2
"""What a call returns of its OUTPUT."""


def _item(context: Context, name: str, value: Any) -> Item:
    item = new_item(context.encode(name, value), None)
    if type(value) is float or type(value) is int:  # a copy would be no different
        item.value, item.decoded = value, True
    return item


class ObjectData(ItemData):
    """``snapshot`` makes `begin` copy the inputs, so that the caller may change them."""

    def __init__(
        self, context: Context, name: str, inputs: list[Any], outputs: int, returns: int
    ) -> None:
        self.setup(context, name, inputs, outputs, returns)

    def setup(
        self, context: Context, name: str, inputs: list[Any], outputs: int, returns: int
    ) -> None:
        """What ``__init__`` does, callable without its overhead."""
        self.arrange(context, name, [_item(context, name, value) for value in inputs], outputs)
        self.element = OBJECT
        self.returns = returns
        self.has_value = returns != NONE
        self.function: Callable[[Any, Any], Any] | None = None
        self.senders: Sequence[int] | None = None
        """For each item of OUTPUT, the rank that gave it, if other ranks may relay it."""
        self.snapshot = False
        self.spares_operands = False
        """Whether an operand may be needed again, and the function might change it."""

    def begin(self, schedule: Schedule) -> Slices:
        ItemData.begin(self, schedule)
        return self._own_foreign(self.regions[INPUT]) if self.snapshot else None

    def _own_foreign(self, items: list[Any]) -> Slices:
        """Give private memory to those items that can't be decoded as they are."""
        for first in items:
            if self._is_foreign(first):
                return self.own([item for item in items if self._is_foreign(item)])
        return None

    def _is_foreign(self, item: Item | None) -> bool:
        return item is not None and not item.decoded and isinstance(item.encoded, BufferChain)

    def _bytes_to_split(self, item: Item | None) -> int:
        if item is None or item.decoded or item.parts is not None:
            return 0
        assert item.encoded is not None
        return self.context.slice_size + 1 if self._is_foreign(item) else item.encoded.size

    def _split(self, items: list[Any]) -> Iterator[None]:
        """Make the long copies that decoding these items needs."""
        yield from self._own_foreign(items) or ()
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
        left: Item = self.regions[step.left_region][step.left_start]
        right: Item = self.regions[step.right_region][step.right_start]
        if self._bytes_to_split(left) + self._bytes_to_split(right) > self.context.slice_size:
            return self._reduce_later(step, [left, right])
        assert self.function is not None
        x, y = self._decode(left, -1), self._decode(right, -1)
        if self.spares_operands:
            x, y = copy.deepcopy(x), copy.deepcopy(y)
        self.regions[step.region][step.start] = new_item(None, self.function(x, y))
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
        for item in self.regions[OUTPUT]:
            work += self._bytes_to_split(item)
        return self._split(self.regions[OUTPUT]) if work > self.context.slice_size else None

    def value(self) -> Any:
        if self.returns == NONE:
            return None
        items = self.regions[OUTPUT]
        if self.returns == ONE:
            return None if items[0] is None else self._decode(items[0], 0)
        return [
            None if item is None else self._decode(item, index) for index, item in enumerate(items)
        ]
