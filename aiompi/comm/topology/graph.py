"""The data of graph and distributed-graph topologies, and the checks of what describes them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from aiompi._util.arguments import (
    at_least,
    below,
    counted,
    each_at_least,
    integer,
    labelled,
    listed,
    ranks_below,
)
from aiompi.core.constants import DIST_GRAPH, GRAPH, PROC_NULL, UNWEIGHTED, WEIGHTS_EMPTY
from aiompi.errors import ArgumentValueError, ErrorClass

Edge = tuple[int, int]
Weights = list[int] | None


def checked_graph(call: str, index: Any, edges: Any, size: int) -> tuple[list[int], list[int]]:
    """The index and edges of a graph that fits ``size`` ranks."""
    what = f"{call}: index"
    ends, least = listed(index, what), 0
    for place, end in enumerate(ends):
        if type(end) is not int or end < least:
            ends[place] = at_least(least, end, f"{what}[{place}]")
        least = ends[place]
    targets = listed(edges, f"{call}: edges")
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
    return ends, ranks_below(len(ends), targets, f"{call}: edges")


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
    items = listed(() if ranks is None else ranks, what)
    for item in items:
        if type(item) is not int or not (0 <= item < size or item == PROC_NULL):
            return [
                PROC_NULL if integer(*each) == PROC_NULL else below(size, *each)
                for each in labelled(items, what)
            ]
    return items


def checked_weights(weights: Any, count: int, what: str) -> Weights:
    """A weight for each of ``count`` edges, or None if the graph has none."""
    special = weights if isinstance(weights, int) else None
    if weights is None or special == UNWEIGHTED:
        return None
    given = () if special == WEIGHTS_EMPTY else weights
    return each_at_least(0, counted(given, count, what, "edge"), what)


def checked_edges(
    call: str, sources: Any, degrees: Any, destinations: Any, size: int
) -> list[Edge]:
    """The edges that one rank gives to ``Create_dist_graph``."""
    starts = ranks_below(size, sources, f"{call}: sources")
    what = f"{call}: degrees"
    counts = each_at_least(0, counted(degrees, len(starts), what, "source"), what)
    what = f"{call}: destinations"
    ends = ranks_below(
        size, counted(destinations, sum(counts), what, "edge that degrees counts"), what
    )
    repeated = [start for start, count in zip(starts, counts, strict=True) for _ in range(count)]
    return list(zip(repeated, ends, strict=True))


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
