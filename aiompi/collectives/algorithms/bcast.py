"""Broadcast algorithms. OUTPUT has ``length`` items, and at the root it holds the data."""

from aiompi.collectives.algorithms.allgather import circulate
from aiompi.collectives.algorithms.shapes import Branch, Hosts, binomial_tree
from aiompi.collectives.schedule import (
    OUTPUT,
    WAIT,
    Problem,
    Segment,
    Steps,
    placed,
    receive,
    segments,
    send,
    shares,
)


def binomial(problem: Problem) -> Steps:
    """Down a binomial tree, whole: ceil(log2(size)) rounds."""
    parent, _, children = binomial_tree(problem.rank, problem.size, problem.root)
    data = Segment(OUTPUT, 0, problem.length)
    if parent is not None:
        yield receive(parent, data)
        yield WAIT
    for child in children:
        yield send(child.rank, data)


def linear(problem: Problem) -> Steps:
    """Straight from the root to each other rank."""
    data = Segment(OUTPUT, 0, problem.length)
    if problem.rank != problem.root:
        yield receive(problem.root, data)
    else:
        yield from (send(rank, data) for rank in range(problem.size) if rank != problem.root)


def pipeline(problem: Problem) -> Steps:
    """Along a chain, a segment at a time. No rank sends or receives a byte twice."""
    rank, size, root = problem.rank, problem.size, problem.root
    for start, length in segments(problem.length, problem.segment):
        if rank != root:
            yield receive((rank - 1) % size, Segment(OUTPUT, start, length))
        yield WAIT
        if (rank + 1) % size != root:
            yield send((rank + 1) % size, Segment(OUTPUT, start, length))


def scatter_allgather(problem: Problem) -> Steps:
    """Shares go down a binomial tree, and then around a ring."""
    parent, own, children = binomial_tree(problem.rank, problem.size, problem.root)
    parts = shares(Segment(OUTPUT, 0, problem.length), problem.size)

    def parts_of(branch: Branch) -> Segment:
        start, last = parts[branch.first].start, parts[branch.first + branch.span - 1]
        return Segment(OUTPUT, start, last.start + last.length - start)

    if parent is not None:
        yield receive(parent, parts_of(own))
        yield WAIT
    for child in children:
        yield send(child.rank, parts_of(child))
    yield WAIT
    yield from circulate(problem.rank, parts, problem.root)


def two_level(problem: Problem) -> Steps:
    """To one rank on each host, and from there to its neighbours, a stretch at a time."""
    hosts = Hosts(problem, problem.root)
    for start, length in problem.stretches():
        data = Segment(OUTPUT, start, length)
        for level, members in (hosts.top, hosts.leaders), (hosts.local, hosts.neighbours):
            if level is not None:
                steps = problem.solve("bcast", level._replace(length=length))
                yield from placed(steps, members, data, data)
