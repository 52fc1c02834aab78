"""Reduce algorithms. INPUT and the root's OUTPUT have ``length`` items, and may be the same."""

from collections.abc import Generator

from aiompi.collectives.algorithms.shapes import Cube, Hosts, binomial_tree
from aiompi.collectives.schedule import (
    INPUT,
    OUTPUT,
    SCRATCH,
    WAIT,
    Problem,
    Segment,
    Step,
    Steps,
    copy,
    fold,
    placed,
    receive,
    segments,
    send,
    shares,
)


def binomial(problem: Problem) -> Steps:
    """Up a binomial tree, a segment at a time."""
    rank = problem.rank
    parent, _, children = binomial_tree(rank, problem.size, problem.root)
    for start, length in segments(problem.length, problem.segment):
        current, theirs = Segment(INPUT, start, length), Segment(SCRATCH, 0, length)
        total = Segment(OUTPUT, start, length) if parent is None else theirs.part(length, length)
        for child in reversed(children):
            yield from (receive(child.rank, theirs), WAIT)
            yield fold(total, current, theirs, child.first < rank)
            current = total
        if parent is not None:
            yield from (send(parent, current), WAIT)
        elif current != total:
            yield copy(total, current)


def linear(problem: Problem) -> Steps:
    """Straight to the root, a segment at a time. It folds the nearest ranks first."""
    root = problem.root
    others = [*reversed(range(root)), *range(root + 1, problem.size)]
    for start, length in segments(problem.length, problem.segment):
        current, total = Segment(INPUT, start, length), Segment(OUTPUT, start, length)
        if problem.rank != root:
            yield from (send(root, current), WAIT)
            continue
        operands = {rank: Segment(SCRATCH, at * length, length) for at, rank in enumerate(others)}
        yield from (*(receive(rank, operands[rank]) for rank in others), WAIT)
        for rank in others:
            yield fold(total, current, operands[rank], rank < root)
            current = total
        if not others:
            yield copy(total, current)


def halve(
    rank: int, cube: Cube, source: Segment, work: Segment, scratch: int
) -> Generator[Step, None, list[tuple[Segment, Segment]]]:
    """Leave each acting rank with its share of the reduction in ``work``, nearest partner first.

    Returns, for each dimension, the part of ``work`` that was kept and the part that was given.
    """
    if cube.mate is not None:
        if not cube.acts:
            yield from (send(cube.mate, source), WAIT)
            return []
        theirs = Segment(SCRATCH, scratch, source.length)
        yield from (receive(cube.mate, theirs), WAIT, fold(work, source, theirs, cube.mate < rank))
        source = work
    elif cube.dimensions == 0:
        yield copy(work, source)
    halvings = []
    for dimension in range(cube.dimensions):
        partner, lower = cube.across(dimension)
        sources, works = shares(source, 2), shares(work, 2)
        theirs = Segment(SCRATCH, scratch, works[lower].length)
        yield from (receive(partner, theirs), send(partner, sources[not lower]), WAIT)
        yield fold(works[lower], sources[lower], theirs, lower)
        halvings.append((works[lower], works[not lower]))
        source = work = works[lower]
    return halvings


def halving_gather(problem: Problem) -> Steps:
    """Recursive halving shares out the work, and the shares come back up the same way."""
    cube = Cube(problem.rank, problem.size, problem.root)
    away = cube.place ^ cube.place_of(problem.root)
    at_root = problem.rank == problem.root
    for start, length in problem.stretches():
        work = Segment(OUTPUT, start, length) if at_root else Segment(SCRATCH, 0, length)
        source = Segment(INPUT, start, length)
        halvings = yield from halve(problem.rank, cube, source, work, 0 if at_root else length)
        for dimension, (kept, given) in reversed(list(enumerate(halvings))):
            partner, _ = cube.across(dimension)
            if away >> dimension & 1:
                yield from (send(partner, kept), WAIT)
                break
            yield from (receive(partner, given), WAIT)


def two_level(problem: Problem) -> Steps:
    """To one rank on each host, and among those to the root, a stretch at a time."""
    hosts = Hosts(problem, problem.root)
    for start, length in problem.stretches():
        source, partial = Segment(INPUT, start, length), Segment(SCRATCH, 0, length)
        steps = problem.solve("reduce", hosts.local._replace(length=length))
        yield from placed(steps, hosts.neighbours, source, partial, length)
        if hosts.top is not None:
            steps = problem.solve("reduce", hosts.top._replace(length=length))
            yield from placed(steps, hosts.leaders, partial, Segment(OUTPUT, start, length), length)
