"""Barrier algorithms."""

from aiompi.collectives.algorithms.shapes import Hosts
from aiompi.collectives.schedule import EMPTY, WAIT, Problem, Steps, placed, receive, send


def dissemination(problem: Problem) -> Steps:
    """In round k each rank signals the one 2**k ahead: ceil(log2(size)) rounds."""
    rank, size = problem.rank, problem.size
    distance = 1
    while distance < size:
        yield send((rank + distance) % size, EMPTY)
        yield receive((rank - distance) % size, EMPTY)
        yield WAIT
        distance *= 2


def gather_broadcast(problem: Problem) -> Steps:
    """All report to rank 0, which releases them: the fewest messages in all."""
    nothing, everyone = problem._replace(root=0, length=0), range(problem.size)
    yield from placed(problem.solve("gather", nothing), everyone, EMPTY, EMPTY)
    yield from placed(problem.solve("bcast", nothing), everyone, EMPTY, EMPTY)


def two_level(problem: Problem) -> Steps:
    """Each host's ranks report to a leader, the leaders synchronise, and each releases its own."""
    hosts = Hosts(problem, 0)
    nothing = hosts.local._replace(length=0)
    yield from placed(problem.solve("gather", nothing), hosts.neighbours, EMPTY, EMPTY)
    if hosts.top is not None:
        yield from placed(problem.solve("barrier", hosts.top), hosts.leaders)
    yield from placed(problem.solve("bcast", nothing), hosts.neighbours, EMPTY, EMPTY)
