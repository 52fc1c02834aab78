"""`RmaAccess`: one operation's arguments, decoded and checked."""

from typing import Any

from aiompi._util.arguments import at_least, integer
from aiompi.datatypes.arrays import native
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import (
    NOTHING,
    Buffer,
    items_of,
    layout_of,
    may_be_retyped,
    overlapping,
)
from aiompi.datatypes.dataloop import Dataloop, DatatypeHandle
from aiompi.datatypes.elements import UNCHECKED, WIDTH_MASK, compatible, element_name
from aiompi.datatypes.specs import as_datatype
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf.memory import count_of
from aiompi.rma.accumulate import AccumulateOp, find_accumulate, find_swap
from aiompi.rma.channel import new_buffer
from aiompi.rma.exposed import out_of_range_text
from aiompi.rma.protocol import LARGEST

SMALL = 1 << 30
"""The product of two numbers below this is far from an overflow."""


class RmaAccess:
    """An operation on the first ``size`` packed bytes of ``items`` of ``datatype`` at the target.

    Fill a clear one with one of the ``check_`` methods. Then `locate` it.
    """

    source: Buffer | None
    result: Buffer | None
    """Both are in native byte order. A put has no result, and a get has no source."""
    update: AccumulateOp | None
    size: int
    position: int
    """How many of the bytes have been dealt with."""
    large_displacement: Any
    """A displacement from `LARGEST` on. Until `locate`, ``offset`` has any other."""
    items: int
    datatype: DatatypeBase
    dataloop: Dataloop | None
    """None if the target's items are contiguous."""
    capacity: int
    """The packed length of the target's items."""
    offset: int
    low: int
    high: int
    """In bytes, in the window: the displacement, the lowest byte and the end of the highest."""

    def __init__(self) -> None:
        self.source = self.result = self.update = self.dataloop = None
        self.datatype = NOTHING.datatype
        self.first, self.second = Buffer(), Buffer()
        """The buffer specs are decoded into these."""

    def clear(self) -> None:
        """Let go of the program's buffers, so that it can be used again."""
        # The tests are much cheaper than the stores, which all change the count of None.
        if self.source is not None:
            self.source = None
        if self.result is not None:
            self.result = None
        _let_go(self.first)
        if self.update is not None:
            self.update = None
            _let_go(self.second)
        if self.dataloop is not None:
            self.dataloop = None

    def check_copy(self, origin: Buffer, target: Any, is_put: bool) -> None:
        """Decode a put or a get."""
        self._decode_target(target, origin)
        if is_put:
            self._take_source(origin)
        else:
            self._take_result(origin, "origin")

    def check_accumulate(self, origin: Buffer, result: Buffer | None, target: Any, op: Any) -> None:
        """Decode an accumulate. For ``NO_OP`` with a ``result``, that is also the ``origin``."""
        self._decode_target(target, origin)
        update = self.update = find_accumulate(op, self.datatype)
        self._check_label(origin, op)
        if result is not None:
            self._check_label(result, op)
            self._take_result(result, "result")
        if update.writes:
            self._take_source(origin)
        whole = self.size == update.unit or self.size % update.unit == 0
        if not whole or (result is not None and self.size != self.capacity):
            raise ArgumentValueError(
                f"origin has {self.size} bytes, but the target has {self.capacity}, in "
                f"elements of {update.unit}",
                ErrorClass.COUNT,
            )

    def check_fetch(self, origin: Buffer, result: Buffer, displacement: Any, op: Any) -> None:
        """Decode a `Fetch_and_op`."""
        _check_displacement(displacement)
        _check_one("result", result, result)
        _check_one("origin", origin, result)
        self.check_accumulate(origin, result, displacement, op)

    def check_swap(
        self, origin: Buffer, compare: Buffer, result: Buffer, displacement: Any
    ) -> None:
        """Decode a `Compare_and_swap`."""
        _check_displacement(displacement)
        _check_one("result", result, result)
        _check_one("origin", origin, result)
        _check_one("compare", compare, result)
        self._decode_target(displacement, origin)
        self.update = find_swap(origin.datatype)
        size = self.size = self.high = origin.size
        self.low = 0
        if self.dataloop is not None:
            self.dataloop = None
        both = new_buffer(2 * size)
        _in_native_order(origin).read_into(0, both, 0, size)
        _in_native_order(compare).read_into(0, both, size, size)
        self.source, self.result = both, _in_native_order(result)

    def _decode_target(self, target: Any, like: Buffer) -> None:
        """The count and the datatype default to those of ``like``."""
        self.size = self.position = 0
        datatype: Any = like.datatype
        displacement, items = target, -1
        if isinstance(target, (list, tuple)):
            length = len(target)
            if length > 3:
                raise ArgumentValueError(
                    f"target has {length} items; give displacement or "
                    "(displacement, count, datatype)"
                )
            displacement = target[0] if length > 0 else 0
            if length > 2 and (given := target[2]) is not None:
                datatype = given if isinstance(given, DatatypeHandle) else as_datatype(given)
            if length > 1 and (count := target[1]) is not None and (items := count_of(count)) < 0:
                items = min(at_least(0, count, "the target count", ErrorClass.COUNT), LARGEST)
        self.offset = 0 if displacement is None else count_of(displacement)
        if self.offset < 0:
            displacement = at_least(0, displacement, "the target displacement", ErrorClass.DISP)
            self.offset, self.large_displacement = min(displacement, LARGEST), displacement
        if items < 0:
            items = 1 if like.size == datatype._size != 0 else like.size // max(1, datatype._size)
        self.items = items
        if datatype is not self.datatype:
            self.datatype = datatype
        layout = layout_of(datatype)
        if layout.dense and items < SMALL and layout.extent < SMALL:
            self.low = 0
            self.capacity = self.high = items * layout.extent
        else:
            dataloop = items_of(layout, items)
            self.capacity, self.low, self.high = dataloop.size, dataloop.low, dataloop.high
            if not dataloop.contiguous:
                self.dataloop = dataloop

    def _take_source(self, origin: Buffer) -> None:
        element = self.datatype._element
        _check_fit("origin", origin.size, origin.element, "the target", self.capacity, element)
        if self.dataloop is not None and overlapping(self.dataloop):
            raise ArgumentValueError(
                f"the target's items of {self.datatype._label()} overlap, so some of the data "
                "would be lost; check the strides, displacements and extent",
                ErrorClass.TYPE,
            )
        self.source, self.size = _in_native_order(origin), origin.size

    def _take_result(self, buffer: Buffer, what: str) -> None:
        element = self.datatype._element
        _check_fit("the target", self.capacity, element, what, buffer.size, buffer.element)
        self.result, self.size = _in_native_order(buffer), self.capacity

    def _check_label(self, buffer: Buffer, op: Any) -> None:
        assert self.update is not None
        if may_be_retyped(buffer) and self.update.has_wrong_type(buffer.array.dtype):
            op._check_label(buffer.array, self.datatype)

    def locate(self, rank: int, unit: int, limit: int) -> None:
        """Place it in a window of ``limit`` bytes, or raise. A dynamic window's limit is -1."""
        if unit == 1 or (self.offset < SMALL and unit < SMALL):
            offset = self.offset * unit
        else:
            offset = min(self._displacement() * unit, LARGEST)
        end = LARGEST - 1 if limit < 0 else limit
        if self.capacity and (offset >= LARGEST or self.low < -offset or self.high > end - offset):
            start = self._displacement() * unit
            text = out_of_range_text(start + self.low, start + self.high, rank, max(0, limit))
            raise ArgumentValueError(
                f"{text} (displacement {self._displacement()}, in units of {unit})",
                ErrorClass.RMA_RANGE,
            )
        self.offset = offset
        self.low += offset
        self.high += offset

    def _displacement(self) -> Any:
        return self.offset if self.offset < LARGEST else self.large_displacement

    def keep_datatype(self) -> None:
        """Take a handle of its own, since the program may free the datatype once the call ends."""
        self.datatype = DatatypeBase(self.datatype)

    def next_length(self, most: int) -> int:
        """The length of the next part: about ``most`` bytes, and whole elements of an update."""
        left = self.size - self.position
        if left <= most or self.update is None:
            return min(left, most)
        unit: int = max(self.update.unit, self.datatype._map().signature.size)
        return min(left, max(1, most // unit) * unit)

    def operand(self, nbytes: int) -> Buffer:
        """The data that the next ``nbytes`` need, as an untyped message."""
        length = nbytes if self.update is None else self.update.operand_size(nbytes)
        if self.source is None:
            return NOTHING
        return self.source.window(self.position, length, 0)


def _let_go(buffer: Buffer) -> None:
    buffer.release()
    if buffer.array is not None:
        buffer.array = None


def _in_native_order(buffer: Buffer) -> Buffer:
    return native(buffer) if buffer.layout else buffer


def _check_fit(what: str, size: int, element: int, into: str, capacity: int, expected: int) -> None:
    differ = size != 0 and element != expected and UNCHECKED not in (element, expected)
    if differ and not compatible(element, expected):
        raise ArgumentTypeError(
            f"{what} has {element_name(element)}, but {into} has {element_name(expected)}",
            ErrorClass.TYPE,
        )
    if size > capacity:
        raise ArgumentValueError(
            f"{what} has {size} bytes, but {into} has room for {capacity}", ErrorClass.TRUNCATE
        )


def _check_displacement(displacement: Any) -> None:
    if type(displacement) is not int:
        integer(displacement, "target_disp", ErrorClass.DISP)


def _check_one(what: str, buffer: Buffer, result: Buffer) -> None:
    """Check that ``buffer`` is one element, of the same type as ``result``."""
    datatype = buffer.datatype
    basic = buffer.size == datatype._element & WIDTH_MASK
    if buffer.size != datatype._size or not (basic or datatype._map().repeats == 1):
        count = buffer.size // max(1, datatype._size) * datatype._map().repeats
        raise ArgumentValueError(f"{what} has {count} elements; give exactly one", ErrorClass.COUNT)
    _check_fit(what, buffer.size, buffer.element, "result", result.size, result.element)
    _check_fit("result", result.size, result.element, what, buffer.size, buffer.element)
