"""Reduce-scatter algorithms. INPUT has ``length`` items, of which rank r gets ``counts[r]``.

INPUT and OUTPUT are apart.
"""

from itertools import accumulate

from aiompi.collectives.algorithms.scatter import descend
from aiompi.collectives.algorithms.shapes import Cube, Hosts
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


def edges_of(problem: Problem) -> list[int]:
    """Where each rank's share starts, and where the last one ends."""
    return list(accumulate(problem.counts, initial=0))


def direct(problem: Problem) -> Steps:
    """Each rank sends every other its share at once, and folds what it gets in rank order."""
    rank, size, edges = problem.rank, problem.size, edges_of(problem)
    shares = [Segment(INPUT, edges[each], problem.counts[each]) for each in range(size)]
    result = Segment(OUTPUT, 0, problem.counts[rank])
    operands = [Segment(SCRATCH, each * result.length, result.length) for each in range(size)]
    operands[rank] = shares[rank]
    for other in (*range(rank + 1, size), *range(rank)):
        yield from (send(other, shares[other]), receive(other, operands[other]))
    yield WAIT
    for other in range(1, size):
        yield reduce(result, operands[0] if other == 1 else result, operands[other])
    if size == 1:
        yield copy(result, operands[0])


def recursive_halving(problem: Problem) -> Steps:
    """Partners at halving distances each give away half of what they hold. Commutative only."""
    rank, cube, edges = problem.rank, Cube(problem.rank, problem.size), edges_of(problem)
    current, work = Segment(INPUT, 0, problem.length), Segment(SCRATCH, 0, problem.length)
    result = Segment(OUTPUT, 0, problem.counts[rank])

    def places(first: int, count: int) -> tuple[int, int]:
        start = edges[cube.first_rank(first)]
        return start, edges[cube.first_rank(first + count)] - start

    if cube.mate is not None:
        if not cube.acts:
            yield from (send(cube.mate, current), receive(cube.mate, result))
            return
        yield from (receive(cube.mate, work), WAIT, reduce(work, work, current))
        current = work
    for dimension in reversed(range(cube.dimensions)):
        partner, _ = cube.across(dimension)
        count = 1 << dimension
        kept, given = places(cube.place & -count, count), places(cube.place & -count ^ count, count)
        theirs = Segment(SCRATCH, problem.length, kept[1])
        yield from (receive(partner, theirs), send(partner, current.part(*given)), WAIT)
        yield reduce(work.part(*kept), current.part(*kept), theirs)
        current = work
    if cube.mate is not None:
        yield send(cube.mate, current.part(edges[cube.mate], problem.counts[cube.mate]))
    yield copy(result, current.part(edges[rank], result.length))


def pairwise(problem: Problem) -> Steps:
    """Each rank sends every other its share, a segment at a time, and folds what it gets."""
    rank, size, edges = problem.rank, problem.size, edges_of(problem)
    for start, length in segments(max(problem.counts), problem.segment):

        def share(owner: int, start: int = start, length: int = length) -> Segment:
            skipped = min(start, problem.counts[owner])
            return Segment(
                INPUT, edges[owner] + skipped, min(length, problem.counts[owner] - skipped)
            )

        # The ranks below come first, nearest first; then those above, farthest first.
        below = share(rank)
        result = Segment(OUTPUT, below.start - edges[rank], below.length)
        theirs = Segment(SCRATCH, 0, below.length)
        above = theirs.part(below.length, below.length)
        for distance in range(1, size):
            source, destination = (rank - distance) % size, (rank + distance) % size
            yield receive(source, above if source == size - 1 else theirs)
            yield from (send(destination, share(destination)), WAIT)
            if source < rank:
                yield reduce(result, theirs, below)
                below = result
            elif source < size - 1:
                yield reduce(above, theirs, above)
        if rank < size - 1:
            yield reduce(result, below, above)
        elif below != result:
            yield copy(result, below)


def binomial(problem: Problem) -> Steps:
    """A reduction to rank 0, and a scatter from there."""
    rooted, everyone = problem._replace(root=0, hosts=()), range(problem.size)
    total = Segment(SCRATCH, 0, problem.length)
    yield from placed(problem.solve("reduce", rooted), everyone, result=total, scratch=total.length)
    yield from placed(descend(rooted, edges_of(problem).__getitem__), everyone, source=total)


def two_level(problem: Problem) -> Steps:
    """Each host reduces to a leader, the leaders combine, and each shares out to its own."""
    hosts, edges = Hosts(problem, 0), edges_of(problem)
    for start, length in problem.stretches():
        source, total = Segment(INPUT, start, length), Segment(SCRATCH, 0, length)
        steps = problem.solve("reduce", hosts.local._replace(length=length))
        yield from placed(steps, hosts.neighbours, source, total, length)
        if hosts.top is not None:
            steps = problem.solve("allreduce", hosts.top._replace(length=length))
            yield from placed(steps, hosts.leaders, total, total, length)
        for rank in [problem.rank] if hosts.top is None else hosts.neighbours:
            first, end = (min(max(start, edge), start + length) for edge in edges[rank : rank + 2])
            share = total.part(first - start, end - first)
            result = Segment(OUTPUT, first - edges[rank] if share.length else 0, share.length)
            if rank != problem.rank:
                yield send(rank, share)
            else:
                yield receive(hosts.leader, result) if hosts.top is None else copy(result, share)
        yield WAIT
