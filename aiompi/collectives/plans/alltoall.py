"""The plans of allgathers and all-to-alls: among all ranks, between groups, and with neighbours."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from aiompi.collectives.algorithms import alltoall
from aiompi.collectives.axes import spec_shape
from aiompi.collectives.blocks import BlockData, blocks_to_exchange, one_block
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST
from aiompi.collectives.equal_blocks import ExchangeData
from aiompi.collectives.fingerprint import KIND, NO_OP, pair_mismatch
from aiompi.collectives.items import ItemData, ObjectData
from aiompi.collectives.plans.arguments import is_in_place, one_for_each, read
from aiompi.collectives.schedule import INPUT, Schedule
from aiompi.collectives.schedule_cache import ScheduleKey
from aiompi.core.constants import PROC_NULL
from aiompi.datatypes.block_specs import (
    NO_BLOCKS,
    BlockSignature,
    read_blocks,
    read_equal,
    read_mixed,
    read_single,
    read_vector,
)
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import compatible

READERS = {"": read_equal, "v": read_vector, "w": read_mixed}


class Partners(NamedTuple):
    """Whom a rank hears from and sends to, in the order of its blocks."""

    sources: Sequence[int]
    destinations: Sequence[int]
    cartesian: bool = False


def parse_blocks(call: Call, spec: Any, writable: bool) -> Buffer:
    """A buffer with an equal block for each rank. Only a bare array avoids `read_blocks`."""
    size = call.context.size
    if not isinstance(spec, list) and not isinstance(spec, tuple):
        buffer = call.context.parse(call.name, spec, writable)
        if buffer.size // max(1, buffer.datatype._size) % size == 0:
            return buffer
    return read(call, read_blocks, spec, size, writable)


def check_own_block(call: Call, sent: int, element: int, expected: int, wanted: int) -> None:
    """Refuse a block that a rank sends to itself, unless it has the size and type it expects."""
    if sent != expected or (sent and element != wanted and not compatible(element, wanted)):
        blocks = BlockSignature(sent, element), BlockSignature(expected, wanted)
        raise pair_mismatch(call.name, call.rank, blocks[0], call.rank, blocks[1])


def _other_group(call: Call) -> Partners:
    return Partners(call.context.other_group, call.context.other_group)


def _run_direct(call: Call, kind: str, data: ItemData, partners: Partners) -> None:
    def make() -> Schedule:
        order: Sequence[int] = range(len(partners.sources))
        if partners.cartesian:
            # Both neighbours in a dimension may be one rank: what it sends down comes from above.
            order = [index ^ 1 for index in order]
        sources = [(partners.sources[index], index) for index in order]
        destinations = [(rank, index) for index, rank in enumerate(partners.destinations)]
        real = (
            [pair for pair in pairs if pair[0] != PROC_NULL] for pairs in (sources, destinations)
        )
        return Schedule(alltoall.direct(*real), 0, False)

    if "gather" in kind:
        data.regions[INPUT] *= len(partners.destinations)
    call.begin(KIND[kind], call.table.schedules.remember("direct", make), data, -1, NO_OP, 0)


def with_partners(call: Call, kind: str, sendbuf: Any, recvbuf: Any, partners: Partners) -> None:
    """Any allgather or all-to-all of buffers, by its ``kind``, straight with ``partners``."""
    reader = READERS[kind[-1] if kind[-1] in READERS else ""]
    target = read(call, reader, recvbuf, len(partners.sources), True)
    if "gather" in kind:
        source = read(call, read_single, sendbuf, False)
        blocks = one_block(source, sendbuf)
    else:
        source = read(call, reader, sendbuf, len(partners.destinations), False)
        blocks = blocks_to_exchange(source, target, False)
    data = BlockData(call.context, call.name, source, blocks, target, partners.sources)
    _run_direct(call, kind, data, partners)


def objects_with_partners(call: Call, kind: str, value: Any, partners: Partners) -> None:
    """An allgather or all-to-all of objects, by its ``kind``, straight with ``partners``."""
    inputs = [value] if "gather" in kind else one_for_each(call, value, len(partners.destinations))
    data = ObjectData(call.context, call.name, inputs, len(partners.sources), LIST)
    data.snapshot = call.as_request
    _run_direct(call, kind, data, partners)


def allgather_equal(call: Call, sendbuf: Any, recvbuf: Any) -> None:
    """``Allgather(sendbuf, recvbuf)``."""
    context = call.context
    if context.between_groups:
        with_partners(call, "Allgather", sendbuf, recvbuf, _other_group(call))
        return
    target = parse_blocks(call, recvbuf, True)
    length = target.size // context.size
    source = target if is_in_place(call, sendbuf) else context.parse(call.name, sendbuf, False)
    data = ExchangeData(call, source, target)
    data.element = target.element
    if source is target:
        data.input_start = call.rank * length
    else:
        check_own_block(call, source.size, source.element, length, target.element)
        data.snapshot = source.overlaps(target)
    if source.shape or target.shape:
        data.for_allgather(context.size, spec_shape(sendbuf, source))
    call.run(KIND["Allgather"], "allgather", data, -1, NO_OP, length, 1, True)


def allgather_blocks(call: Call, sendbuf: Any, recvbuf: Any) -> None:
    """``Allgatherv(sendbuf, recvbuf)``."""
    context = call.context
    if context.between_groups:
        with_partners(call, "Allgatherv", sendbuf, recvbuf, _other_group(call))
        return
    in_place = is_in_place(call, sendbuf)
    source = NO_BLOCKS if in_place else read(call, read_single, sendbuf, False)
    target = read(call, read_vector, recvbuf, context.size, True)
    blocks = [] if in_place else one_block(source, sendbuf)
    data = BlockData(context, call.name, source, blocks, target, context.own_group)
    data.element = target.buffer.element
    if in_place:
        data.keep_in_place(call.rank, True)
    else:
        block, place = blocks[0], target.blocks[call.rank]
        check_own_block(call, block.size, block.element, place.size, place.element)
        if not block.size:  # an empty array may have any dtype
            block.element = place.element
    total = sum(block.size for block in target.blocks)
    average = 1 << (total // context.size).bit_length() >> 1  # rounded, for the cache's sake
    schedule = call.table.schedules.find(ScheduleKey("allgatherv", -1, 1, average, varying=True))
    call.begin(KIND["Allgatherv"], schedule, data, -1, NO_OP, total)


def alltoall_equal(call: Call, sendbuf: Any, recvbuf: Any) -> None:
    """``Alltoall(sendbuf, recvbuf)``."""
    context = call.context
    if context.between_groups:
        with_partners(call, "Alltoall", sendbuf, recvbuf, _other_group(call))
        return
    size = context.size
    source = target = parse_blocks(call, recvbuf, True)
    length = target.size // size
    if not is_in_place(call, sendbuf):
        source = parse_blocks(call, sendbuf, False)
        check_own_block(call, source.size // size, source.element, length, target.element)
    data = ExchangeData(call, source, target)
    data.in_place, data.snapshot = False, source is target or source.overlaps(target)
    if source.shape or target.shape:
        data.for_alltoall(size)
    call.run(KIND["Alltoall"], "alltoall", data, -1, NO_OP, length, 1, True)


def alltoall_blocks(call: Call, kind: str, sendbuf: Any, recvbuf: Any) -> None:
    """``Alltoallv`` or ``Alltoallw``, by ``kind``."""
    context, reader = call.context, READERS[kind[-1]]
    if context.between_groups:
        with_partners(call, kind, sendbuf, recvbuf, _other_group(call))
        return
    source = target = read(call, reader, recvbuf, context.size, True)
    if not is_in_place(call, sendbuf):
        source = read(call, reader, sendbuf, context.size, False)
    blocks = blocks_to_exchange(source, target, True)
    data = BlockData(context, call.name, source, blocks, target, context.own_group)
    call.run(KIND[kind], "alltoallv", data, -1, NO_OP, 1, 0, True)


def exchange_objects(call: Call, kind: str, value: Any) -> None:
    """``allgather`` or ``alltoall``, by ``kind``."""
    context = call.context
    if context.between_groups:
        objects_with_partners(call, kind, value, _other_group(call))
        return
    inputs = [value] if kind == "allgather" else one_for_each(call, value, context.size)
    data = ObjectData(context, call.name, inputs, context.size, LIST)
    data.snapshot, data.senders = call.as_request, context.own_group
    call.run(KIND[kind], f"{kind}v", data, -1, NO_OP, 1, 0, True)
