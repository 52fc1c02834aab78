"""What the plans of gathers, scatters and all-to-alls share: reading and running their blocks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aiompi.collectives.call import Call
from aiompi.collectives.fingerprint import NO_OP, BlockSignature, pair_mismatch
from aiompi.collectives.items import ItemData
from aiompi.collectives.plans.base import Plan, name_call, parse
from aiompi.collectives.schedule import Schedule
from aiompi.datatypes.block_specs import BufferBlocks, decode_equal, parse_equal
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.elements import compatible
from aiompi.errors import MPIError


def parse_blocks(call: Call, memory: Buffer, spec: Any, number: int, writable: bool) -> Buffer:
    """`parse` for a buffer of ``number`` equal blocks."""
    buffer = decode_equal(memory, spec, number, writable)
    if buffer is not None:
        return buffer
    try:
        return parse_equal(spec, number, writable)
    except MPIError as error:
        name_call(call, error)
        raise


def read_single(call: Call, blocks: BufferBlocks, spec: Any, writable: bool) -> None:
    """Have ``blocks`` be an ordinary buffer spec, as one block."""
    blocks.split(parse(call, blocks.memory, spec, writable), 1)


def read_blocks(
    call: Call, plan: Plan, blocks: BufferBlocks, spec: Any, number: int, writable: bool
) -> None:
    """Have ``blocks`` be the ``number`` blocks of a spec, in the form of ``plan``."""
    try:
        if plan.form == "v":
            blocks.read_vector(spec, number, writable)
        elif plan.form == "w":
            blocks.read_mixed(spec, number, writable)
        else:
            blocks.read_equal(spec, number, writable)
    except MPIError as error:
        name_call(call, error)
        raise


def check_own_block(call: Call, sent: int, element: int, expected: int, wanted: int) -> None:
    """Refuse a block that a rank sends to itself, unless it has the size and type it expects."""
    if sent != expected or (sent and element != wanted and not compatible(element, wanted)):
        blocks = BlockSignature(sent, element), BlockSignature(expected, wanted)
        raise pair_mismatch(call.name, call.rank, blocks[0], call.rank, blocks[1])


def run_items(
    call: Call,
    kind: int,
    schedule: Schedule,
    data: ItemData,
    root: int,
    destinations: Sequence[int],
) -> None:
    """Begin a call in which each item of INPUT is for one rank. Long ones are not bundled."""
    if schedule.bundled:
        data.destinations = destinations
        run_first(call, _send_announced)
    call.begin(kind, schedule, data, root, NO_OP, 0)


def _send_announced(call: Call) -> None:
    assert isinstance(call.executor.data, ItemData)
    data: ItemData = call.executor.data
    call.executor.load(data.announced(), data)


def run_first(call: Call, next_round: Callable[[Call], None]) -> None:
    """Put ``next_round`` before the one that the call has."""
    later = call.next_round
    call.next_round = next_round if later is None else partial(_run_before, next_round, later)


def _run_before(first: Callable[[Call], None], later: Callable[[Call], None], call: Call) -> None:
    call.next_round = later
    first(call)
