"""Scatter algorithms. OUTPUT has ``length`` items, and the root's INPUT as many for each rank."""

from collections.abc import Callable

from aiompi.collectives.algorithms.shapes import HostTree, binomial_tree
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


def binomial(problem: Problem) -> Steps:
    """Down a binomial tree: the root sends ceil(log2(size)) messages."""
    yield from descend(problem, lambda rank: rank * problem.length)


def descend(problem: Problem, edge: Callable[[int], int]) -> Steps:
    """`binomial`, where rank r gets the items from ``edge(r)`` to ``edge(r + 1)``."""
    rank = problem.rank
    parent, own, children = binomial_tree(rank, problem.size, problem.root)

    def items(region: int, first: int, span: int) -> Segment:
        return Segment(region, edge(first) - edge(own.first), edge(first + span) - edge(first))

    region = INPUT if parent is None else SCRATCH if children else OUTPUT
    if parent is not None:
        yield receive(parent, items(region, own.first, own.span))
        yield WAIT
    for child in children:
        yield send(child.rank, items(region, child.first, child.span))
    if region != OUTPUT:
        ours = items(region, rank, 1)
        yield copy(Segment(OUTPUT, 0, ours.length), ours)


def linear(problem: Problem) -> Steps:
    """Each block goes straight from its place at the root."""
    root, length = problem.root, problem.length
    ours = Segment(OUTPUT, 0, length)
    if problem.rank != root:
        yield receive(root, ours)
        return
    for rank in range(problem.size):
        if rank != root:
            yield send(rank, Segment(INPUT, rank * length, length))
    yield copy(ours, Segment(INPUT, root * length, length))


def two_level(problem: Problem) -> Steps:
    """Down a binomial tree to one rank on each host, and from there to its neighbours."""
    tree, length = HostTree(problem), problem.length
    ours = Segment(OUTPUT, 0, length)
    held = Segment(INPUT if tree.parent is None else SCRATCH, 0, 0) if tree.to_children else ours
    if tree.parent is not None:
        for start, count in tree.to_parent:
            yield receive(tree.parent, held.part(start * length, count * length))
        yield WAIT
    for child, start, count in tree.to_children:
        yield send(child, held.part(start * length, count * length))
    if tree.to_children:
        yield copy(ours, held.part(tree.ranks.index(problem.rank) * length, length))
