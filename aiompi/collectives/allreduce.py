"""Allreduce algorithms. INPUT and OUTPUT have ``length`` items, and may be the same memory.

Every item is combined by the same operations in the same order on every rank, or on one rank
alone, so floating-point results have the same bits everywhere.
"""

from aiompi.collectives.steps import (
    INPUT,
    OUTPUT,
    SCRATCH,
    WAIT,
    Block,
    Problem,
    Steps,
    copy,
    receive,
    reduce,
    segments,
    send,
    share,
)


def recursive_doubling(problem: Problem) -> Steps:
    """Partners at doubling distances swap and combine everything, in rank order."""
    for start, length in segments(problem.length, problem.segment):
        yield from _double(problem, Block(INPUT, start, length), Block(OUTPUT, start, length))


def _double(problem: Problem, current: Block, result: Block) -> Steps:
    rank = problem.rank
    theirs = Block(SCRATCH, 0, result.length)
    power = 1 << problem.size.bit_length() - 1
    # The first ranks pair up, so that a power of two remains.
    extra = problem.size - power
    paired = rank < 2 * extra
    if paired and rank % 2 == 0:
        yield from (send(rank + 1, current), WAIT, receive(rank + 1, result), WAIT)
        return
    if paired:
        yield from (receive(rank - 1, theirs), WAIT, reduce(result, theirs, current))
        current = result
    place = rank // 2 if paired else rank - extra
    for bit in range(power.bit_length() - 1):
        other = place ^ 1 << bit
        partner = 2 * other + 1 if other < extra else other + extra
        yield from (send(partner, current), receive(partner, theirs), WAIT)
        yield reduce(result, theirs, current) if other < place else reduce(result, current, theirs)
        current = result
    if current != result:
        yield copy(result, current)
    if paired:
        yield send(rank - 1, result)


def ring(problem: Problem) -> Steps:
    """A reduce-scatter and an allgather around a ring, a stretch at a time. Commutative only."""
    rank, size = problem.rank, problem.size
    after, before = (rank + 1) % size, (rank - 1) % size
    for start, length in segments(problem.length, problem.segment * size):
        source, result = Block(INPUT, start, length), Block(OUTPUT, start, length)
        if size == 1:
            yield copy(result, source)
        for turn in range(size - 1):
            going = share(length, size, (rank - turn) % size)
            coming = share(length, size, (rank - turn - 1) % size)
            theirs = Block(SCRATCH, 0, coming[1])
            yield receive(before, theirs)
            yield send(after, (result if turn else source).part(*going))
            yield WAIT
            yield reduce(result.part(*coming), theirs, source.part(*coming))
        for turn in range(size - 1):
            yield receive(before, result.part(*share(length, size, (rank - turn) % size)))
            yield send(after, result.part(*share(length, size, (rank + 1 - turn) % size)))
            yield WAIT
