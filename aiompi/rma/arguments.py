"""Checks the arguments of a one-sided operation, and turns them into an `RmaAccess`."""

from typing import Any, NamedTuple

from aiompi._util.arguments import at_least, integer
from aiompi.datatypes.arrays import native
from aiompi.datatypes.buffers import Buffer, items_of, may_be_retyped, overlapping
from aiompi.datatypes.dataloop import Dataloop
from aiompi.datatypes.dataloop_builder import run
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import compatible, element_name
from aiompi.datatypes.specs import as_datatype
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.ops.op import NO_OP
from aiompi.rma.accumulate import READ, AccumulateOp, find_accumulate, find_swap
from aiompi.rma.channel import as_payload, new_span
from aiompi.rma.memory import out_of_range_text
from aiompi.rma.protocol import LARGEST


class TargetSpec(NamedTuple):
    """A parsed ``target`` argument. ``dataloop`` lays out its ``items`` of ``datatype``."""

    displacement: int
    items: int
    datatype: Datatype
    dataloop: Dataloop


class RmaAccess(NamedTuple):
    """An operation on the first ``size`` packed bytes of ``spec``.

    ``source`` and ``result`` are untyped, in native byte order. A put or get has no ``update``.
    """

    spec: TargetSpec
    size: int
    source: Buffer | None
    result: Buffer | None
    update: AccumulateOp | None

    def writes(self) -> bool:
        """Whether it may change the target."""
        return self.source is not None

    def offset(self, rank: int, unit: int, limit: int | None) -> int:
        """Return the byte offset in the window, or raise. A dynamic window has no ``limit``."""
        displacement, dataloop = self.spec.displacement, self.spec.dataloop
        offset = displacement * unit
        low, high = offset + dataloop.low, offset + dataloop.high
        if dataloop.size and (low < 0 or high > (LARGEST - 1 if limit is None else limit)):
            raise ArgumentValueError(
                f"{out_of_range_text(low, high, rank, limit or 0)} "
                f"(displacement {displacement}, in units of {unit})",
                ErrorClass.RMA_RANGE,
            )
        return offset


def parse_target(target: Any, like: Buffer) -> TargetSpec:
    """Parse a ``target`` argument. The count and datatype default to those of ``like``."""
    parts = list(target) if isinstance(target, list | tuple) else [] if target is None else [target]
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
    dataloop = items_of(datatype._ready(), count)
    return TargetSpec(displacement or 0, count, Datatype(datatype), dataloop)


def _bytes_of(buffer: Buffer, nbytes: int) -> Buffer:
    return native(buffer).window(0, nbytes, 0)


def _check_fit(what: str, size: int, element: int, into: str, capacity: int, expected: int) -> None:
    if size and not compatible(element, expected):
        raise ArgumentTypeError(
            f"{what} has {element_name(element)}, but {into} has {element_name(expected)}",
            ErrorClass.TYPE,
        )
    if size > capacity:
        raise ArgumentValueError(
            f"{what} has {size} bytes, but {into} has room for {capacity}", ErrorClass.TRUNCATE
        )


def _source_for(spec: TargetSpec, origin: Buffer) -> Buffer:
    capacity, element = spec.dataloop.size, spec.datatype._element
    _check_fit("origin", origin.size, origin.element, "the target", capacity, element)
    if overlapping(spec.dataloop):
        raise ArgumentValueError(
            f"the target's items of {spec.datatype._label()} overlap, so some of the data would "
            "be lost; check the strides, displacements and extent",
            ErrorClass.TYPE,
        )
    return _bytes_of(origin, origin.size)


def _result_for(spec: TargetSpec, buffer: Buffer, what: str) -> Buffer:
    size = spec.dataloop.size
    _check_fit("the target", size, spec.datatype._element, what, buffer.size, buffer.element)
    return _bytes_of(buffer, size)


def check_copy(origin: Buffer, target: Any, is_put: bool) -> RmaAccess:
    """Check a put or a get."""
    spec = parse_target(target, origin)
    if is_put:
        return RmaAccess(spec, origin.size, _source_for(spec, origin), None, None)
    return RmaAccess(spec, spec.dataloop.size, None, _result_for(spec, origin, "origin"), None)


def check_accumulate(origin: Buffer, result: Buffer | None, target: Any, op: Any) -> RmaAccess:
    """Check an accumulate. With ``result``, it also fetches the old values."""
    spec = parse_target(target, result if result is not None and op == NO_OP else origin)
    update = find_accumulate(op, spec.datatype)
    for buffer in origin, result:
        if buffer is not None and may_be_retyped(buffer):
            op._check_label(buffer.array, spec.datatype)
    old = None if result is None else _result_for(spec, result, "result")
    if update.action == READ:
        return RmaAccess(spec, 0 if old is None else old.size, None, old, update)
    source = _source_for(spec, origin)
    if source.size % update.unit or (old is not None and source.size != old.size):
        raise ArgumentValueError(
            f"origin has {source.size} bytes, but the target has {spec.dataloop.size}, in "
            f"elements of {update.unit}",
            ErrorClass.COUNT,
        )
    return RmaAccess(spec, source.size, source, old, update)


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


def check_fetch(origin: Buffer, result: Buffer, displacement: Any, op: Any) -> RmaAccess:
    """Check a `Fetch_and_op`."""
    _check_one({} if op == NO_OP else {"origin": origin}, result, displacement)
    return check_accumulate(origin, result, displacement, op)


def check_swap(origin: Buffer, compare: Buffer, result: Buffer, displacement: Any) -> RmaAccess:
    """Check a `Compare_and_swap`."""
    _check_one({"origin": origin, "compare": compare}, result, displacement)
    update, size = find_swap(origin.datatype), origin.size
    both = new_span(2 * size)
    native(origin).read_into(0, both, 0, size)
    native(compare).read_into(0, both, size, size)
    spec = parse_target(displacement, origin)._replace(dataloop=run(0, size))
    return RmaAccess(spec, size, as_payload(both), _bytes_of(result, size), update)
