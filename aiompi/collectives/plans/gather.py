"""The plans of gathers and scatters.

Between two groups the root takes part as one more rank, the first, whose own item is empty.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from aiompi.collectives.algorithms.alltoall import direct
from aiompi.collectives.axes import axes_of, has_shape, spec_shape
from aiompi.collectives.block_layout import CONFIRM, FLAT, STRIDED, shape_mismatch
from aiompi.collectives.blocks import BlockData, block_data
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, NONE, ONE
from aiompi.collectives.equal_blocks import ScatterData, gather_data, scatter_data
from aiompi.collectives.fingerprint import NO_OP
from aiompi.collectives.items import ItemData, object_data
from aiompi.collectives.plans.base import Plan, find_root, is_in_place, one_for_each, parse
from aiompi.collectives.plans.block_arguments import (
    check_own_block,
    parse_blocks,
    read_blocks,
    read_single,
    run_items,
)
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.datatypes.block_specs import BufferBlocks
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.predefined import BYTE

GATHERV, SCATTERV = COLLECTIVES.index("gatherv"), COLLECTIVES.index("scatterv")
ACCEPTED = -1
"""The reply of a rank whose block had its shape."""


def _members(call: Call, top: int) -> Sequence[int]:
    """The ranks of the root's blocks. Only the root needs them."""
    if not call.context.between_groups or top != call.rank:
        return call.context.own_group
    if call.table.root_and_others is None:
        call.table.root_and_others = [top, *call.context.other_group]
    return call.table.root_and_others


def _gather(call: Call, kind: int, data: ItemData, top: int) -> None:
    schedule = call.short_schedule(GATHERV, top, 0, True, True)
    run_items(call, kind, schedule, data, top, (top,) if schedule.bundled else ())


def _scatter(call: Call, kind: int, data: ItemData, top: int) -> None:
    schedule = call.short_schedule(SCATTERV, top, 0, True, True)
    run_items(call, kind, schedule, data, top, _members(call, top))


def _read_at_root(call: Call, plan: Plan, blocks: BufferBlocks, spec: Any, writable: bool) -> None:
    context = call.context
    if context.between_groups:
        read_blocks(call, plan, blocks, spec, len(context.other_group), writable)
        blocks.insert_empty()
    else:
        read_blocks(call, plan, blocks, spec, context.size, writable)


class Gatherv(Plan):
    """``Gatherv(sendbuf, recvbuf, root)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, root: Any, _: Any) -> None:
        context, top = call.context, find_root(call, self.kind, root)
        if top < 0:
            return
        data = block_data(context, call.name)
        in_place = top == call.rank and (context.between_groups or is_in_place(call, sendbuf))
        if not in_place:
            read_single(call, data.source, sendbuf, False)
            data.send_whole(sendbuf)
        if top == call.rank:
            _read_at_root(call, self, data.target, recvbuf, True)
        data.ready(_members(call, top))
        if in_place:
            data.keep_in_place(0 if context.between_groups else top, False)
        _gather(call, self.kind, data, top)


class Gather(Gatherv):
    """``Gather(sendbuf, recvbuf, root)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, root: Any, _: Any) -> None:
        context = call.context
        if context.between_groups:
            Gatherv.run(self, call, sendbuf, recvbuf, root, None)
            return
        top, data = find_root(call, self.kind, root), gather_data()
        if top != call.rank:
            source = parse(call, data.sending, sendbuf, False)
            length = source.size
            data.prepare(call, source, NOTHING)
            data.for_sender(spec_shape(sendbuf, source))
        else:
            source = target = parse_blocks(call, data.receiving, recvbuf, context.size, True)
            length = target.size // context.size
            if not is_in_place(call, sendbuf):
                source = parse(call, data.sending, sendbuf, False)
            data.prepare(call, source, target)
            data.element = target.element
            if source is target:
                data.input_start = top * length
            else:
                check_own_block(call, source.size, source.element, length, target.element)
                data.snapshot = source.overlaps(target)
            if target.shape:
                data.for_root(spec_shape(sendbuf, source))
        call.run(self.kind, self.collective, data, top, NO_OP, length, 1, True)


class Scatterv(Plan):
    """``Scatterv(sendbuf, recvbuf, root)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, root: Any, _: Any) -> None:
        context, top = call.context, find_root(call, self.kind, root)
        if top < 0:
            return
        data = block_data(context, call.name)
        in_place = top == call.rank and (context.between_groups or is_in_place(call, recvbuf))
        if top == call.rank:
            _read_at_root(call, self, data.source, sendbuf, False)
        if not in_place:
            read_single(call, data.target, recvbuf, True)
            data.own_shape = spec_shape(recvbuf, data.target.buffer)
        data.ready((top,))
        axes = axes_of(data.source)
        if top != call.rank:
            call.next_round = _reply_if_asked
        elif axes is None:
            data.send_flat()
        else:
            layout = axes.for_scatter(0 if in_place else data.source.count(top), data.own_shape)
            data.send_along(axes, axes.axis, layout)
            if layout & CONFIRM:
                call.next_round = partial(_await_replies, _blocks_again(self, call, sendbuf))
        _scatter(call, self.kind, data, top)


class Scatter(Scatterv):
    """``Scatter(sendbuf, recvbuf, root)``."""

    def run(self, call: Call, sendbuf: Any, recvbuf: Any, root: Any, _: Any) -> None:
        context = call.context
        if context.between_groups:
            Scatterv.run(self, call, sendbuf, recvbuf, root, None)
            return
        top, data = find_root(call, self.kind, root), scatter_data()
        if top != call.rank:
            target = parse(call, data.receiving, recvbuf, True)
            length = target.size
            data.prepare(call, NOTHING, target)
            data.for_receiver(spec_shape(recvbuf, target), top)
            call.next_round = _reply_if_asked
        else:
            source = parse_blocks(call, data.sending, sendbuf, context.size, False)
            length, in_place = source.size // context.size, is_in_place(call, recvbuf)
            target = NOTHING if in_place else parse(call, data.receiving, recvbuf, True)
            data.prepare(call, source, target)
            data.in_place, data.snapshot = in_place, source.overlaps(target)
            if not in_place:
                check_own_block(call, length, source.element, target.size, target.element)
            if source.shape:
                data.for_root(-1 if in_place else spec_shape(recvbuf, target))
            if data.layout & CONFIRM:
                call.next_round = partial(_await_replies, _blocks_again(self, call, sendbuf))
        call.run(self.kind, self.collective, data, top, NO_OP, length, 1, True)


class ObjectGather(Plan):
    """``gather(sendobj, root)``."""

    def run(self, call: Call, value: Any, root: Any, _: Any, __: Any) -> None:
        context, top = call.context, find_root(call, self.kind, root)
        if top < 0:
            return
        if top != call.rank:
            data = object_data(context, call.name, [value], 0, NONE)
        elif context.between_groups:
            data = object_data(context, call.name, [None], len(context.other_group) + 1, LIST)
            call.make_result = _without_first
        else:
            data = object_data(context, call.name, [value], context.size, LIST)
        data.snapshot, data.senders = call.as_request, _members(call, top)
        _gather(call, self.kind, data, top)


def _without_first(values: list[Any]) -> list[Any]:
    return values[1:]


class ObjectScatter(Plan):
    """``scatter(sendobj, root)``."""

    def run(self, call: Call, values: Any, root: Any, _: Any, __: Any) -> None:
        context, top = call.context, find_root(call, self.kind, root)
        if top < 0:
            return
        inputs = one_for_each(call, values, len(context.other_group)) if top == call.rank else []
        if inputs and context.between_groups:
            inputs.insert(0, None)
        data = object_data(context, call.name, inputs, 1, ONE)
        data.snapshot, data.senders = call.as_request, (top,)
        _scatter(call, self.kind, data, top)


Gather("Gather", "gather")
Gatherv("Gatherv", "gatherv")
Scatter("Scatter", "scatter")
Scatterv("Scatterv", "scatterv")
ObjectGather("gather", "gatherv")
ObjectScatter("scatter", "scatterv")


# The second round of a scatter whose root could not tell which axis its blocks lie along.
#
# The root has sent them along the likelier axis, with the flag CONFIRM. Each rank replies whether
# that gave its shape, and if not, what its shape is. The root sends those ranks their blocks again.


def _load(
    call: Call,
    data: BlockData,
    sources: Iterable[tuple[int, int]],
    destinations: Iterable[tuple[int, int]],
) -> None:
    """End the round, which has at most one short block left to copy, and begin the next."""
    for _ in call.executor.data.end() or ():
        pass
    call.executor.load(Schedule(direct(sources, destinations), 0, False), data)


def _reply_if_asked(call: Call) -> None:
    if isinstance(call.executor.data, ScatterData):
        equal: ScatterData = call.executor.data
        if equal.layout & CONFIRM:
            _reply(call, equal.root, equal.whole, equal.own, equal.layout, equal.shape)
        return
    assert isinstance(call.executor.data, BlockData)
    data: BlockData = call.executor.data
    if data.found_layout & CONFIRM:
        assert data.senders is not None
        root, target = data.senders[0], data.target.buffer
        _reply(call, root, target, data.own_shape, data.found_layout, data.found_shape)


def _reply(call: Call, root: int, target: Buffer, own: int, layout: int, shape: int) -> None:
    """A block of this layout and shape has come in the first round."""
    in_memory_order = own == FLAT and not layout & STRIDED
    accepted = not target.size or in_memory_order or has_shape(target, own, shape)
    data, reply = (
        block_data(call.context, call.name),
        [np.array([ACCEPTED if accepted else own]), BYTE],
    )
    read_single(call, data.source, reply, False)
    data.send_whole(reply)
    if not accepted:
        data.target.split(target, 1)
    data.ready([root])
    data.own_shape = own
    _load(call, data, [] if accepted else [(root, 0)], [(root, 0)])


def _blocks_again(plan: Plan, call: Call, sendbuf: Any) -> BlockData:
    data = block_data(call.context, call.name)
    _read_at_root(call, plan, data.source, sendbuf, False)
    return data


def _await_replies(again: BlockData, call: Call) -> None:
    """The root's part. ``again`` has the blocks that it may have to send again."""
    members = _members(call, call.rank)
    others = [(rank, index) for index, rank in enumerate(members) if rank != call.rank]
    replies = np.full(len(members), ACCEPTED)
    data = block_data(call.context, call.name)
    data.target.read_equal([replies, BYTE], len(members), True)
    data.ready(members)
    call.next_round = partial(_send_again, again, others, replies)
    _load(call, data, others, [])


def _send_again(data: BlockData, others: list[Any], replies: Any, call: Call) -> None:
    axes, strided = axes_of(data.source), set()
    assert axes is not None
    for _, index in others:
        count, code = data.source.count(index), replies[index]
        if count:
            axis = axes.guess() if code == ACCEPTED else axes.axis_for(count, code)
            strided.add(axes.is_strided(axis))
    if len(strided) > 1:
        raise shape_mismatch(call.name, call.rank)
    axis = ~axes.slowest if True in strided else axes.run_axis()
    data.ready([])
    data.send_along(axes, axis, axes.flags(axis, True))
    _load(call, data, [], [(rank, index) for rank, index in others if replies[index] != ACCEPTED])
