"""The plans of gathers and scatters.

Between two groups the root takes part as one more rank, the first, whose own item is empty.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from aiompi.collectives.algorithms.alltoall import direct
from aiompi.collectives.axes import CONFIRM, FLAT, STRIDED, has_shape, shape_mismatch, spec_shape
from aiompi.collectives.blocks import BlockData, axes_of, blocks_along, flat_blocks, one_block
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST, NONE, ONE, Data
from aiompi.collectives.equal_blocks import GatherData, ScatterData
from aiompi.collectives.fingerprint import KIND, NO_OP
from aiompi.collectives.items import ItemData, ObjectData
from aiompi.collectives.plans.alltoall import check_own_block, parse_blocks
from aiompi.collectives.plans.arguments import find_root, is_in_place, one_for_each, read
from aiompi.collectives.schedule import Schedule
from aiompi.collectives.schedule_cache import ScheduleKey, participants
from aiompi.datatypes.block_specs import (
    NO_BLOCKS,
    BufferBlocks,
    read_equal,
    read_single,
    read_vector,
    single,
)
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.elements import UNTYPED
from aiompi.datatypes.predefined import BYTE

ACCEPTED = -1
"""The reply of a rank whose block had its shape."""


def gather_equal(call: Call, sendbuf: Any, recvbuf: Any, root: Any) -> None:
    """``Gather(sendbuf, recvbuf, root)``."""
    context, kind = call.context, KIND["Gather"]
    if context.between_groups:
        gather_blocks(call, sendbuf, recvbuf, root, kind)
        return
    top = find_root(call, kind, root)
    if top != call.rank:
        source = context.parse(call.name, sendbuf, False)
        data, length = GatherData(call, source, NOTHING), source.size
        data.for_sender(spec_shape(sendbuf, source))
    else:
        target = parse_blocks(call, recvbuf, True)
        length = target.size // context.size
        source = target if is_in_place(call, sendbuf) else context.parse(call.name, sendbuf, False)
        data = GatherData(call, source, target)
        data.element = target.element
        if source is target:
            data.input_start = top * length
        else:
            check_own_block(call, source.size, source.element, length, target.element)
            data.snapshot = source.overlaps(target)
        if target.shape:
            data.for_root(context.size, spec_shape(sendbuf, source))
    call.run(kind, "gather", data, top, NO_OP, length, 1, True)


def scatter_equal(call: Call, sendbuf: Any, recvbuf: Any, root: Any) -> None:
    """``Scatter(sendbuf, recvbuf, root)``."""
    context, kind = call.context, KIND["Scatter"]
    if context.between_groups:
        scatter_blocks(call, sendbuf, recvbuf, root, kind)
        return
    top = find_root(call, kind, root)
    if top != call.rank:
        target = context.parse(call.name, recvbuf, True)
        data, length = ScatterData(call, NOTHING, target), target.size
        own = spec_shape(recvbuf, target)
        data.for_receiver(own, partial(reply_later, call, top, target, own))
    else:
        source = parse_blocks(call, sendbuf, False)
        length, in_place = source.size // context.size, is_in_place(call, recvbuf)
        target = NOTHING if in_place else context.parse(call.name, recvbuf, True)
        data = ScatterData(call, source, target)
        data.in_place, data.snapshot = in_place, source.overlaps(target)
        if not in_place:
            check_own_block(call, length, source.element, target.size, target.element)
        if source.shape:
            data.for_root(context.size, -1 if in_place else spec_shape(recvbuf, target))
        if data.layout & CONFIRM:
            await_replies(call, data, read_equal(source.array, context.size, False))
    call.run(kind, "scatter", data, top, NO_OP, length, 1, True)


def _run(call: Call, kind: int, data: ItemData, top: int, gathers: bool) -> None:
    order = ScheduleKey("gatherv" if gathers else "scatterv", top, 1, 0, varying=True)
    schedule = call.table.schedules.find(order)
    if schedule.bundled:
        members = participants(call.context, top)
        data.sources, data.destinations = (members, [top]) if gathers else ([top], members)
        run_first(call, lambda: call.load(data.announced(), data))
    call.begin(kind, schedule, data, top, NO_OP, 0)


def _all_blocks(call: Call, kind: int, spec: Any, writable: bool) -> BufferBlocks:
    reader = read_equal if kind in (KIND["Gather"], KIND["Scatter"]) else read_vector
    return read(call, reader, spec, len(call.context.other_group), writable)


def _with_root(call: Call, vector: BufferBlocks) -> BufferBlocks:
    """``vector``, with an empty first block if the root is of another group."""
    if not call.context.between_groups:
        return vector
    starts = None if vector.starts is None else [0, *vector.starts]
    return vector._replace(blocks=[NOTHING.window(0, 0, UNTYPED), *vector.blocks], starts=starts)


def gather_blocks(
    call: Call, sendbuf: Any, recvbuf: Any, root: Any, kind: int = KIND["Gatherv"]
) -> None:
    """``Gatherv(sendbuf, recvbuf, root)``."""
    context, top = call.context, find_root(call, kind, root)
    if top < 0:
        return
    at_root = top == call.rank
    in_place = at_root and (context.between_groups or is_in_place(call, sendbuf))
    source = NO_BLOCKS if in_place else read(call, read_single, sendbuf, False)
    target = _with_root(call, _all_blocks(call, kind, recvbuf, True)) if at_root else NO_BLOCKS
    senders: Sequence[int] = participants(context, top)
    blocks = [] if in_place else one_block(source, sendbuf)
    data = BlockData(context, call.name, source, blocks, target, senders)
    if in_place:
        data.keep_in_place(senders.index(top), False)
    _run(call, kind, data, top, True)


def scatter_blocks(
    call: Call, sendbuf: Any, recvbuf: Any, root: Any, kind: int = KIND["Scatterv"]
) -> None:
    """``Scatterv(sendbuf, recvbuf, root)``."""
    context, top = call.context, find_root(call, kind, root)
    if top < 0:
        return
    at_root = top == call.rank
    in_place = at_root and (context.between_groups or is_in_place(call, recvbuf))
    given = _all_blocks(call, kind, sendbuf, False) if at_root else NO_BLOCKS
    source = _with_root(call, given) if at_root else NO_BLOCKS
    target = NO_BLOCKS if in_place else read(call, read_single, recvbuf, True)
    own = -1 if in_place else spec_shape(recvbuf, target.buffer)
    axes, layout = axes_of(source), 0
    if axes is None:
        blocks = flat_blocks(source)
    else:
        axis, layout = axes.for_scatter(0 if in_place else axes.counts[top], own)
        blocks = blocks_along(source, axes, axis, layout)
    data = BlockData(context, call.name, source, blocks, target, [top])
    data.own_shape = own
    if not at_root:
        data.confirm = partial(reply_later, call, top, target.buffer, own)
    elif layout & CONFIRM:
        await_replies(call, data, given)
    _run(call, kind, data, top, False)


def gather_objects(call: Call, value: Any, root: Any) -> None:
    """``gather(sendobj, root)``."""
    context, top = call.context, find_root(call, KIND["gather"], root)
    if top < 0:
        return
    if top != call.rank:
        data = ObjectData(context, call.name, [value], 0, NONE)
    elif context.between_groups:
        data = ObjectData(context, call.name, [None], len(context.other_group) + 1, LIST)
        call.make_result = lambda values: values[1:]
    else:
        data = ObjectData(context, call.name, [value], context.size, LIST)
    data.snapshot, data.senders = call.as_request, participants(context, top)
    _run(call, KIND["gather"], data, top, True)


def scatter_objects(call: Call, values: Any, root: Any) -> None:
    """``scatter(sendobj, root)``."""
    context, top = call.context, find_root(call, KIND["scatter"], root)
    if top < 0:
        return
    inputs = one_for_each(call, values, len(context.other_group)) if top == call.rank else []
    if inputs and context.between_groups:
        inputs.insert(0, None)
    data = ObjectData(context, call.name, inputs, 1, ONE)
    data.snapshot, data.senders = call.as_request, [top]
    _run(call, KIND["scatter"], data, top, False)


# The second round of a scatter whose root could not tell which axis its blocks lie along.
#
# The root has sent them along the likelier axis, with the flag CONFIRM. Each rank replies whether
# that gave its shape, and if not, what its shape is. The root sends those ranks their blocks again.


def run_first(call: Call, next_round: Callable[[], None]) -> None:
    """Put ``next_round`` before the one that the call has."""
    later = call.next_round

    def both() -> None:
        call.next_round = later
        next_round()

    call.next_round = next_round if later is None else both


def _load(
    call: Call,
    data: BlockData,
    sources: Iterable[tuple[int, int]],
    destinations: Iterable[tuple[int, int]],
) -> None:
    call.load(Schedule(direct(sources, destinations), 0, False), data)


def _finish(data: Data) -> None:
    """End the first round, which has at most one short block left to copy."""
    for _ in data.end() or ():
        pass


def reply_later(
    call: Call, root: int, target: Buffer, own: int, first: Data, layout: int, shape: int
) -> None:
    """Reply when the first round is over. A block of this layout and shape has come in it."""
    in_memory_order = own == FLAT and not layout & STRIDED
    accepted = not target.size or in_memory_order or has_shape(target, own, shape)

    def reply() -> None:
        _finish(first)
        source = read_single([np.array([ACCEPTED if accepted else own]), BYTE], False)
        room = NO_BLOCKS if accepted else single(target)
        data = BlockData(call.context, call.name, source, source.blocks, room, [root])
        data.own_shape = own
        _load(call, data, [] if accepted else [(root, 0)], [(root, 0)])

    earlier, call.next_round = call.next_round, reply
    if earlier is not None:
        run_first(call, earlier)


def await_replies(call: Call, first: Data, source: BufferBlocks) -> None:
    """The root's part. ``source`` has a block for each rank that it scatters to."""
    context, axes, ranks = call.context, axes_of(source), call.context.other_group
    assert axes is not None
    others = [(rank, index) for index, rank in enumerate(ranks) if rank != call.rank]
    replies = np.full(len(ranks), ACCEPTED)

    def receive() -> None:
        _finish(first)
        room = read_equal([replies, BYTE], len(ranks), True)
        call.next_round = send_again
        _load(call, BlockData(context, call.name, NO_BLOCKS, [], room, ranks), others, [])

    def send_again() -> None:
        codes = {index: int(replies[index]) for _, index in others if axes.counts[index]}
        wanted = {
            axes.is_strided(axes.guess() if code == ACCEPTED else axes.axis_for(count, code))
            for count, code in zip((axes.counts[i] for i in codes), codes.values(), strict=True)
        }
        if len(wanted) > 1:
            raise shape_mismatch(call.name, call.rank)
        axis = ~axes.slowest if True in wanted else axes.run_axis()
        blocks = blocks_along(source, axes, axis, axes.flags(axis, True))
        again = [(rank, index) for rank, index in others if replies[index] != ACCEPTED]
        _load(call, BlockData(context, call.name, source, blocks, NO_BLOCKS, []), [], again)

    call.next_round = receive
