"""The plans of barriers, broadcasts and the reductions whose result is as long as their input."""

from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.data import NO_DATA, NONE, ONE, BufferData, is_fortran
from aiompi.collectives.fingerprint import KIND, NO_OP, SHAPE_MASK
from aiompi.collectives.items import ObjectData
from aiompi.collectives.plans.arguments import bad_argument, find_root, is_in_place, read
from aiompi.collectives.schedule import INPUT, OUTPUT
from aiompi.datatypes.buffers import NOTHING, Buffer, may_be_retyped, names_in_place
from aiompi.datatypes.elements import FORTRAN, element_name
from aiompi.errors import ArgumentTypeError, ErrorClass
from aiompi.ops.reducer import OpBase

BARRIER, BCAST, ALLREDUCE = KIND["Barrier"], KIND["Bcast"], KIND["Allreduce"]


def barrier(call: Call) -> None:
    """``Barrier()``."""
    call.run(BARRIER, "barrier", NO_DATA, -1, NO_OP, 0, 1, True)


def broadcast_buffer(call: Call, spec: Any, root: Any) -> None:
    """``Bcast(buf, root)``."""
    top, context = find_root(call, BCAST, root), call.context
    if top < 0:
        return
    buffer = context.parse(call.name, spec, top != call.rank)
    buffer.shape &= SHAPE_MASK
    data = call.table.new_data(buffer, buffer, 1)
    data.relays_layout = True
    if top == call.rank:
        data.layout, data.shape = buffer.layout, buffer.shape
    call.run(BCAST, "bcast", data, top, NO_OP, buffer.size, 1, True)


def broadcast_object(call: Call, value: Any, root: Any) -> None:
    """``bcast(obj, root)``."""
    top = find_root(call, KIND["bcast"], root)
    if top < 0:
        return
    if top == call.rank:
        returns = NONE if call.context.between_groups else ONE
        data = ObjectData(call.context, call.name, [value], 1, returns)
        data.regions[OUTPUT] = data.regions[INPUT]
    else:
        data = ObjectData(call.context, call.name, [], 1, ONE)
        data.senders = [top]
    data.snapshot = call.as_request
    call.run(KIND["bcast"], "bcast", data, top, NO_OP, 1, 0, True)


def check_op(call: Call, op: Any) -> OpBase:
    """``op`` as an `Op`, or an argument error."""
    if isinstance(op, OpBase):
        checked: OpBase = op
        if checked._on_objects is not None:
            call.identity.function = checked._function
            return checked
    hint = "make one with Op.Create" if callable(op) and op else "give an Op such as SUM"
    raise ArgumentTypeError(f"{call.name} on rank {call.rank}: op={op!r}; {hint}", ErrorClass.OP)


def check_pair(call: Call, source: Buffer, target: Buffer, nbytes: int) -> None:
    """Refuse the buffers of a reduction, unless they are apart and ``target`` has ``nbytes``."""
    if target.size != nbytes or (nbytes and source.element != target.element):
        raise bad_argument(
            call,
            f"the result has {nbytes} bytes of {element_name(source.element)}, but the receive "
            f"buffer {target.size} bytes of {element_name(target.element)}",
            ErrorClass.COUNT if source.element == target.element else ErrorClass.TYPE,
        )
    # Scattered buffers may only interleave, so if they seem to overlap the input is copied.
    if source.overlaps(target) and source.nbytes and target.nbytes:
        complaint = "the send and receive buffers overlap; give IN_PLACE as the send buffer"
        raise bad_argument(call, complaint, ErrorClass.BUFFER)


def reduction_data(call: Call, source: Buffer, target: Buffer, op: OpBase) -> BufferData:
    """The data for reducing ``source`` into ``target``, either of which may be `NOTHING`."""
    datatype = target.datatype if source is NOTHING else source.datatype
    reducer = op._known_reducer(datatype)
    if reducer is None:
        reducer = read(call, op._new_reducer, datatype)
    data = call.table.new_data(source, target, reducer.unit)
    if may_be_retyped(source):
        read(call, op._check_label, source.array, source.datatype)
        data.layout = FORTRAN if is_fortran(source) else 0
    if target is not source and may_be_retyped(target):
        read(call, op._check_label, target.array, target.datatype)
    data.reducer = reducer
    call.identity.exact_element = True
    return data


def _reduce(
    call: Call, kind: int, name: str, source: Buffer, target: Buffer, op: OpBase, root: int
) -> None:
    data = reduction_data(call, source, target, op)
    length = max(source.size, target.size) // data.unit
    call.run(kind, name, data, root, op._code, length, data.unit, op._commutative)


def _reduce_into(
    call: Call, kind: int, name: str, sendbuf: Any, recvbuf: Any, op: OpBase, root: int
) -> None:
    source = target = call.context.parse(call.name, recvbuf, True)
    if not ((sendbuf is None or names_in_place(sendbuf)) and is_in_place(call, sendbuf)):
        source = call.context.parse(call.name, sendbuf, False)
        check_pair(call, source, target, source.size)
        if root >= 0 and source.layout:
            _check_orders(call, source, target)
    _reduce(call, kind, name, source, target, op, root)


def _check_orders(call: Call, source: Buffer, target: Buffer) -> None:
    """The other ranks send a Fortran array by index, which a root can undo only in flat memory."""
    if source.layout & FORTRAN and source.shape != target.shape:
        flat = source.nbytes == target.nbytes == source.size
        if not flat:
            complaint = "the send buffer is in Fortran order; give the receive buffer its shape"
            raise bad_argument(call, complaint, ErrorClass.BUFFER)


def allreduce_buffer(call: Call, sendbuf: Any, recvbuf: Any, op: Any) -> None:
    """``Allreduce(sendbuf, recvbuf, op)``."""
    _reduce_into(call, ALLREDUCE, "allreduce", sendbuf, recvbuf, check_op(call, op), -1)


def scan_buffer(call: Call, sendbuf: Any, recvbuf: Any, op: Any) -> None:
    """``Scan(sendbuf, recvbuf, op)``."""
    _reduce_into(call, KIND["Scan"], "scan", sendbuf, recvbuf, check_op(call, op), -1)


def exscan_buffer(call: Call, sendbuf: Any, recvbuf: Any, op: Any) -> None:
    """``Exscan(sendbuf, recvbuf, op)``."""
    if call.rank == 0 and recvbuf is None:
        source = call.context.parse(call.name, sendbuf, False)
        _reduce(call, KIND["Exscan"], "exscan", source, NOTHING, check_op(call, op), -1)
    else:
        _reduce_into(call, KIND["Exscan"], "exscan", sendbuf, recvbuf, check_op(call, op), -1)


def reduce_buffer(call: Call, sendbuf: Any, recvbuf: Any, op: Any, root: Any) -> None:
    """``Reduce(sendbuf, recvbuf, op, root)``."""
    kind, context = KIND["Reduce"], call.context
    top = find_root(call, kind, root)
    if top < 0:
        return
    if top != call.rank:
        source = context.parse(call.name, recvbuf if names_in_place(sendbuf) else sendbuf, False)
        _reduce(call, kind, "reduce", source, NOTHING, check_op(call, op), top)
    elif context.between_groups:
        target = context.parse(call.name, recvbuf, True)
        _reduce(call, kind, "reduce", target, target, check_op(call, op), top)
    else:
        _reduce_into(call, kind, "reduce", sendbuf, recvbuf, check_op(call, op), top)


def reduce_objects(call: Call, name: str, value: Any, op: Any, root: Any = None) -> None:
    """``reduce``, ``allreduce``, ``scan`` or ``exscan``, by ``name``; always in rank order."""
    kind, top, inputs, returns = KIND[name], -1, [value], ONE
    if name == "reduce":
        top = find_root(call, kind, root)
        if top < 0:
            return
        if top != call.rank:
            returns = NONE
        elif call.context.between_groups:
            inputs = []
    code = 0
    if isinstance(op, OpBase) or not callable(op):
        operation = check_op(call, op)
        op, code = operation._on_objects, operation._code
    else:
        call.identity.function = op
    data = ObjectData.__new__(ObjectData)
    data.setup(call.context, call.name, inputs, 1, returns)
    data.snapshot = call.as_request
    data.function = op
    data.copies_operands = code == 0 and name in ("scan", "exscan")
    call.run(kind, name, data, top, code, 1, 0, False)
