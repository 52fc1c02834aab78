"""Allreduce algorithms. INPUT and OUTPUT have ``length`` items, and may be the same memory.

``TABLE["allreduce"]`` in `aiompi.collectives.selection` chooses among them.
"""

from aiompi.collectives.algorithms.allgather import circulate
from aiompi.collectives.algorithms.reduce import halve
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
    fold,
    placed,
    receive,
    reduce,
    segments,
    send,
    shares,
)

RADIX = 8


def recursive_doubling(problem: Problem) -> Steps:
    """Partners at doubling distances swap and combine everything, a segment at a time."""
    cube = Cube(problem.rank, problem.size)
    for start, length in segments(problem.length, problem.segment):
        current, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        theirs = Segment(SCRATCH, 0, length)
        if cube.mate is not None and not cube.acts:
            yield from (send(cube.mate, current), WAIT, receive(cube.mate, result), WAIT)
            continue
        if cube.mate is not None:
            yield from (receive(cube.mate, theirs), WAIT, reduce(result, theirs, current))
            current = result
        for dimension in range(cube.dimensions):
            partner, lower = cube.across(dimension)
            yield from (send(partner, current), receive(partner, theirs), WAIT)
            yield fold(result, current, theirs, lower)
            current = result
        if current != result:
            yield copy(result, current)
        if cube.mate is not None:
            yield send(cube.mate, result)


def halving_doubling(problem: Problem) -> Steps:
    """Recursive halving shares out the work, and recursive doubling collects the shares."""
    cube = Cube(problem.rank, problem.size)
    for start, length in problem.stretches():
        result = Segment(OUTPUT, start, length)
        halvings = yield from halve(problem.rank, cube, Segment(INPUT, start, length), result, 0)
        for dimension, (kept, given) in reversed(list(enumerate(halvings))):
            partner, _ = cube.across(dimension)
            yield from (receive(partner, given), send(partner, kept), WAIT)
        if cube.mate is not None:
            yield send(cube.mate, result) if cube.acts else receive(cube.mate, result)


def ring(problem: Problem) -> Steps:
    """A reduce-scatter and an allgather around a ring, a stretch at a time. Commutative only."""
    rank, size = problem.rank, problem.size
    after, before = (rank + 1) % size, (rank - 1) % size
    for start, length in segments(problem.length, problem.segment * size):
        sources = shares(Segment(INPUT, start, length), size)
        results = shares(Segment(OUTPUT, start, length), size)
        if size == 1:
            yield copy(results[0], sources[0])
        for turn in range(1, size):
            going, coming = (rank - turn) % size, (before - turn) % size
            theirs = Segment(SCRATCH, 0, results[coming].length)
            yield receive(before, theirs)
            yield send(after, (sources if turn == 1 else results)[going])
            yield WAIT
            yield reduce(results[coming], theirs, sources[coming])
        yield from circulate(rank, results)


def reduce_broadcast(problem: Problem) -> Steps:
    """A reduction to rank 0, and a broadcast from there: the fewest messages in all."""
    rooted, everyone = problem._replace(root=0, hosts=()), range(problem.size)
    yield from placed(problem.solve("reduce", rooted), everyone)
    yield from placed(problem.solve("bcast", rooted), everyone)


def wide_tree(problem: Problem) -> Steps:
    """Up and down a tree of `RADIX` branches. Few rounds suit oversubscribed ranks."""
    rank, size = problem.rank, problem.size
    children: list[int] = []
    stride = 1
    while stride < size and rank % (stride * RADIX) == 0:
        children += range(rank + stride, min(size, rank + stride * RADIX), stride)
        stride *= RADIX
    parent = rank - rank % (stride * RADIX)
    for start, length in segments(problem.length, problem.segment):
        current, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        theirs = Segment(SCRATCH, 0, length)
        for child in children:
            yield from (receive(child, theirs), WAIT, reduce(result, current, theirs))
            current = result
        if rank:
            yield from (send(parent, current), WAIT, receive(parent, result), WAIT)
        elif current != result:
            yield copy(result, current)
        yield from (send(child, result) for child in reversed(children))


def two_level(problem: Problem) -> Steps:
    """Each host reduces to a leader, the leaders combine, and each tells its own."""
    hosts = Hosts(problem, 0)
    for start, length in problem.stretches():
        source, result = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        local = hosts.local._replace(length=length)
        yield from placed(problem.solve("reduce", local), hosts.neighbours, source, result)
        if hosts.top is not None:
            steps = problem.solve("allreduce", hosts.top._replace(length=length))
            yield from placed(steps, hosts.leaders, result, result)
        yield from placed(problem.solve("bcast", local), hosts.neighbours, result, result)
