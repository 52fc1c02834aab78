"""The second round of a scatter whose root could not tell which axis its blocks lie along.

The root has sent them along the likelier axis, with the flag CONFIRM. Each rank replies whether
that gave its shape, and if not, what its shape is. The root sends those ranks their blocks again.
"""

from collections.abc import Callable, Iterable

import numpy as np

from aiompi.collectives.algorithms.alltoall import direct
from aiompi.collectives.axes import FLAT, STRIDED, has_shape, shape_mismatch
from aiompi.collectives.blocks import BlockData, axes_of, blocks_along
from aiompi.collectives.call import Call
from aiompi.collectives.data import Data
from aiompi.collectives.schedule import Schedule
from aiompi.datatypes.block_specs import NO_BLOCKS, BufferBlocks, read_equal, read_single, single
from aiompi.datatypes.buffers import Buffer
from aiompi.datatypes.predefined import BYTE

ACCEPTED = -1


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
