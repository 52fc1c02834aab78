"""The plans of the two reduce-scatters."""

from itertools import accumulate
from typing import Any

import numpy as np

from aiompi.collectives.axes import FIRST, Axes, in_order, spec_shape
from aiompi.collectives.call import Call
from aiompi.collectives.data import BY_INDEX, BufferData, is_fortran
from aiompi.collectives.fingerprint import KIND, hash_counts
from aiompi.collectives.plans.arguments import bad_argument, is_in_place, read
from aiompi.collectives.plans.basic import check_op, check_pair, reduction_data
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import ScheduleKey
from aiompi.datatypes.arrays import native
from aiompi.datatypes.block_specs import read_blocks, read_numbers
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN
from aiompi.errors import ErrorClass
from aiompi.ops.reducer import OpBase


def _schedule(
    call: Call, data: BufferData, op: OpBase, counts: tuple[int, ...], shape: int
) -> Schedule:
    if sum(counts) * data.unit != data.source.size:
        raise bad_argument(
            call,
            f"the ranks receive {sum(counts)} elements in all, but the send buffer has "
            f"{data.source.size // data.unit}",
            ErrorClass.COUNT,
        )
    if data.source.array is not None or data.target.shape:
        _arrange(data, counts, call.rank - call.context.own_group[0], shape)
    order = ScheduleKey("reduce_scatter", -1, sum(counts), data.unit, op._commutative, counts)
    schedule: Schedule = call.table.schedules.find(order)
    return schedule


def _arrange(data: BufferData, counts: tuple[int, ...], index: int, own: int) -> None:
    """Find the axis of the blocks: rows are combined by index, and columns in Fortran order.

    This rank receives block ``index``, in a buffer whose shape has the code ``own``.
    """
    source, target, axis = data.source, data.target, None
    if source.shape and source.size:
        items = [count * data.unit // source.datatype._size for count in counts]
        starts = list(accumulate(items, initial=0))[:-1]
        axes = Axes(source.array.shape, source.layout, starts, items, False)
        axis = axes.guess() if source is target else axes.axis_for(items[index], own)
    if axis is None:
        data.layout = FORTRAN if is_fortran(source) else BY_INDEX if source.shape else 0
        ordered = native(source), native(target)
    else:
        data.layout = BY_INDEX if axis == FIRST else FORTRAN
        ordered = in_order(source, data.layout), in_order(target, data.layout)
    data.source, data.target = (each.window(0, each.size, each.element) for each in ordered)
    if source is target:
        data.source = data.target
    data.scattered = True  # so that `begin` looks at the buffers again


def _data(call: Call, source: Buffer, target: Buffer, op: OpBase) -> BufferData:
    data = reduction_data(call, source, target, op)
    data.snapshot, data.in_place = source is target, False
    return data


def in_blocks(call: Call, sendbuf: Any, recvbuf: Any, op: Any) -> None:
    """``Reduce_scatter_block(sendbuf, recvbuf, op)``."""
    operation, size = check_op(call, op), len(call.context.own_group)
    if is_in_place(call, sendbuf):
        source = target = read(call, read_blocks, recvbuf, size, True)
    else:
        source = read(call, read_blocks, sendbuf, size, False)
        target = call.context.parse(call.name, recvbuf, True)
        check_pair(call, source, target, source.size // size)
    data = _data(call, source, target, operation)
    counts = (source.size // data.unit // size,) * size
    schedule = _schedule(call, data, operation, counts, spec_shape(recvbuf, target))
    call.begin(KIND["Reduce_scatter_block"], schedule, data, -1, operation._code, source.size)


def by_counts(call: Call, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Any) -> None:
    """``Reduce_scatter(sendbuf, recvbuf, recvcounts, op)``."""
    operation, context = check_op(call, op), call.context
    source = target = context.parse(call.name, recvbuf, True)
    if not is_in_place(call, sendbuf):
        source = context.parse(call.name, sendbuf, False)
    elif recvcounts is None:
        raise bad_argument(call, "with IN_PLACE, give recvcounts", ErrorClass.COUNT)
    data, group = _data(call, source, target, operation), context.own_group
    own, shape = target.size // data.unit, spec_shape(recvbuf, target)
    if recvcounts is not None:
        counts = read(call, read_numbers, recvcounts, len(group), "recvcounts", ErrorClass.COUNT)
        per_item = source.datatype._size // data.unit
        counts = tuple(count * per_item for count in counts)
        own = counts[call.rank - group[0]]
    if source is not target:
        check_pair(call, source, target, own * data.unit)
    if recvcounts is None:
        _ask_for_counts(call, data, operation, own, shape)
        return
    agreed = source.size | (0 if context.between_groups else hash_counts(counts))
    schedule = _schedule(call, data, operation, counts, shape)
    call.begin(KIND["Reduce_scatter"], schedule, data, -1, operation._code, agreed)


def _ask_for_counts(call: Call, data: BufferData, op: OpBase, own: int, shape: int) -> None:
    """Begin with an allgather of the receive buffers' lengths, under the call's fingerprint."""
    context, schedules = call.context, call.table.schedules
    group, counts = context.own_group, np.empty(len(context.own_group), np.int64)
    asking = BufferData()
    ours = context.parse(call.name, np.array([own], np.int64), False)
    asking.setup(ours, context.parse(call.name, counts, True), 8, context.slice_size)
    asking.element = data.element

    def allgather() -> Schedule:
        problem = schedules.problem(ScheduleKey("allgather", -1, 1, 8)).among(group, group[0])
        return Schedule(schedules.choose("allgather", problem, group, False).steps, 0, False)

    call.next_round = lambda: call.load(
        _schedule(call, data, op, tuple(counts.tolist()), shape), data
    )
    agreed = data.source.size | hash_counts(())
    schedule = schedules.remember("counts", allgather)
    call.begin(KIND["Reduce_scatter"], schedule, asking, -1, op._code, agreed)
