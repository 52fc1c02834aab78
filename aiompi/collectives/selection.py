"""Algorithm selection: which algorithm runs `Allreduce`, `Bcast` and every other collective.

`TABLE` has the rules for each collective, and `select` takes the first that applies.
``AIOMPI_ALGORITHMS`` overrides that choice. Every rank must choose the same, so a rule may depend
only on what all ranks know. ``python -m aiompi.bench.algorithms`` measures the thresholds.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

from aiompi.collectives.algorithms import (
    allgather,
    allreduce,
    alltoall,
    barrier,
    bcast,
    gather,
    reduce,
    reduce_scatter,
    scan,
    scatter,
)
from aiompi.collectives.schedule import Algorithm, Problem
from aiompi.config import KIB, MIB
from aiompi.errors import ArgumentValueError

Condition = Callable[[Problem], bool]
MOST_RELAYED_BLOCKS = 4096
MOST_FLAT_RANKS = 16


def anything(problem: Problem) -> bool:
    return True


def commutative(problem: Problem) -> bool:
    return problem.commutative


def power_of_two(problem: Problem) -> bool:
    return problem.size.bit_count() == 1


def shared_hosts(problem: Problem) -> bool:
    """Whether there are two levels, and reducing host by host keeps any required order."""
    hosts = len(set(problem.hosts))
    in_order = problem.commutative or len(list(groupby(problem.hosts))) == hosts
    return 1 < hosts < problem.size and in_order


def hosts_in_order(problem: Problem) -> bool:
    """Whether there are two levels, and each host has consecutive ranks."""
    return shared_hosts(problem._replace(commutative=False))


def few_blocks_a_host(problem: Problem) -> bool:
    """Whether there are two levels, and a leader can hold the blocks that its host exchanges."""
    most = max(Counter(problem.hosts).values(), default=0)
    return shared_hosts(problem) and most * problem.size <= MOST_RELAYED_BLOCKS


class Rule(NamedTuple):
    """An algorithm, what it ``needs`` in order to be right, and where it is the best.

    The bytes are those of a broadcast or reduction, or of one rank's block otherwise.
    """

    algorithm: Algorithm
    needs: Condition = anything
    min_bytes: float = 0
    max_bytes: float = math.inf
    min_ranks: int = 0
    max_ranks: float = math.inf
    oversubscribed: bool | None = None
    """True if it is only for oversubscribed ranks, and False if it is only for others."""
    bundles: bool = False
    """Whether items of varying size travel several to a message."""
    any_counts: bool = False
    """Whether the steps of a reduce-scatter of one item a rank hold for items of any sizes."""
    prefers_frames: bool = False
    """Whether long messages go through the ring. When partners exchange data, neither is idle
    to share a direct copy, and pinning its pages costs more than a second copy."""


def flat(algorithm: Algorithm, max_bytes: float = math.inf, bundles: bool = False) -> Rule:
    """A rule for a few oversubscribed ranks. Each round costs them a turn on the cores for all."""
    return Rule(
        algorithm,
        max_bytes=max_bytes,
        min_ranks=3,
        max_ranks=MOST_FLAT_RANKS,
        oversubscribed=True,
        bundles=bundles,
    )


TABLE: dict[str, list[Rule]] = {
    "barrier": [
        Rule(barrier.two_level, shared_hosts),
        flat(barrier.gather_broadcast),
        Rule(barrier.dissemination),
    ],
    "bcast": [
        Rule(bcast.two_level, shared_hosts),
        flat(bcast.linear),
        Rule(bcast.pipeline, min_bytes=8 * MIB, min_ranks=3, oversubscribed=False),
        Rule(bcast.scatter_allgather, min_bytes=1 * MIB, min_ranks=16, oversubscribed=False),
        Rule(bcast.binomial),
    ],
    "gather": [
        Rule(gather.two_level, shared_hosts, max_bytes=16 * KIB),
        flat(gather.linear),
        Rule(gather.binomial, max_bytes=4 * KIB, min_ranks=4),
        Rule(gather.linear),
    ],
    "gatherv": [
        Rule(gather.two_level, shared_hosts, bundles=True),
        flat(gather.linear),
        Rule(gather.binomial, min_ranks=8, bundles=True),
        Rule(gather.linear),
    ],
    "scatter": [
        Rule(scatter.two_level, shared_hosts, max_bytes=16 * KIB),
        flat(scatter.linear),
        Rule(scatter.binomial, max_bytes=4 * KIB, min_ranks=4),
        Rule(scatter.linear),
    ],
    "scatterv": [
        Rule(scatter.two_level, shared_hosts, bundles=True),
        flat(scatter.linear),
        Rule(scatter.binomial, min_ranks=8, bundles=True),
        Rule(scatter.linear),
    ],
    "allgather": [
        Rule(allgather.two_level, shared_hosts),
        flat(allgather.gather_broadcast, 4 * KIB),
        Rule(allgather.recursive_doubling, power_of_two),
        Rule(allgather.bruck, max_bytes=16 * KIB, min_ranks=4),
        Rule(allgather.ring),
    ],
    "allgatherv": [
        Rule(allgather.two_level, shared_hosts, max_bytes=16 * KIB, bundles=True),
        flat(allgather.gather_broadcast, 16 * KIB, bundles=True),
        Rule(allgather.bruck, max_bytes=16 * KIB, min_ranks=8, bundles=True),
        Rule(allgather.ring),
    ],
    "alltoall": [
        Rule(alltoall.two_level, few_blocks_a_host, max_bytes=1 * KIB),
        flat(alltoall.pairwise),
        Rule(alltoall.bruck, max_bytes=1 * KIB, min_ranks=8),
        Rule(alltoall.pairwise),
    ],
    "alltoallv": [
        Rule(alltoall.two_level, few_blocks_a_host, bundles=True),
        Rule(alltoall.pairwise),
    ],
    "reduce": [
        Rule(reduce.two_level, shared_hosts),
        flat(reduce.linear, 64 * KIB),
        Rule(reduce.halving_gather, min_bytes=1 * MIB, min_ranks=3),
        Rule(reduce.binomial),
    ],
    "allreduce": [
        Rule(allreduce.two_level, shared_hosts),
        Rule(allreduce.wide_tree, max_bytes=16 * KIB, oversubscribed=True),
        Rule(allreduce.reduce_broadcast, max_bytes=256 * KIB, oversubscribed=True),
        Rule(allreduce.ring, commutative, min_bytes=4 * MIB, min_ranks=3, oversubscribed=False),
        Rule(allreduce.halving_doubling, min_bytes=256 * KIB, prefers_frames=True),
        Rule(allreduce.recursive_doubling),
    ],
    "reduce_scatter": [
        Rule(reduce_scatter.two_level, shared_hosts),
        Rule(reduce_scatter.direct, max_bytes=256 * KIB, max_ranks=8, any_counts=True),
        Rule(reduce_scatter.recursive_halving, commutative, max_bytes=256 * KIB, min_ranks=4),
        Rule(reduce_scatter.binomial, max_bytes=256 * KIB, min_ranks=8),
        Rule(reduce_scatter.pairwise),
    ],
    "scan": [
        Rule(scan.two_level, hosts_in_order),
        Rule(scan.pipeline, min_bytes=4 * MIB),
        Rule(scan.recursive_doubling),
    ],
}
"""The first rule that applies is used. The last one of each list always does."""


@lru_cache(maxsize=16)
def parse_forced(entries: tuple[str, ...]) -> Mapping[str, str]:
    """Check the entries of ``AIOMPI_ALGORITHMS``."""
    forced = {}
    for entry in entries:
        collective, _, name = entry.partition("=")
        choices = dict.fromkeys(rule.algorithm.__name__ for rule in TABLE.get(collective, []))
        if name not in choices:
            wanted = f"one of {', '.join(choices)}" if choices else "=ALGORITHM after one of "
            raise ArgumentValueError(
                f"AIOMPI_ALGORITHMS has {entry!r}: expected {wanted}"
                + ("" if choices else ", ".join(TABLE))
            )
        forced[collective] = name
    return forced


def select(collective: str, problem: Problem, forced: Mapping[str, str]) -> int:
    """The index of the rule to use. An algorithm that would be wrong is not used even if forced."""
    nbytes = problem.length * problem.unit
    valid = [(index, rule) for index, rule in enumerate(TABLE[collective]) if rule.needs(problem)]
    for index, rule in valid:
        if rule.algorithm.__name__ == forced.get(collective):
            return index
    return next(
        index
        for index, rule in valid
        if rule.min_bytes <= nbytes <= rule.max_bytes
        and rule.min_ranks <= problem.size <= rule.max_ranks
        and rule.oversubscribed in (None, problem.oversubscribed)
    )
