"""The data of graph and distributed-graph topologies, and the checks of what describes them."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from aiompi._util.arguments import at_least, below, integer, labelled, one_each, ranks_below
from aiompi.core.constants import PROC_NULL
from aiompi.errors import ArgumentValueError, ErrorClass

GRAPH, DIST_GRAPH = 1, 3
UNWEIGHTED, WEIGHTS_EMPTY = 2, 3

Edge = tuple[int, int]
Weights = list[int] | None


def checked_graph(call: str, index: Any, edges: Any, size: int) -> tuple[list[int], list[int]]:
    """The index and edges of a graph that fits ``size`` ranks."""
    ends: list[int] = []
    for item in labelled(index, f"{call}: index"):
        ends.append(at_least(ends[-1] if ends else 0, *item))
    targets = labelled(edges, f"{call}: edges")
    total = ends[-1] if ends else 0
    if total != len(targets):
        raise ArgumentValueError(
            f"{call}: index counts {total} edges, and edges has {len(targets)}; give the running "
            "total of the nodes' degrees as index"
        )
    if ends and ends[0] == 0:
        del ends[0]  # mpi4py reads such an index as the row pointers of a sparse matrix
    if len(ends) > size:
        raise ArgumentValueError(
            f"{call}: index describes {len(ends)} nodes; give at most {size}, one for each rank",
            ErrorClass.TOPOLOGY,
        )
    return ends, [below(len(ends), *item) for item in targets]


class Graph:
    """A graph that every rank knows whole."""

    kind = GRAPH
    cartesian = False

    def __init__(self, index: list[int], edges: list[int], rank: int) -> None:
        self.index = index
        self.edges = edges
        self.sources = self.destinations = self.neighbours(rank)

    def neighbours(self, rank: int) -> list[int]:
        """The neighbours of ``rank``."""
        return self.edges[self.index[rank - 1] if rank else 0 : self.index[rank]]


class DistributedGraph:
    """The edges that end and begin at one rank, with the weights of both if the graph has any."""

    kind = DIST_GRAPH
    cartesian = False

    def __init__(
        self,
        sources: list[int],
        destinations: list[int],
        weights: tuple[list[int], list[int]] | None,
    ) -> None:
        self.sources = sources
        self.destinations = destinations
        self.weights = weights


def checked_neighbours(ranks: Any, size: int, what: str) -> list[int]:
    """``ranks`` as neighbours, among which ``PROC_NULL`` is allowed."""
    return [
        PROC_NULL if integer(*item) == PROC_NULL else below(size, *item)
        for item in labelled(() if ranks is None else ranks, what)
    ]


def checked_weights(weights: Any, count: int, what: str) -> Weights:
    """A weight for each of ``count`` edges, or None if the graph has none."""
    special = weights if isinstance(weights, int) else None
    if weights is None or special == UNWEIGHTED:
        return None
    given = () if special == WEIGHTS_EMPTY else weights
    return [at_least(0, *item) for item in one_each(given, count, what, "edge")]


def checked_edges(
    call: str, sources: Any, degrees: Any, destinations: Any, size: int
) -> list[Edge]:
    """The edges that one rank gives to ``Create_dist_graph``."""
    starts = ranks_below(size, sources, f"{call}: sources")
    counts = [
        at_least(0, *item) for item in one_each(degrees, len(starts), f"{call}: degrees", "source")
    ]
    ends = one_each(destinations, sum(counts), f"{call}: destinations", "edge that degrees counts")
    repeated = [start for start, count in zip(starts, counts, strict=True) for _ in range(count)]
    return [(start, below(size, *end)) for start, end in zip(repeated, ends, strict=True)]


def edge_sum(edges: Iterable[Edge]) -> int:
    """A digest of edges that does not depend on how they are ordered, or shared among ranks."""
    return sum(
        int.from_bytes(hashlib.blake2b(b"%d>%d" % edge, digest_size=6).digest())
        for edge in edges
        if PROC_NULL not in edge
    )


def unmatched_edge(lists: Sequence[Sequence[list[int]] | None]) -> str:
    """Describe an edge on which its ends disagree, given some ranks' sources and destinations."""
    sent: Counter[Edge] = Counter()
    expected: Counter[Edge] = Counter()
    for rank, each in enumerate(lists):
        if each is not None:
            expected.update((source, rank) for source in each[0])
            sent.update((rank, destination) for destination in each[1])
    for edge in sorted(sent | expected):
        start, end = edge
        if PROC_NULL not in edge and lists[start] and lists[end] and sent[edge] != expected[edge]:
            return (
                f"rank {start} has {end} among its destinations {sent[edge]} times, but "
                f"rank {end} has {start} among its sources {expected[edge]} times"
            )
    return "the ranks' destinations and their sources describe different edges"
