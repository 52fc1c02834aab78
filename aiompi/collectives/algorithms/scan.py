"""Scan algorithms. INPUT and OUTPUT have ``length`` items, and may be the same memory.

An exclusive scan leaves rank 0's OUTPUT alone.
"""

from aiompi.collectives.algorithms.shapes import Hosts
from aiompi.collectives.schedule import (
    INPUT,
    OUTPUT,
    SCRATCH,
    WAIT,
    Problem,
    Segment,
    Steps,
    copy,
    placed,
    receive,
    reduce,
    segments,
    send,
)


def recursive_doubling(problem: Problem) -> Steps:
    """In round k each rank takes the sum of the 2**k ranks before those that it has."""
    rank, size = problem.rank, problem.size
    for start, length in segments(problem.length, problem.segment):
        current, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        theirs = Segment(SCRATCH, 0, length)
        inclusive = theirs.part(length, length) if problem.exclusive else result
        for distance in [1 << bit for bit in range((size - 1).bit_length())]:
            if rank + distance < size:
                yield send(rank + distance, current)
            if rank < distance:
                continue
            if problem.exclusive and distance == 1 and rank == size - 1:  # its input is not needed
                yield from (receive(rank - 1, result), WAIT)
                continue
            yield from (receive(rank - distance, theirs), WAIT)
            if not problem.exclusive or rank + 2 * distance < size:
                yield reduce(inclusive, theirs, current)
                current = inclusive
            if problem.exclusive:
                yield copy(result, theirs) if distance == 1 else reduce(result, theirs, result)
        if rank == 0 and not problem.exclusive:
            yield copy(result, current)
        yield WAIT


def pipeline(problem: Problem) -> Steps:
    """Along the ranks, a segment at a time. Each rank combines each item once."""
    rank, last = problem.rank, problem.size - 1
    for start, length in segments(problem.length, problem.segment):
        current, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        theirs = Segment(SCRATCH, 0, length)
        inclusive = theirs.part(length, length) if problem.exclusive else result
        if problem.exclusive and rank == last > 0:
            yield from (receive(rank - 1, result), WAIT)
            continue
        if rank > 0:
            yield from (receive(rank - 1, theirs), WAIT, reduce(inclusive, theirs, current))
            current = inclusive
        if rank < last:
            yield send(rank + 1, current)
        if (rank > 0) == problem.exclusive:
            yield copy(result, theirs if problem.exclusive else current)
        if rank == 0:
            yield WAIT  # the others wait for their next segment


def two_level(problem: Problem) -> Steps:
    """Each host scans its own. Its last rank gets the sum of the hosts before, and tells the rest.

    The ranks of each host must be consecutive.
    """
    rank, hosts = problem.rank, Hosts(problem, 0)
    lasts, neighbours = [group[-1] for group in hosts.groups], hosts.neighbours
    for start, length in segments(problem.length, problem.segment):
        source, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        total, before = Segment(SCRATCH, 0, length), Segment(SCRATCH, length, length)
        local = problem.among(neighbours, neighbours[-1])._replace(length=length)
        if rank in lasts and problem.exclusive:
            yield copy(total, source)
        yield from placed(problem.solve("scan", local), neighbours, source, result, 2 * length)
        if rank in lasts:
            if problem.exclusive and len(neighbours) > 1:
                yield reduce(total, result, total)
            top = problem.among(lasts, rank)._replace(length=length, exclusive=True)
            ours = total if problem.exclusive else result
            yield from placed(problem.solve("scan", top), lasts, ours, before, 2 * length)
        if hosts.index > 0:
            yield from placed(problem.solve("bcast", local), neighbours, before, before)
            first = problem.exclusive and rank == neighbours[0]
            yield copy(result, before) if first else reduce(result, before, result)
