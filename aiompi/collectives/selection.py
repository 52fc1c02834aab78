"""The one table that says which algorithm runs a collective."""

from typing import NamedTuple

from aiompi.collectives import allreduce, barrier, broadcast
from aiompi.collectives.steps import Algorithm
from aiompi.config import KIB
from aiompi.errors import ArgumentValueError


class Rule(NamedTuple):
    """An algorithm, what it needs, and from where on it is the best."""

    algorithm: Algorithm
    min_bytes: int = 0
    commutative_only: bool = False


TABLE: dict[str, list[Rule]] = {
    "barrier": [Rule(barrier.dissemination)],
    "bcast": [Rule(broadcast.binomial)],
    "allreduce": [
        Rule(allreduce.ring, min_bytes=64 * KIB, commutative_only=True),
        Rule(allreduce.recursive_doubling),
    ],
}
"""The first rule that applies is used. The last one of each list always does."""


def parse_forced(entries: tuple[str, ...]) -> dict[str, str]:
    """Check the entries of ``AIOMPI_ALGORITHMS``."""
    forced = {}
    for entry in entries:
        collective, _, name = entry.partition("=")
        choices = [rule.algorithm.__name__ for rule in TABLE.get(collective, [])]
        if name not in choices:
            wanted = f"one of {', '.join(choices)}" if choices else "=ALGORITHM after one of "
            raise ArgumentValueError(
                f"AIOMPI_ALGORITHMS has {entry!r}: expected {wanted}"
                + ("" if choices else ", ".join(TABLE))
            )
        forced[collective] = name
    return forced


def select(collective: str, nbytes: int, commutative: bool, forced: dict[str, str]) -> int:
    """The index of the rule to use. An algorithm that would be wrong is not used even if forced."""
    rules = TABLE[collective]
    valid = [index for index, rule in enumerate(rules) if commutative or not rule.commutative_only]
    for index in valid:
        if rules[index].algorithm.__name__ == forced.get(collective):
            return index
    return next(index for index in valid if nbytes >= rules[index].min_bytes)
