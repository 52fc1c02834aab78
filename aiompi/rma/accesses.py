"""`Access`: the checked arguments of one operation. Every mistake in them is raised from here."""

from typing import Any, NamedTuple

from aiompi._util.arguments import at_least, integer
from aiompi.datatypes.arrays import native
from aiompi.datatypes.buffers import Buffer, is_labelled, items_of, overlapping
from aiompi.datatypes.dataloop import Dataloop
from aiompi.datatypes.dataloop_builder import run
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import compatible, element_name
from aiompi.datatypes.specs import as_datatype
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.ops.op import NO_OP
from aiompi.rma.exchange import message_of, new_span
from aiompi.rma.memory import outside
from aiompi.rma.protocol import LARGEST
from aiompi.rma.updates import READ, Update, find_swap, find_update


class Place(NamedTuple):
    """So many ``items`` of ``datatype`` at ``displacement``, which make ``pattern``."""

    displacement: int
    items: int
    datatype: Datatype
    pattern: Dataloop


class Access(NamedTuple):
    """The first ``size`` packed bytes of ``place``. The buffers are native and untyped."""

    place: Place
    size: int
    source: Buffer | None
    result: Buffer | None
    update: Update | None

    def writes(self) -> bool:
        """Whether it may change the target."""
        return self.source is not None

    def offset(self, rank: int, unit: int, limit: int | None) -> int:
        """Where displacement 0 of the pattern is. A dynamic window has no ``limit``."""
        displacement, pattern = self.place.displacement, self.place.pattern
        offset = displacement * unit
        low, high = offset + pattern.low, offset + pattern.high
        if pattern.size and (low < 0 or high > (LARGEST - 1 if limit is None else limit)):
            raise ArgumentValueError(
                f"{outside(low, high, rank, limit or 0)} (displacement {displacement}, in units "
                f"of {unit})",
                ErrorClass.RMA_RANGE,
            )
        return offset


def read_place(spec: Any, like: Buffer) -> Place:
    """The place that a ``target`` argument names. What it leaves out is as in ``like``."""
    parts = list(spec) if isinstance(spec, list | tuple) else [] if spec is None else [spec]
    if len(parts) > 3:
        raise ArgumentValueError(
            f"target has {len(parts)} items; give displacement or (displacement, count, datatype)"
        )
    displacement, count, given = [*parts, None, None, None][:3]
    datatype = like.datatype if given is None else as_datatype(given)
    if displacement is not None:
        displacement = at_least(0, displacement, "the target displacement", ErrorClass.DISP)
    if count is None:
        count = like.size // max(1, like.datatype._size if given is None else datatype._size)
    count = at_least(0, count, "the target count", ErrorClass.COUNT)
    pattern = items_of(datatype._ready(), count)
    return Place(displacement or 0, count, Datatype(datatype), pattern)


def _bytes_of(buffer: Buffer, nbytes: int) -> Buffer:
    return native(buffer).window(0, nbytes, 0)


def _check_fit(what: str, size: int, element: int, into: str, room: int, expected: int) -> None:
    if size and not compatible(element, expected):
        raise ArgumentTypeError(
            f"{what} has {element_name(element)}, but {into} has {element_name(expected)}",
            ErrorClass.TYPE,
        )
    if size > room:
        raise ArgumentValueError(
            f"{what} has {size} bytes, but {into} has room for {room}", ErrorClass.TRUNCATE
        )


def _source_for(place: Place, origin: Buffer) -> Buffer:
    room, element = place.pattern.size, place.datatype._element
    _check_fit("origin", origin.size, origin.element, "the target", room, element)
    if overlapping(place.pattern):
        raise ArgumentValueError(
            f"the target's items of {place.datatype._label()} overlap, so some of the data would "
            "be lost; check the strides, displacements and extent",
            ErrorClass.TYPE,
        )
    return _bytes_of(origin, origin.size)


def _result_for(place: Place, buffer: Buffer, what: str) -> Buffer:
    size = place.pattern.size
    _check_fit("the target", size, place.datatype._element, what, buffer.size, buffer.element)
    return _bytes_of(buffer, size)


def for_copy(origin: Buffer, target: Any, outward: bool) -> Access:
    """A put or a get."""
    place = read_place(target, origin)
    if outward:
        return Access(place, origin.size, _source_for(place, origin), None, None)
    return Access(place, place.pattern.size, None, _result_for(place, origin, "origin"), None)


def for_update(origin: Buffer, result: Buffer | None, target: Any, op: Any) -> Access:
    """An accumulate, which with ``result`` also fetches."""
    place = read_place(target, result if result is not None and op == NO_OP else origin)
    update = find_update(op, place.datatype)
    for buffer in origin, result:
        if buffer is not None and is_labelled(buffer):
            op._check_label(buffer.array, place.datatype)
    old = None if result is None else _result_for(place, result, "result")
    if update.action == READ:
        return Access(place, 0 if old is None else old.size, None, old, update)
    source = _source_for(place, origin)
    if source.size % update.unit or (old is not None and source.size != old.size):
        raise ArgumentValueError(
            f"origin has {source.size} bytes, but the target has {place.pattern.size}, in "
            f"elements of {update.unit}",
            ErrorClass.COUNT,
        )
    return Access(place, source.size, source, old, update)


def _check_one(buffers: dict[str, Buffer], result: Buffer, displacement: Any) -> None:
    integer(displacement, "target_disp", ErrorClass.DISP)
    for what, buffer in {"result": result, **buffers}.items():
        datatype = buffer.datatype
        if buffer.size != datatype._size or datatype._map().repeats != 1:
            count = buffer.size // max(1, datatype._size) * datatype._map().repeats
            raise ArgumentValueError(
                f"{what} has {count} elements; give exactly one", ErrorClass.COUNT
            )
        _check_fit(what, buffer.size, buffer.element, "result", result.size, result.element)
        _check_fit("result", result.size, result.element, what, buffer.size, buffer.element)


def for_fetch(origin: Buffer, result: Buffer, displacement: Any, op: Any) -> Access:
    """The update of one element."""
    _check_one({} if op == NO_OP else {"origin": origin}, result, displacement)
    return for_update(origin, result, displacement, op)


def for_swap(origin: Buffer, compare: Buffer, result: Buffer, displacement: Any) -> Access:
    """The comparison and swap of one element."""
    _check_one({"origin": origin, "compare": compare}, result, displacement)
    update, size = find_swap(origin.datatype), origin.size
    both = new_span(2 * size)
    native(origin).read_into(0, both, 0, size)
    native(compare).read_into(0, both, size, size)
    place = read_place(displacement, origin)._replace(pattern=run(0, size))
    return Access(place, size, message_of(both), _bytes_of(result, size), update)
