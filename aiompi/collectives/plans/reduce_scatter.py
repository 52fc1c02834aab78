"""The plans of the two reduce-scatters."""

import math
from functools import partial
from typing import Any

import numpy as np

from aiompi.collectives.axes import Axes, in_order, spec_shape
from aiompi.collectives.block_layout import BY_INDEX, FIRST, NO_AXIS
from aiompi.collectives.call import Call
from aiompi.collectives.data import BufferData, buffer_data, is_fortran
from aiompi.collectives.fingerprint import SHAPE_MASK, SHAPE_SHIFT
from aiompi.collectives.plans.base import Plan, bad_argument, is_in_place, name_call, parse
from aiompi.collectives.plans.basic import check_op, check_pair, for_reduction
from aiompi.collectives.plans.block_arguments import parse_blocks
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import COLLECTIVES, ScheduleKey
from aiompi.datatypes.block_specs import read_numbers
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import FORTRAN
from aiompi.errors import ErrorClass, MPIError
from aiompi.ops.reducer import OpBase

LARGEST = (1 << 62) - 1
COUNT_ERROR = ErrorClass.COUNT
REDUCE_SCATTER = COLLECTIVES.index("reduce_scatter")


def _index(call: Call) -> int:
    """This rank's place in its group."""
    context = call.context
    return call.rank - context.own_group[0] if context.between_groups else call.rank


def _schedule(call: Call, data: BufferData, op: OpBase, sizes: list[int], shape: int) -> Schedule:
    """The schedule for blocks of ``sizes`` bytes. ``shape`` is the code of this rank's."""
    total, longest = 0, 0
    for size in sizes:
        total, longest = min(total + size, LARGEST), max(longest, size)
    if total != data.source.size:
        raise bad_argument(
            call,
            f"the ranks receive {total // data.unit} elements in all, but the send buffer has "
            f"{data.source.size // data.unit}",
            ErrorClass.COUNT,
        )
    if data.source.array is not None or data.target.shape:
        _arrange(data, sizes, _index(call), shape)
    if longest <= call.table.short_limit // len(sizes):
        schedule = call.short_schedule(REDUCE_SCATTER, -1, longest, op._commutative, False)
        equal = longest * len(sizes) == total
        if equal or schedule.any_counts:
            data.unit, data.edges = sizes[_index(call)], None if equal else _edges(sizes)
            return schedule
    counts = tuple([each // data.unit for each in sizes])
    key = ScheduleKey("reduce_scatter", -1, total // data.unit, data.unit, op._commutative, counts)
    found: Schedule = call.table.schedules.find(key)
    return found


def _edges(sizes: list[int]) -> list[int]:
    edges, edge = [0], 0
    for size in sizes:
        edge += size
        edges.append(edge)
    return edges


def _arrange(data: BufferData, sizes: list[int], index: int, own: int) -> None:
    """Find the axis of the blocks: rows are combined by index, and columns in Fortran order.

    This rank receives block ``index``, in a buffer whose shape has the code ``own``.
    """
    source, target, axis = data.source, data.target, NO_AXIS
    if source.shape and source.size:
        counts = [size // source.datatype._size for size in sizes]
        axes = Axes.__new__(Axes)
        axes.setup(source, math.gcd(*counts), False)
        axis = axes.guess() if source is target else axes.axis_for(counts[index], own)
    if axis == NO_AXIS:
        data.layout = FORTRAN if is_fortran(source) else BY_INDEX if source.shape else 0
        sent, received = in_order(source, source.layout), in_order(target, target.layout)
    else:
        data.layout = BY_INDEX if axis == FIRST else FORTRAN
        sent, received = in_order(source, data.layout), in_order(target, data.layout)
    data.target = received.window(0, received.size, received.element)
    data.source = data.target if source is target else sent.window(0, sent.size, sent.element)
    data.scattered = True  # so that `begin` looks at the buffers again


def _data(call: Call, data: BufferData, source: Buffer, target: Buffer, op: OpBase) -> BufferData:
    data = for_reduction(call, data, source, target, op, True)
    data.snapshot, data.in_place = source is target, False
    return data


class ReduceScatterBlock(Plan):
    """``Reduce_scatter_block(sendbuf, recvbuf, op)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, op: Any, _: Any) -> None:
        operation, size, data = check_op(call, op), len(call.context.own_group), buffer_data()
        if is_in_place(call, sendbuf):
            source = target = parse_blocks(call, data.receiving, recvbuf, size, True)
        else:
            source = parse_blocks(call, data.sending, sendbuf, size, False)
            target = parse(call, data.receiving, recvbuf, True)
            check_pair(call, source, target, source.size // size)
        data, sizes = _data(call, data, source, target, operation), [source.size // size] * size
        schedule = _schedule(call, data, operation, sizes, spec_shape(recvbuf, target))
        call.begin(self.kind, schedule, data, -1, operation._code, source.size)


class ReduceScatter(Plan):
    """``Reduce_scatter(sendbuf, recvbuf, recvcounts, op)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, recvcounts: Any, op: Any) -> None:
        operation, data = check_op(call, op), buffer_data()
        source = target = parse(call, data.receiving, recvbuf, True)
        if not is_in_place(call, sendbuf):
            source = parse(call, data.sending, sendbuf, False)
        elif recvcounts is None:
            raise bad_argument(call, "with IN_PLACE, give recvcounts", ErrorClass.COUNT)
        data, shape = _data(call, data, source, target, operation), spec_shape(recvbuf, target)
        if recvcounts is None:
            check_pair(call, source, target, target.size)
            _ask_for_sizes(call, self.kind, data, operation, shape)
            return
        sizes = _sizes(call, recvcounts, source.datatype._size)
        if source is not target:
            check_pair(call, source, target, sizes[_index(call)])
        agreed = source.size | (0 if call.context.between_groups else _hash(sizes))
        schedule = _schedule(call, data, operation, sizes, shape)
        call.begin(self.kind, schedule, data, -1, operation._code, agreed)


def _sizes(call: Call, counts: Any, item_size: int) -> list[int]:
    """The bytes of each rank's block."""
    try:
        sizes = read_numbers(counts, len(call.context.own_group), "recvcounts", COUNT_ERROR)[:]
    except MPIError as error:
        name_call(call, error)
        raise
    for index in range(len(sizes)):
        count = sizes[index]
        sizes[index] = count * item_size if count <= LARGEST // max(item_size, 1) else LARGEST
    return sizes


def _hash(sizes: list[int]) -> int:
    """The upper part of the fingerprint's count, since all ranks give the same sizes."""
    return (hash(tuple(sizes)) % SHAPE_MASK + 1) << SHAPE_SHIFT


def _ask_for_sizes(call: Call, kind: int, data: BufferData, op: OpBase, shape: int) -> None:
    """Begin with an allgather of the receive buffers' sizes, under the call's fingerprint."""
    context, schedules = call.context, call.table.schedules
    sizes = np.empty(len(context.own_group), np.int64)
    asking = buffer_data()
    ours = context.parse(call.name, np.array([data.target.size], np.int64), False)
    asking.setup(ours, context.parse(call.name, sizes, True), context.slice_size)
    asking.element, asking.unit = data.element, 8
    call.next_round = partial(_scatter_by, sizes, data, op, shape)
    schedule = schedules.remember("sizes", partial(_allgather_in_group, schedules))
    call.begin(kind, schedule, asking, -1, op._code, data.source.size | _hash([]))


def _allgather_in_group(schedules: Any) -> Schedule:
    group = schedules.own_group
    problem = schedules.problem(ScheduleKey("allgather", -1, 1, 8)).among(group, group[0])
    return Schedule(schedules.choose("allgather", problem, group, False).steps, 0, False)


def _scatter_by(sizes: Any, data: BufferData, op: OpBase, shape: int, call: Call) -> None:
    call.executor.load(_schedule(call, data, op, sizes.tolist(), shape), data)


ReduceScatterBlock("Reduce_scatter_block", "reduce_scatter")
ReduceScatter("Reduce_scatter", "reduce_scatter")
