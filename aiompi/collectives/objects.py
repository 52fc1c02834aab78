"""The regions of a collective on Python objects. Each item is one object and one message.

An object is encoded once and relayed as bytes. It is decoded only where it is needed, and always
from a copy, so that no result and no operand is the caller's own object.
"""

from collections.abc import Callable, Iterator
from typing import Any

from aiompi.collectives.data import Data, Slices, copy_slices
from aiompi.collectives.steps import COPY, OUTPUT, Step
from aiompi.core.context import Context
from aiompi.core.receiving import Receive
from aiompi.datatypes.buffers import Buffer, Chain
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MessageError

NONE, ONE, LIST = 0, 1, 2
"""What a call returns of its OUTPUT."""


class Item:
    """One object: its encoding, its value, or both."""

    def __init__(self, encoded: Buffer | None, value: Any) -> None:
        self.encoded = encoded
        self.value = value
        self.decoded = encoded is None


class ObjectData(Data):
    """``snapshot`` makes `begin` copy the inputs, so that the caller may change them."""

    def __init__(
        self, context: Context, name: str, inputs: list[Any], outputs: int, returns: int
    ) -> None:
        Data.__init__(self)
        self.element = OBJECT
        self.context = context
        self.name = name
        self.returns = returns
        self.function: Callable[[Any, Any], Any] | None = None
        self.snapshot = False
        items: list[Any] = [Item(context.encode(name, value), None) for value in inputs]
        self.regions: list[list[Any]] = [items, [None] * outputs, []]

    def begin(self, scratch: int) -> Slices:
        self.regions[2] = [None] * scratch
        return self._own(self.regions[0]) if self.snapshot else None

    def _own(self, items: list[Any]) -> Slices:
        """Give private memory to those items that can't be decoded as they are."""
        slow = [item for item in items if self._is_foreign(item)]
        return self._copy(slow) if slow else None

    def _is_foreign(self, item: Item | None) -> bool:
        return item is not None and not item.decoded and isinstance(item.encoded, Chain)

    def _copy(self, items: list[Any]) -> Iterator[None]:
        for item in dict.fromkeys(items):
            private = Buffer()
            private.allocate(item.encoded.size)
            private.cover(private, 0, item.encoded.size, OBJECT)
            yield from copy_slices(private, item.encoded, self.context.office.settings.slice_size)
            item.encoded = private

    def outgoing(self, step: Step) -> Buffer:
        item: Item = self.regions[step.region][step.start]
        if item.encoded is None:
            item.encoded = self.context.encode(self.name, item.value)
        return item.encoded

    def incoming(self, step: Step) -> Buffer | None:
        return None

    def received(self, step: Step, receive: Receive) -> None:
        payload = receive.payload()
        encoded = Buffer()
        encoded.cover(payload, 0, payload.nbytes, OBJECT)
        self.regions[step.region][step.start] = Item(encoded, None)

    def local(self, step: Step) -> Slices:
        left: Item = self.regions[step.left_region][step.left_start]
        right: Item = self.regions[step.right_region][step.right_start]
        if step.action == COPY:
            self.regions[step.region][step.start] = left
        elif self._is_foreign(left) or self._is_foreign(right):
            return self._reduce_later(step, [left, right])
        else:
            assert self.function is not None
            combined = self.function(self._operand(left), self._operand(right))
            self.regions[step.region][step.start] = Item(None, combined)
        return None

    def _reduce_later(self, step: Step, operands: list[Any]) -> Iterator[None]:
        yield from self._own(operands) or ()
        self.local(step)

    def _operand(self, item: Item) -> Any:
        if not item.decoded:
            assert item.encoded is not None
            try:
                item.value = self.context.codec.decode(item.encoded)
            except Exception as cause:
                raise MessageError(
                    f"{self.name} on rank {self.context.rank}: an object can't be decoded: "
                    f"{type(cause).__name__}: {cause}",
                    ErrorClass.CONVERSION,
                ) from cause
            item.decoded = True
        return item.value

    def end(self) -> Slices:
        return None if self.returns == NONE else self._own(self.regions[OUTPUT])

    def value(self) -> Any:
        if self.returns == NONE:
            return None
        values = [None if item is None else self._operand(item) for item in self.regions[OUTPUT]]
        return values[0] if self.returns == ONE else values
