"""All-to-all algorithms. INPUT and OUTPUT have ``length`` items for each rank, and are apart."""

from collections.abc import Iterable
from itertools import product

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
    receive,
    send,
)

WINDOW = 8
"""How many partners `pairwise` deals with at a time."""


def pairwise(problem: Problem) -> Steps:
    """In turn k each rank sends to the one k ahead, and receives from the one k behind."""
    rank, size, length = problem.rank, problem.size, problem.length
    for distance in range(1, size):
        source, destination = (rank - distance) % size, (rank + distance) % size
        yield receive(source, Segment(OUTPUT, source * length, length))
        yield send(destination, Segment(INPUT, destination * length, length))
        if distance % WINDOW == 0:
            yield WAIT
    yield copy(Segment(OUTPUT, rank * length, length), Segment(INPUT, rank * length, length))


def bruck(problem: Problem) -> Steps:
    """A block hops by the powers of two that make up its distance: ceil(log2(size)) rounds."""
    rank, size, length = problem.rank, problem.size, problem.length

    def blocks(region: int, first: int, count: int) -> Segment:
        return Segment(region, first * length, count * length)

    # SCRATCH holds the blocks by their distance, then those that go, then those that come.
    yield copy(blocks(SCRATCH, 0, size - rank), blocks(INPUT, rank, size - rank))
    yield copy(blocks(SCRATCH, size - rank, rank), blocks(INPUT, 0, rank))
    hop = 1
    while hop < size:
        runs = [blocks(SCRATCH, at, min(hop, size - at)) for at in range(hop, size, 2 * hop)]
        going = Segment(SCRATCH, size * length, sum(run.length for run in runs))
        coming = going.part(going.length, going.length)
        for index, run in enumerate(runs):
            yield copy(going.part(index * hop * length, run.length), run)
        yield from (send((rank + hop) % size, going), receive((rank - hop) % size, coming), WAIT)
        for index, run in enumerate(runs):
            yield copy(run, coming.part(index * hop * length, run.length))
        hop *= 2
    for distance in range(size):
        yield copy(blocks(OUTPUT, (rank - distance) % size, 1), blocks(SCRATCH, distance, 1))


def two_level(problem: Problem) -> Steps:
    """Through one rank on each host, so that each pair of hosts exchanges one message."""
    rank, size, length = problem.rank, problem.size, problem.length
    hosts = Hosts(problem, 0)

    def blocks(region: int, first: int, count: int) -> Segment:
        return Segment(region, first * length, count * length)

    if hosts.top is None:
        yield send(hosts.leader, blocks(INPUT, 0, size))
        yield from (receive(hosts.leader, blocks(OUTPUT, 0, size)), WAIT)
        yield copy(blocks(OUTPUT, rank, 1), blocks(INPUT, rank, 1))
        return
    # SCRATCH holds a row of blocks for each neighbour, then those that go, then those that come.
    local = len(hosts.neighbours)
    rows = [blocks(SCRATCH, index * size, size) for index in range(local)]
    for neighbour, row in zip(hosts.neighbours, rows, strict=True):
        yield copy(row, blocks(INPUT, 0, size)) if neighbour == rank else receive(neighbour, row)
    yield WAIT
    at, arrivals = local * size, []
    for leader, group in zip(hosts.leaders, hosts.groups, strict=True):
        going, coming = (blocks(SCRATCH, at + n, local * len(group)) for n in (0, local * size))
        for row, (first, count) in product(rows, runs(group, range(size))):
            yield copy(blocks(SCRATCH, at, count), row.part(first * length, count * length))
            at += count
        if leader != rank:
            yield from (receive(leader, coming), send(leader, going))
        arrivals.append(going if leader == rank else coming)
    yield WAIT
    for group, arrived in zip(hosts.groups, arrivals, strict=True):
        for index, (source, row) in enumerate(product(group, rows)):
            yield copy(row.part(source * length, length), arrived.part(index * length, length))
    for neighbour, row in zip(hosts.neighbours, rows, strict=True):
        yield copy(blocks(OUTPUT, 0, size), row) if neighbour == rank else send(neighbour, row)


def direct(sources: Iterable[tuple[int, int]], destinations: Iterable[tuple[int, int]]) -> Steps:
    """All at once, one item each: for neighbours, and between groups. Pairs are (rank, item)."""
    for rank, item in sources:
        yield receive(rank, Segment(OUTPUT, item, 1))
    for rank, item in destinations:
        yield send(rank, Segment(INPUT, item, 1))
