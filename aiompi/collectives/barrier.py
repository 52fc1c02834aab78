"""Barrier algorithms."""

from aiompi.collectives.steps import EMPTY, WAIT, Problem, Steps, receive, send


def dissemination(problem: Problem) -> Steps:
    """In round k each rank signals the one 2**k ahead: ceil(log2(size)) rounds."""
    rank, size = problem.rank, problem.size
    distance = 1
    while distance < size:
        yield send((rank + distance) % size, EMPTY)
        yield receive((rank - distance) % size, EMPTY)
        yield WAIT
        distance *= 2
