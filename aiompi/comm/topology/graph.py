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
from aiompi.collectives.plans.constructors import name_error
from aiompi.comm.topology.cartesian import plain_ints
from aiompi.core.constants import DIST_GRAPH, GRAPH, PROC_NULL, UNDEFINED, UNWEIGHTED, WEIGHTS_EMPTY
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

Edge = tuple[int, int]
Weights = list[int] | None
MOST_PLAIN = 1 << 30


def _listed(values: Any, what: str) -> list[Any]:
    return list(values) if type(values) is list or type(values) is tuple else listed(values, what)


def _ranks(size: int, values: Any, what: str) -> list[int]:
    ranks = plain_ints(values, 0, size)
    return ranks_below(size, values, what) if ranks is None else ranks


def _counted(values: Any, count: int, what: str, of: str) -> Any:
    if (type(values) is list or type(values) is tuple) and len(values) == count:
        return values
    return counted(values, count, what, of)


def _amounts(values: Any, count: int, what: str, of: str) -> list[int]:
    """An int that is 0 or more, for each of ``count`` things."""
    items = _counted(values, count, what, of)
    amounts = plain_ints(items, 0, MOST_PLAIN)
    return each_at_least(0, items, what) if amounts is None else amounts


def checked_graph(index: Any, edges: Any, size: int) -> tuple[list[int], list[int]]:
    """The index and edges of a graph that fits ``size`` ranks."""
    ends = _listed(index, "index")
    least: Any = 0
    for place, end in enumerate(ends):
        if type(end) is not int or end < least:
            ends[place] = at_least(least, end, f"index[{place}]")
        least = ends[place]
    targets = _listed(edges, "edges")
    total = ends[-1] if ends else 0
    if total != len(targets):
        raise ArgumentValueError(
            f"index counts {total} edges, and edges has {len(targets)}; give the running "
            "total of the nodes' degrees as index"
        )
    if ends and ends[0] == 0:
        del ends[0]  # mpi4py reads such an index as the row pointers of a sparse matrix
    if len(ends) > size:
        raise ArgumentValueError(
            f"index describes {len(ends)} nodes; give at most {size}, one for each rank",
            ErrorClass.TOPOLOGY,
        )
    return ends, _ranks(len(ends), targets, "edges")


def graph_map(index: Any, edges: Any, rank: int, size: int) -> int:
    """``Intracomm.Graph_map``."""
    try:
        ends, _ = checked_graph(index, edges, size)
    except (ArgumentTypeError, ArgumentValueError) as error:
        name_error(error, "Graph_map")
        raise
    return rank if rank < len(ends) else UNDEFINED


class Graph:
    """A graph that every rank knows whole."""

    def __init__(self, index: list[int], edges: list[int], rank: int) -> None:
        self.kind, self.cartesian = GRAPH, False
        self.index = index
        self.edges = edges
        self.sources = self.destinations = self.neighbours(rank)

    def neighbours(self, rank: int) -> list[int]:
        """The neighbours of ``rank``."""
        return self.edges[self.index[rank - 1] if rank else 0 : self.index[rank]]


class DistributedGraph:
    """The edges that end and begin at one rank, with the weights of both if the graph has any."""

    def __init__(
        self,
        sources: list[int],
        destinations: list[int],
        weights: tuple[list[int], list[int]] | None,
    ) -> None:
        self.kind, self.cartesian = DIST_GRAPH, False
        self.sources = sources
        self.destinations = destinations
        self.weights = weights


def checked_neighbours(ranks: Any, size: int, what: str) -> list[int]:
    """``ranks`` as neighbours, among which ``PROC_NULL`` is allowed."""
    items = _listed(() if ranks is None else ranks, what)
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
    return _amounts(given, count, what, "edge")


def checked_edges(
    sources: Any, degrees: Any, destinations: Any, size: int
) -> tuple[list[int], list[int]]:
    """The starts and the ends of the edges that one rank gives to ``Create_dist_graph``."""
    nodes = _ranks(size, sources, "sources")
    counts = _amounts(degrees, len(nodes), "degrees", "source")
    total: Any = 0
    for count in counts:
        total += count
    given = _counted(destinations, total, "destinations", "edge that degrees counts")
    ends = _ranks(size, given, "destinations")
    starts = []
    for place in range(len(nodes)):
        starts += [nodes[place]] * counts[place]
    return starts, ends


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
