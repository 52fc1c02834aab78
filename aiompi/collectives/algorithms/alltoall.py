"""All-to-all algorithms. INPUT and OUTPUT have ``length`` items for each rank, and are apart."""

from collections.abc import Iterable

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


def direct(sources: Iterable[tuple[int, int]], destinations: Iterable[tuple[int, int]]) -> Steps:
    """All at once, one item each: for neighbours, and between groups. Pairs are (rank, item)."""
    for rank, item in sources:
        yield receive(rank, Segment(OUTPUT, item, 1))
    for rank, item in destinations:
        yield send(rank, Segment(INPUT, item, 1))
