"""Broadcast algorithms. OUTPUT has ``length`` items, and at the root it holds the data."""

from aiompi.collectives.steps import OUTPUT, WAIT, Block, Problem, Steps, receive, send
from aiompi.collectives.trees import binomial_tree


def binomial(problem: Problem) -> Steps:
    """Down a binomial tree, whole: ceil(log2(size)) rounds."""
    parent, children = binomial_tree(problem.rank, problem.size, problem.root)
    data = Block(OUTPUT, 0, problem.length)
    if parent is not None:
        yield receive(parent, data)
        yield WAIT
    for child in reversed(children):
        yield send(child.rank, data)
