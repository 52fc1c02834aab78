"""The constructors that arrange ranks in a grid or a graph. Ranks are never reordered."""

from typing import Any

from aiompi._util.arguments import brief, flag
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST
from aiompi.collectives.items import object_data
from aiompi.collectives.plans.block_arguments import run_items
from aiompi.collectives.plans.constructors import Constructor, mismatch_error
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    checked_hints,
    new_context,
    new_handle,
    processes_at,
    start,
)
from aiompi.comm.queries import Grid
from aiompi.comm.topology.cartesian import checked_dims, flags_of
from aiompi.comm.topology.graph import (
    DistributedGraph,
    Graph,
    Weights,
    checked_edges,
    checked_graph,
    checked_neighbours,
    checked_weights,
    unmatched_edge,
)
from aiompi.core.constants import PROC_NULL
from aiompi.core.context import Context
from aiompi.core.context_table import child_id, digest_of
from aiompi.errors import ArgumentValueError

LISTED_DEGREE = 32
"""After a mismatch, a rank with no more neighbours sends them to all, for the error to name."""
SUM_MASK = (1 << 61) - 1
ALLTOALLV = COLLECTIVES.index("alltoallv")
NO_EDGES, NO_WEIGHTS, WEIGHTS = range(3)
"""What a rank says of a graph's weights. With no edges, it need not say."""


class TopologyConstructor(Constructor):
    """``given`` has the arguments that describe the topology."""

    handle_class: Any
    given: tuple[Any, ...]
    reorder: Any
    hints: dict[str, str] | None

    def check_reorder(self) -> None:
        """It has no effect, but it must be a flag."""
        if type(self.reorder) is not bool:
            flag(self.reorder, "reorder")

    def first_ranks(self, count: int, topology: Any) -> Any:
        """A communicator of the first ``count`` ranks. On the others it is null."""
        context, members = self.context, self.context.rank_map.members
        if context.rank >= count:
            return new_handle(None, self.handle_class)
        kept = members if count == context.size else members[:count]
        made = new_context(context, self.seed, kept, None, self.hints, topology)
        return new_handle(made, self.handle_class)


def _start(
    constructor: TopologyConstructor,
    context: Context,
    name: str,
    given: tuple[Any, ...],
    reorder: Any,
    tag: Tag,
    kind: type[CommT],
) -> Pending[CommT]:
    constructor.setup(context, name, name)
    constructor.given, constructor.reorder, constructor.handle_class = given, reorder, kind
    constructor.hints = None
    call: Pending[CommT] = start(constructor, tag)
    return call


class CreateCart(TopologyConstructor):
    """``Intracomm.Create_cart``."""

    def check(self) -> None:
        dims, periods = self.given
        self.check_reorder()
        lengths = checked_dims(dims, self.context.size)
        wraps = flags_of(False if periods is None else periods, len(lengths), "periods")
        self.grid = Grid(lengths, wraps, self.context.rank)

    def share(self, call: Call) -> None:
        self.compare(call, digest_of(digest_of(0, self.grid.dims), self.grid.periods))

    def describe(self) -> Any:
        return f"dims={brief(self.grid.dims)}, periods={brief(self.grid.periods)}"

    def build(self, objects: Any) -> Any:
        return self.first_ranks(self.grid.size, self.grid)


def create_cart(
    context: Context, dims: Any, periods: Any, reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `CreateCart`."""
    constructor = CreateCart.__new__(CreateCart)
    return _start(constructor, context, "Create_cart", (dims, periods), reorder, tag, kind)


class Sub(TopologyConstructor):
    """``Cartcomm.Sub``."""

    def check(self) -> None:
        self.grid: Grid = self.context.properties.topology
        self.remain = flags_of(self.given[0], len(self.grid.dims), "remain_dims")

    def share(self, call: Call) -> None:
        self.compare(call, digest_of(0, self.remain))

    def describe(self) -> Any:
        return f"remain_dims={brief(self.remain)}"

    def build(self, objects: Any) -> Any:
        ranks, part = self.grid.slice(self.remain)
        identifier, members = child_id(self.seed, ranks[0]), processes_at(self.context, ranks)
        made = new_context(self.context, identifier, members, None, None, part)
        return new_handle(made, self.handle_class)


def sub(context: Context, remain_dims: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """Start a `Sub`."""
    return _start(Sub.__new__(Sub), context, "Sub", (remain_dims,), False, tag, kind)


class CreateGraph(TopologyConstructor):
    """``Intracomm.Create_graph``."""

    def check(self) -> None:
        index, edges = self.given
        self.check_reorder()
        self.index, self.edges = checked_graph(index, edges, self.context.size)

    def share(self, call: Call) -> None:
        self.compare(call, digest_of(digest_of(0, self.index), self.edges))

    def describe(self) -> Any:
        return f"index={brief(self.index)}, edges={brief(self.edges)}"

    def build(self, objects: Any) -> Any:
        count, rank = len(self.index), self.context.rank
        graph = Graph(self.index, self.edges, rank) if rank < count else None
        return self.first_ranks(count, graph)


def create_graph(
    context: Context, index: Any, edges: Any, reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `CreateGraph`."""
    constructor = CreateGraph.__new__(CreateGraph)
    return _start(constructor, context, "Create_graph", (index, edges), reorder, tag, kind)


def weighting(weights: Weights, edges: int) -> int:
    """What a rank that gave these ``weights`` and so many ``edges`` says of the graph."""
    return WEIGHTS if weights is not None else NO_WEIGHTS if edges else NO_EDGES


def is_weighted(name: str, votes: list[int]) -> bool:
    """Whether the graph has weights, given each rank's `weighting`."""
    if WEIGHTS not in votes:
        return False
    if NO_WEIGHTS in votes:
        raise mismatch_error(
            name,
            f"rank {votes.index(WEIGHTS)} gave weights, but rank {votes.index(NO_WEIGHTS)} gave "
            "edges without any",
        )
    return True


class CreateAdjacent(TopologyConstructor):
    """``Intracomm.Create_dist_graph_adjacent``. A rank gives its `weighting` and a balance.

    An edge's start adds its hash and its end subtracts it, so the sum over all ranks must be zero.
    """

    def check(self) -> None:
        sources, destinations, inward, outward, info = self.given
        self.check_reorder()
        self.sources = checked_neighbours(sources, self.context.size, "sources")
        self.destinations = checked_neighbours(destinations, self.context.size, "destinations")
        self.inward = checked_weights(inward, len(self.sources), "sourceweights")
        self.outward = checked_weights(outward, len(self.destinations), "destweights")
        one = weighting(self.inward, len(self.sources))
        other = weighting(self.outward, len(self.destinations))
        if one != other and one != NO_EDGES and other != NO_EDGES:
            raise ArgumentValueError(
                f"sourceweights is {self.inward} and destweights is {self.outward}; "
                "give both or neither"
            )
        self.vote = max(one, other)
        self.hints = checked_hints(info)

    def share(self, call: Call) -> None:
        rank, balance = self.context.rank, 0
        for end in self.destinations:
            if end != PROC_NULL:
                balance = (balance + (child_id(rank, end) >> 2)) & SUM_MASK
        for origin in self.sources:
            if origin != PROC_NULL:
                balance = (balance - (child_id(origin, rank) >> 2)) & SUM_MASK
        self.allgather_integers(call, self.vote, balance, 0)

    def integers_match(self) -> bool:
        total = 0
        for rank in range(self.context.size):
            total = (total + self.integer(rank, 1)) & SUM_MASK
        return total == 0

    def describe(self) -> Any:
        is_short = len(self.sources) + len(self.destinations) <= LISTED_DEGREE
        return [self.sources, self.destinations] if is_short else None

    def raise_mismatch(self, descriptions: list[Any]) -> None:
        raise mismatch_error(self.name, unmatched_edge(descriptions))

    def build(self, objects: Any) -> Any:
        size, weights = self.context.size, None
        if is_weighted(self.name, [self.integer(rank, 0) for rank in range(size)]):
            weights = self.inward or [], self.outward or []
        return self.first_ranks(size, DistributedGraph(self.sources, self.destinations, weights))


def create_adjacent(
    context: Context, given: tuple[Any, ...], reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `CreateAdjacent`, given sources, destinations, the weights of both, and info."""
    constructor = CreateAdjacent.__new__(CreateAdjacent)
    return _start(constructor, context, "Create_dist_graph_adjacent", given, reorder, tag, kind)


class CreateDistGraph(TopologyConstructor):
    """``Intracomm.Create_dist_graph``.

    An all-to-all takes each edge to its two ends, so that no rank holds the whole graph.
    """

    def check(self) -> None:
        sources, degrees, destinations, weights, info = self.given
        self.check_reorder()
        self.hints = checked_hints(info)
        self.starts, self.ends = checked_edges(sources, degrees, destinations, self.context.size)
        self.weights = checked_weights(weights, len(self.ends), "weights")

    def share(self, call: Call) -> None:
        """Each rank gets this one's `weighting`, and then each edge as start, end and weight."""
        context, vote = self.context, weighting(self.weights, len(self.ends))
        by_rank: list[Any] = [[vote] for _ in range(context.size)]
        for place in range(len(self.ends)):
            origin, end = self.starts[place], self.ends[place]
            edge = origin, end, self.weights[place] if self.weights else 1
            by_rank[origin] += edge
            if end != origin:
                by_rank[end] += edge
        self.own_part, by_rank[context.rank] = by_rank[context.rank], None  # it needs no encoding
        data = object_data(context, call.name, by_rank, context.size, LIST)
        schedule = call.short_schedule(ALLTOALLV, -1, 0, True, True)
        self.contributed = True
        run_items(call, self.kind, schedule, data, -1, context.own_group)

    def build(self, objects: Any) -> Any:
        rank, sources, destinations, inward, outward = self.context.rank, [], [], [], []
        objects[rank] = self.own_part
        weighted = is_weighted(self.name, [each[0] for each in objects])
        for part in objects:
            for place in range(1, len(part), 3):
                origin, end, weight = part[place], part[place + 1], part[place + 2]
                if end == rank:
                    sources.append(origin)
                    inward.append(weight)
                if origin == rank:
                    destinations.append(end)
                    outward.append(weight)
        graph = DistributedGraph(sources, destinations, (inward, outward) if weighted else None)
        return self.first_ranks(self.context.size, graph)


def create_dist_graph(
    context: Context, given: tuple[Any, ...], reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """Start a `CreateDistGraph`, given sources, degrees, destinations, weights and info."""
    constructor = CreateDistGraph.__new__(CreateDistGraph)
    return _start(constructor, context, "Create_dist_graph", given, reorder, tag, kind)
