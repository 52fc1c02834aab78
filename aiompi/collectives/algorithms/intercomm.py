"""Reductions between the two groups of an intercommunicator, whose ranks are numbered as one.

A group reduces to its first rank, which passes the result to the other side.
"""

from aiompi.collectives.algorithms.reduce_scatter import edges_of
from aiompi.collectives.algorithms.scatter import descend
from aiompi.collectives.schedule import (
    OUTPUT,
    SCRATCH,
    WAIT,
    Problem,
    Segment,
    Steps,
    placed,
    receive,
    send,
)


def _reduce_and_send(problem: Problem, own: range, destination: int) -> Steps:
    total = Segment(SCRATCH, 0, problem.length)
    steps = problem.solve("reduce", problem.among(own, own[0]))
    yield from placed(steps, own, result=total, scratch=total.length)
    if problem.rank == own[0]:
        yield send(destination, total)


def reduce(problem: Problem, own: range, other: range) -> Steps:
    """The root gets the reduction of the other group."""
    if problem.rank == problem.root:
        yield receive(other[0], Segment(OUTPUT, 0, problem.length))
    else:
        yield from _reduce_and_send(problem, own, problem.root)


def allreduce(problem: Problem, own: range, other: range) -> Steps:
    """Each group gets the reduction of the other."""
    yield from _reduce_and_send(problem, own, other[0])
    if problem.rank == own[0]:
        yield from (receive(other[0], Segment(OUTPUT, 0, problem.length)), WAIT)
    yield from placed(problem.solve("bcast", problem.among(own, own[0])), own)


def reduce_scatter(problem: Problem, own: range, other: range) -> Steps:
    """The reduction of the other group is shared out by ``counts``."""
    theirs = Segment(SCRATCH, problem.length, problem.length)
    yield from _reduce_and_send(problem, own, other[0])
    if problem.rank == own[0]:
        yield from (receive(other[0], theirs), WAIT)
    steps = descend(problem.among(own, own[0]), edges_of(problem).__getitem__)
    yield from placed(steps, own, source=theirs)
