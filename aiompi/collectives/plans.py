"""From a collective's arguments to its data, schedule and fingerprint."""

from typing import Any

from aiompi.collectives import fingerprint
from aiompi.collectives.data import NO_DATA, BufferData, Data
from aiompi.collectives.executor import Call
from aiompi.collectives.fingerprint import KINDS, NO_OP, NO_ROOT, SHAPE_MASK
from aiompi.collectives.objects import ONE, ObjectData
from aiompi.collectives.selection import TABLE, parse_forced, select
from aiompi.collectives.steps import INPUT, OUTPUT, Problem, Schedule
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import element_name
from aiompi.datatypes.ops import Op
from aiompi.datatypes.specs import IN_PLACE
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

CACHED_SCHEDULES = 64
BARRIER, BCAST, ALLREDUCE = (KINDS.index(name) for name in ("Barrier", "Bcast", "Allreduce"))


def run(
    call: Call, kind: int, data: Data, root: int, op: int, length: int, unit: int, commutative: bool
) -> None:
    """Begin ``call`` with the schedule that fits. ``unit`` is 0 for objects."""
    schedules = call.executor.schedules
    key = (kind, root, length, unit, commutative)
    schedule = schedules.get(key)
    if schedule is None:
        if len(schedules) >= CACHED_SCHEDULES:
            del schedules[next(iter(schedules))]
        schedule = schedules[key] = make_schedule(call, kind, root, length, unit, commutative)
    call.begin(schedule, data, fingerprint.pack(kind, op, schedule.algorithm, root), length * unit)


def make_schedule(
    call: Call, kind: int, root: int, length: int, unit: int, commutative: bool
) -> Schedule:
    """Choose the algorithm and write out its steps."""
    context, name = call.context, KINDS[kind].lower()
    settings = context.office.settings
    index = select(name, length * unit, commutative, parse_forced(settings.algorithms))
    segment = max(1, settings.slice_size // unit) if unit else length
    problem = Problem(context.rank, context.size, root, length, segment)
    return Schedule(TABLE[name][index].algorithm(problem), index, unit == 0)


def check_root(call: Call, root: Any) -> int:
    """``root`` as an int, or an argument error."""
    try:
        number = call.context.check_rank(call.name, "root", root, False)
    except MPIError as error:
        if isinstance(error, TypeError):
            raise
        number = -1
    if number < 0:
        raise ArgumentValueError(
            f"{call.name} on rank {call.rank}: root={root} is no rank of this communicator; "
            f"give 0 to {call.context.size - 1}",
            ErrorClass.ROOT,
        )
    return number


def check_op(call: Call, op: Any) -> Op:
    """``op`` as an `Op`, or an argument error."""
    if not isinstance(op, Op) or not op:
        raise ArgumentTypeError(
            f"{call.name} on rank {call.rank}: op={op!r}; give an Op such as SUM", ErrorClass.OP
        )
    return op


def barrier(call: Call, as_request: bool) -> None:
    """``Barrier()``."""
    run(call, BARRIER, NO_DATA, NO_ROOT, NO_OP, 0, 1, True)


def broadcast_buffer(call: Call, as_request: bool, spec: Any, root: Any) -> None:
    """``Bcast(buf, root)``."""
    number = check_root(call, root)
    context = call.context
    buffer = context.parse(call.name, spec, number != context.rank)
    buffer.shape &= SHAPE_MASK
    data = BufferData(buffer, buffer, 1, context.slice_size)
    data.relays_layout = True
    if number == context.rank:
        data.adopt(buffer.layout, buffer.shape)
    run(call, BCAST, data, number, NO_OP, buffer.size, 1, True)


def broadcast_object(call: Call, as_request: bool, value: Any, root: Any) -> None:
    """``bcast(obj, root)``."""
    number = check_root(call, root)
    data = ObjectData(call.context, call.name, [value] if number == call.rank else [], 1, ONE)
    data.snapshot = as_request
    if number == call.rank:
        data.regions[OUTPUT] = data.regions[INPUT]
    run(call, BCAST, data, number, NO_OP, 1, 0, True)


def allreduce_buffer(call: Call, as_request: bool, sendbuf: Any, recvbuf: Any, op: Any) -> None:
    """``Allreduce(sendbuf, recvbuf, op)``."""
    operation, context = check_op(call, op), call.context
    target = context.parse(call.name, recvbuf, True)
    source = target if sendbuf is IN_PLACE else context.parse(call.name, sendbuf, False)
    if source is not target:
        check_pair(call, source, target)
    unit = target.datatype._size
    data = BufferData(source, target, unit, context.slice_size)
    data.reducer = operation._reducer(target.datatype)
    call.exact_element = True
    run(call, ALLREDUCE, data, NO_ROOT, operation._code, target.size // unit, unit, True)


def check_pair(call: Call, source: Buffer, target: Buffer) -> None:
    """Refuse a send and a receive buffer of a reduction that don't go together."""
    if source.element != target.element or source.size != target.size:
        raise ArgumentValueError(
            f"{call.name} on rank {call.rank}: the send buffer has {source.size} bytes of "
            f"{element_name(source.element)}, but the receive buffer {target.size} bytes of "
            f"{element_name(target.element)}",
            ErrorClass.COUNT if source.element == target.element else ErrorClass.TYPE,
        )
    if source.overlaps(target):
        raise ArgumentValueError(
            f"{call.name} on rank {call.rank}: the send and receive buffers overlap; "
            "give IN_PLACE as the send buffer",
            ErrorClass.BUFFER,
        )


def allreduce_object(call: Call, as_request: bool, value: Any, op: Any) -> None:
    """``allreduce(sendobj, op)``."""
    code = 0
    if isinstance(op, Op) or not callable(op):
        operation = check_op(call, op)
        op, code = operation._on_objects, operation._code
    data = ObjectData(call.context, call.name, [value], 1, ONE)
    data.snapshot = as_request
    data.function = op
    run(call, ALLREDUCE, data, NO_ROOT, code, 1, 0, False)
