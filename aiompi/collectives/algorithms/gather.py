"""Gather algorithms. INPUT has ``length`` items, and the root's OUTPUT as many for each rank."""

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
    """Up a binomial tree: the root takes ceil(log2(size)) messages."""
    parent, own, children = binomial_tree(problem.rank, problem.size, problem.root)
    length = problem.length
    held = Segment(INPUT, 0, length)
    if parent is None or children:
        ours, held = held, Segment(OUTPUT if parent is None else SCRATCH, 0, own.span * length)
        for child in reversed(children):
            place = (child.first - own.first) * length
            yield receive(child.rank, held.part(place, child.span * length))
        yield copy(held.part((problem.rank - own.first) * length, length), ours)
        yield WAIT
    if parent is not None:
        yield send(parent, held)


def linear(problem: Problem) -> Steps:
    """Each block goes straight to its place at the root."""
    root, length = problem.root, problem.length
    ours = Segment(INPUT, 0, length)
    if problem.rank != root:
        yield send(root, ours)
        return
    for rank in range(problem.size):
        if rank != root:
            yield receive(rank, Segment(OUTPUT, rank * length, length))
    yield copy(Segment(OUTPUT, root * length, length), ours)


def two_level(problem: Problem) -> Steps:
    """To one rank on each host, and from there up a binomial tree."""
    tree, length = HostTree(problem), problem.length
    held = ours = Segment(INPUT, 0, length)
    if tree.to_children:
        held = Segment(OUTPUT if tree.parent is None else SCRATCH, 0, 0)
        for child, start, count in tree.to_children:
            yield receive(child, held.part(start * length, count * length))
        yield copy(held.part(tree.ranks.index(problem.rank) * length, length), ours)
        yield WAIT
    if tree.parent is not None:
        for start, count in tree.to_parent:
            yield send(tree.parent, held.part(start * length, count * length))
