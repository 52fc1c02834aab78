"""The plans of barriers, broadcasts and the reductions whose result is as long as their input."""

from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.data import (
    NO_DATA,
    NONE,
    ONE,
    BufferData,
    HalfData,
    buffer_data,
    is_fortran,
)
from aiompi.collectives.fingerprint import NO_OP, SHAPE_MASK
from aiompi.collectives.items import object_data
from aiompi.collectives.plans.base import (
    Plan,
    bad_argument,
    find_root,
    is_in_place,
    name_call,
    parse,
)
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import NOTHING, Buffer, may_be_retyped, names_in_place
from aiompi.datatypes.elements import FORTRAN, element_name
from aiompi.errors import ArgumentTypeError, ErrorClass, MPIError
from aiompi.leaf import blocking
from aiompi.leaf.memory import Span
from aiompi.ops.reducer import OpBase, Reducer


class Barrier(Plan):
    """``Barrier()``."""

    def run(self, call: Call, _: Any, __: Any, ___: Any, ____: Any) -> None:
        schedule = call.short_schedule(self.collective, -1, 0, True, False)
        call.begin(self.kind, schedule, NO_DATA, -1, NO_OP, 0)


class Bcast(Plan):
    """``Bcast(buf, root)``."""

    def run(self, call: Call, spec: Any, root: Any, _: Any, __: Any) -> None:
        top = find_root(call, self.kind, root)
        if top < 0:
            return
        data = buffer_data()
        buffer = parse(call, data.receiving, spec, top != call.rank)
        buffer.shape &= SHAPE_MASK
        data.setup(buffer, buffer, call.context.slice_size)
        data.relays_layout = True
        if top == call.rank:
            data.layout, data.shape = buffer.layout, buffer.shape
        call.run(self.kind, self.collective, data, top, NO_OP, buffer.size, 1, True)


class ObjectBcast(Plan):
    """``bcast(obj, root)``."""

    def run(self, call: Call, value: Any, root: Any, _: Any, __: Any) -> None:
        top = find_root(call, self.kind, root)
        if top < 0:
            return
        if top == call.rank:
            returns = NONE if call.context.between_groups else ONE
            data = object_data(call.context, call.name, [value], 0, returns)
            data.outputs = data.inputs
        else:
            data = object_data(call.context, call.name, [], 1, ONE)
            data.senders = (top,)
        data.snapshot = call.as_request
        schedule = call.short_schedule(self.collective, top, 0, True, True)
        call.begin(self.kind, schedule, data, top, NO_OP, 0)


def check_op(call: Call, op: Any) -> OpBase:
    """``op`` as an `Op`, or an argument error."""
    if not isinstance(op, OpBase):
        raise _bad_op(call, op)
    checked: OpBase = op
    if checked._on_objects is None:
        raise _bad_op(call, op)
    if checked._function is not None:
        call.identity.function = checked._function
    return checked


def _bad_op(call: Call, op: Any) -> ArgumentTypeError:
    hint = "make one with Op.Create" if callable(op) and op else "give an Op such as SUM"
    return ArgumentTypeError(f"{call.name} on rank {call.rank}: op={op!r}; {hint}", ErrorClass.OP)


def check_pair(call: Call, source: Buffer, target: Buffer, nbytes: int) -> None:
    """Refuse the buffers of a reduction, unless they are apart and ``target`` has ``nbytes``."""
    sent, wanted = source.datatype._element, target.datatype._element
    if target.size != nbytes or (nbytes and sent != wanted):
        raise bad_argument(
            call,
            f"the result has {nbytes} bytes of {element_name(sent)}, but the receive "
            f"buffer {target.size} bytes of {element_name(wanted)}",
            ErrorClass.COUNT if sent == wanted else ErrorClass.TYPE,
        )
    # Scattered buffers may only interleave, so if they seem to overlap the input is copied.
    if Span.overlaps(source, target):
        complaint = "the send and receive buffers overlap; give IN_PLACE as the send buffer"
        raise bad_argument(call, complaint, ErrorClass.BUFFER)


def for_reduction(
    call: Call, data: BufferData, source: Buffer, target: Buffer, op: OpBase, apart: bool
) -> BufferData:
    """The data for reducing ``source`` into ``target``, either of which may be `NOTHING`.

    It is ``data``, which they were decoded into, unless they are of half precision. ``apart`` says
    that the algorithm needs INPUT and OUTPUT to be apart.
    """
    datatype = target.datatype if source is NOTHING else source.datatype
    reducer, fortran = op._known_reducer(datatype), False
    if reducer is None or source.array is not None or target.array is not None:
        reducer = _checked_reducer(call, op, datatype, source, target)
        fortran = may_be_retyped(source) and is_fortran(source)
    if reducer.wide is not None:
        data = half = HalfData()
        half.apart = apart
    data.setup(source, target, call.context.slice_size)
    data.layout = FORTRAN if fortran else 0
    data.reducer, data.unit, data.element = reducer, reducer.unit, datatype._element
    call.identity.exact_element = True
    return data


def _checked_reducer(
    call: Call, op: OpBase, datatype: DatatypeBase, source: Buffer, target: Buffer
) -> Reducer:
    try:
        reducer = op._reducer(datatype)
        if may_be_retyped(source):
            op._check_label(source.array, source.datatype)
        if target is not source and may_be_retyped(target):
            op._check_label(target.array, target.datatype)
    except MPIError as error:
        name_call(call, error)
        raise
    return reducer


def _check_orders(call: Call, source: Buffer, target: Buffer) -> None:
    """The other ranks send a Fortran array by index, which a root can undo only in flat memory."""
    if source.layout & FORTRAN and source.shape != target.shape:
        flat = source.nbytes == target.nbytes == source.size
        if not flat:
            complaint = "the send buffer is in Fortran order; give the receive buffer its shape"
            raise bad_argument(call, complaint, ErrorClass.BUFFER)


class Reduction(Plan):
    """``Allreduce``, ``Scan`` and ``Exscan``, of ``(sendbuf, recvbuf, op)``, and ``Reduce``."""

    def __init__(self, kind: str, collective: str) -> None:
        super().__init__(kind, collective)
        self.rooted, self.exclusive = collective == "reduce", collective == "exscan"

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, op: Any, root: Any) -> None:
        top = find_root(call, self.kind, root) if self.rooted else -1
        if self.rooted and top < 0:
            return
        operation, data = check_op(call, op), buffer_data()
        if self.rooted and top != call.rank:
            given = recvbuf if names_in_place(sendbuf) else sendbuf
            source, target = parse(call, data.sending, given, False), NOTHING
        elif self.exclusive and call.rank == 0 and recvbuf is None:
            source, target = parse(call, data.sending, sendbuf, False), NOTHING
        else:
            source = target = parse(call, data.receiving, recvbuf, True)
            if not ((self.rooted and call.context.between_groups) or is_in_place(call, sendbuf)):
                source = parse(call, data.sending, sendbuf, False)
                check_pair(call, source, target, source.size)
                if self.rooted and source.layout:
                    _check_orders(call, source, target)
        data = for_reduction(call, data, source, target, operation, False)
        nbytes, unit = max(source.size, target.size), data.unit
        code, commutative = operation._code, operation._commutative
        call.run(self.kind, self.collective, data, top, code, nbytes, unit, commutative)


class ObjectReduction(Plan):
    """``reduce``, ``allreduce``, ``scan`` and ``exscan``, always in rank order."""

    def __init__(self, kind: str) -> None:
        super().__init__(kind, kind)
        self.rooted, self.scans = kind == "reduce", kind.endswith("scan")

    def run(self, call: Call, value: Any, op: Any, root: Any, _: Any) -> None:
        top, inputs, returns, code = -1, [value], ONE, 0
        if self.rooted:
            top = find_root(call, self.kind, root)
            if top < 0:
                return
            if top != call.rank:
                returns = NONE
            elif call.context.between_groups:
                inputs = []
        if isinstance(op, OpBase) or not callable(op):
            operation = check_op(call, op)
            op, code = operation._on_objects, operation._code
        elif not blocking.in_call():
            call.identity.function = op
        data = object_data(call.context, call.name, inputs, 1, returns)
        data.snapshot = call.as_request
        data.function = op
        data.copies_operands = code == 0 and self.scans
        schedule = call.short_schedule(self.collective, top, 0, False, True)
        call.begin(self.kind, schedule, data, top, code, 0)


Barrier("Barrier", "barrier")
Bcast("Bcast", "bcast")
ObjectBcast("bcast", "bcast")
for name in "reduce", "allreduce", "scan", "exscan":
    Reduction(name.capitalize(), name)
    ObjectReduction(name)
