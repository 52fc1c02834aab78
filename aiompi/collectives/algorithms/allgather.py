"""Allgather algorithms. INPUT has ``length`` items, and OUTPUT as many for each rank."""

from itertools import takewhile

from aiompi.collectives.algorithms.shapes import Hosts, runs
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
    send,
    shares,
)


def _blocks(region: int, first: int, count: int, problem: Problem) -> Segment:
    return Segment(region, first * problem.length, count * problem.length)


def bruck(problem: Problem) -> Steps:
    """Each rank doubles its run of the following ranks' blocks: ceil(log2(size)) rounds."""
    rank, size = problem.rank, problem.size
    yield copy(_blocks(SCRATCH, 0, 1, problem), _blocks(INPUT, 0, 1, problem))
    held = 1
    while held < size:
        count = min(held, size - held)
        yield send((rank - held) % size, _blocks(SCRATCH, 0, count, problem))
        yield receive((rank + held) % size, _blocks(SCRATCH, held, count, problem))
        yield WAIT
        held += count
    rest = size - rank
    yield copy(_blocks(OUTPUT, rank, rest, problem), _blocks(SCRATCH, 0, rest, problem))
    yield copy(_blocks(OUTPUT, 0, rank, problem), _blocks(SCRATCH, rest, rank, problem))


def recursive_doubling(problem: Problem) -> Steps:
    """Partners at doubling distances swap all that they hold, in place. For a power of two."""
    rank = problem.rank
    ours = _blocks(INPUT, 0, 1, problem)
    if problem.size > 1:
        yield from (send(rank ^ 1, ours), receive(rank ^ 1, _blocks(OUTPUT, rank ^ 1, 1, problem)))
    yield from (copy(_blocks(OUTPUT, rank, 1, problem), ours), WAIT)
    held = 2
    while held < problem.size:
        partner = rank ^ held
        yield send(partner, _blocks(OUTPUT, rank & -held, held, problem))
        yield receive(partner, _blocks(OUTPUT, partner & -held, held, problem))
        yield WAIT
        held *= 2


def ring(problem: Problem) -> Steps:
    """Each block travels around a ring: size - 1 rounds, between neighbours only."""
    rank, size = problem.rank, problem.size
    parts, ours = shares(_blocks(OUTPUT, 0, size, problem), size), _blocks(INPUT, 0, 1, problem)
    steps = circulate(rank, [ours if index == rank else part for index, part in enumerate(parts)])
    yield from takewhile(lambda step: step is not WAIT, steps)
    yield from (copy(parts[rank], ours), WAIT)  # while the first block is on its way
    yield from steps


def circulate(rank: int, parts: list[Segment], complete: int = -1) -> Steps:
    """Rank r has ``parts[r]``; pass them on until all have all. Rank ``complete`` needs none."""
    size = len(parts)
    after, before = (rank + 1) % size, (rank - 1) % size
    for turn in range(size - 1):
        if rank != complete:
            yield receive(before, parts[(before - turn) % size])
        if after != complete:
            yield send(after, parts[(rank - turn) % size])
        yield WAIT


def gather_broadcast(problem: Problem) -> Steps:
    """A gather to rank 0, and a broadcast from there: the fewest messages in all."""
    rooted, everyone = problem._replace(root=0), range(problem.size)
    yield from placed(problem.solve("gather", rooted), everyone)
    whole = rooted._replace(length=problem.size * problem.length)
    yield from placed(problem.solve("bcast", whole), everyone)


def two_level(problem: Problem) -> Steps:
    """To one rank on each host, among those as in `bruck`, and from each to its neighbours."""
    hosts, everyone = Hosts(problem, 0), range(problem.size)
    ours = _blocks(INPUT, 0, 1, problem)
    if hosts.top is None:
        yield send(hosts.leader, ours)
    else:
        for rank in hosts.neighbours:
            place = _blocks(OUTPUT, rank, 1, problem)
            yield copy(place, ours) if rank == problem.rank else receive(rank, place)
        held, index, size = 1, hosts.index, hosts.top.size
        while held < size:
            yield WAIT
            count = min(held, size - held)
            for run in runs(hosts.ranks(index, count), everyone):
                yield send(hosts.leaders[(index - held) % size], _blocks(OUTPUT, *run, problem))
            for run in runs(hosts.ranks(index + held, count), everyone):
                yield receive(hosts.leaders[(index + held) % size], _blocks(OUTPUT, *run, problem))
            held += count
    yield WAIT
    whole = hosts.local._replace(length=problem.size * problem.length)
    yield from placed(problem.solve("bcast", whole), hosts.neighbours)
