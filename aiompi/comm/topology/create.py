"""The constructors that arrange ranks in a grid or a graph. Ranks are never reordered."""

from functools import partial
from typing import Any

from aiompi._util.arguments import brief, flag
from aiompi.collectives.call import Call
from aiompi.collectives.data import LIST
from aiompi.collectives.fingerprint import KIND
from aiompi.collectives.items import object_data
from aiompi.collectives.plans.block_arguments import run_items
from aiompi.collectives.plans.constructors import Build, Share
from aiompi.collectives.schedule_cache import COLLECTIVES
from aiompi.comm.constructors import (
    CommT,
    Pending,
    Tag,
    allgather_call,
    call_name,
    mismatch_error,
    new_context,
    new_handle,
    processes_at,
    same_arguments_call,
)
from aiompi.comm.info import hints_of
from aiompi.comm.queries import Grid
from aiompi.comm.topology.cartesian import checked_grid, flags_of
from aiompi.comm.topology.graph import (
    DistributedGraph,
    Edge,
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
from aiompi.core.context_table import derive_id
from aiompi.errors import ArgumentValueError

LISTED_DEGREE = 32
"""A rank with no more neighbours than this sends them to all, so that an error can name an edge."""
SUM_MASK = (1 << 63) - 1
ALLTOALLV = COLLECTIVES.index("alltoallv")


def first_ranks(context: Context, seed: int, count: int, topology: Grid | Graph) -> Context:
    """A context of the first ``count`` ranks, of which this is one."""
    members = context.rank_map.members
    kept = members if count == context.size else members[:count]
    return new_context(context, seed, kept, None, None, topology)


def create_cart(
    context: Context, dims: Any, periods: Any, reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """``Intracomm.Create_cart``."""
    call = call_name("Create_cart", context)

    def check() -> tuple[str, Grid]:
        flag(reorder, f"{call}: reorder")
        lengths, wraps = checked_grid(call, dims, periods, context.size)
        grid = Grid(lengths, wraps, context.rank)
        return f"dims={brief(grid.dims)}, periods={brief(grid.periods)}", grid

    def build(seed: int, grid: Grid) -> CommT:
        count = grid.size
        return new_handle(
            first_ranks(context, seed, count, grid) if context.rank < count else None, kind
        )

    return same_arguments_call(context, "Create_cart", tag, check, build)


def sub(context: Context, remain_dims: Any, tag: Tag, kind: type[CommT]) -> Pending[CommT]:
    """``Cartcomm.Sub``."""
    grid: Grid = context.properties.topology

    def check() -> tuple[str, list[bool]]:
        remain = flags_of(remain_dims, len(grid.dims), f"{call_name('Sub', context)}: remain_dims")
        return f"remain_dims={brief(remain)}", remain

    def build(seed: int, remain: list[bool]) -> CommT:
        ranks, part = grid.slice(remain)
        members = processes_at(context, ranks)
        return new_handle(
            new_context(context, derive_id(seed, ranks[0]), members, None, None, part), kind
        )

    return same_arguments_call(context, "Sub", tag, check, build)


def create_graph(
    context: Context, index: Any, edges: Any, reorder: Any, tag: Tag, kind: type[CommT]
) -> Pending[CommT]:
    """``Intracomm.Create_graph``."""
    call = call_name("Create_graph", context)

    def check() -> tuple[str, tuple[list[int], list[int]]]:
        flag(reorder, f"{call}: reorder")
        graph = checked_graph(call, index, edges, context.size)
        return f"index={brief(graph[0])}, edges={brief(graph[1])}", graph

    def build(seed: int, graph: tuple[list[int], list[int]]) -> CommT:
        count = len(graph[0])
        if context.rank >= count:
            return new_handle(None, kind)
        return new_handle(first_ranks(context, seed, count, Graph(*graph, context.rank)), kind)

    return same_arguments_call(context, "Create_graph", tag, check, build)


def weighting(weights: Weights, edges: int) -> bool | None:
    """Whether a rank says that the graph has weights. With no edges, it need not say."""
    return True if weights is not None else False if edges else None


def is_weighted(name: str, votes: list[bool | None]) -> bool:
    """Whether the graph has weights, given each rank's `weighting`."""
    if True in votes and False in votes:
        raise mismatch_error(
            name,
            f"rank {votes.index(True)} gave weights, but rank {votes.index(False)} gave edges "
            "without any",
        )
    return True in votes


def create_adjacent(
    context: Context,
    neighbours: tuple[Any, Any],
    weights: tuple[Any, Any],
    info: Any,
    reorder: Any,
    tag: Tag,
    kind: type[CommT],
) -> Pending[CommT]:
    """``Intracomm.Create_dist_graph_adjacent``, given pairs for sources and destinations.

    An edge's start adds its hash and its end subtracts it, so the sum over all ranks must be zero.
    """
    name = "Create_dist_graph_adjacent"
    call, rank = call_name(name, context), context.rank
    checked: list[tuple[DistributedGraph, dict[str, str]]] = []

    def share(seed: int) -> list[Any]:
        flag(reorder, f"{call}: reorder")
        sources = checked_neighbours(neighbours[0], context.size, f"{call}: sources")
        destinations = checked_neighbours(neighbours[1], context.size, f"{call}: destinations")
        inward = checked_weights(weights[0], len(sources), f"{call}: sourceweights")
        outward = checked_weights(weights[1], len(destinations), f"{call}: destweights")
        votes = {weighting(inward, len(sources)), weighting(outward, len(destinations))} - {None}
        if len(votes) > 1:
            raise ArgumentValueError(
                f"{call}: sourceweights is {inward} and destweights is {outward}; "
                "give both or neither"
            )
        graph = DistributedGraph(sources, destinations, (inward or [], outward or []))
        checked.append((graph, hints_of(info, f"{call}: info")))
        balance = sum([derive_id(rank, end) for end in destinations if end != PROC_NULL])
        balance -= sum([derive_id(start, rank) for start in sources if start != PROC_NULL])
        lists = [sources, destinations] if len(sources + destinations) <= LISTED_DEGREE else None
        return [next(iter(votes), None), balance & SUM_MASK, lists]

    def build(seed: int, shares: list[list[Any]]) -> CommT:
        if sum([each[1] for each in shares]) & SUM_MASK:
            raise mismatch_error(name, unmatched_edge([each[2] for each in shares]))
        graph, hints = checked[0]
        if not is_weighted(name, [each[0] for each in shares]):
            graph.weights = None
        members = context.rank_map.members
        return new_handle(new_context(context, seed, members, None, hints, graph), kind)

    return allgather_call(context, name, tag, share, build)


def construct_by_alltoall(call: Call, kind: str, share: Share, build: Build) -> None:
    """A constructor's plan in which ``share`` gives a contribution for each rank."""
    if call.defers(construct_by_alltoall, (kind, share, build)):
        return
    context, seed = call.context, derive_id(*call.origin())
    data = object_data(context, call.name, share(seed), context.size, LIST)
    call.make_result = partial(build, seed)
    schedule = call.short_schedule(ALLTOALLV, -1, 0, True, True)
    run_items(call, KIND[kind], schedule, data, -1, context.own_group)


def create_dist_graph(
    context: Context,
    description: tuple[Any, Any, Any],
    weights: Any,
    info: Any,
    reorder: Any,
    tag: Tag,
    kind: type[CommT],
) -> Pending[CommT]:
    """``Intracomm.Create_dist_graph``, given its sources, degrees and destinations.

    An all-to-all takes each edge to its two ends, so that no rank holds the whole graph.
    """
    name = "Create_dist_graph"
    call = call_name(name, context)
    hints: dict[str, str] = {}

    def share(seed: int) -> list[list[Any]]:
        """For each rank: this one's `weighting`, and then each edge as start, end and weight."""
        flag(reorder, f"{call}: reorder")
        hints.update(hints_of(info, f"{call}: info"))
        sources, degrees, destinations = description
        edges: list[Edge] = checked_edges(call, sources, degrees, destinations, context.size)
        given = checked_weights(weights, len(edges), f"{call}: weights")
        vote = weighting(given, len(edges))
        by_rank: list[list[Any]] = [[vote] for _ in range(context.size)]
        for place, (start, end) in enumerate(edges):
            edge = start, end, given[place] if given else 1
            by_rank[start] += edge
            if end != start:
                by_rank[end] += edge
        return by_rank

    def build(seed: int, parts: list[list[Any]]) -> CommT:
        weighted = is_weighted(name, [part[0] for part in parts])
        rank, sources, destinations, inward, outward = context.rank, [], [], [], []
        for part in parts:
            for place in range(1, len(part), 3):
                start, end, weight = part[place], part[place + 1], part[place + 2]
                if end == rank:
                    sources.append(start)
                    inward.append(weight)
                if start == rank:
                    destinations.append(end)
                    outward.append(weight)
        graph = DistributedGraph(sources, destinations, (inward, outward) if weighted else None)
        members = context.rank_map.members
        return new_handle(new_context(context, seed, members, None, hints, graph), kind)

    return allgather_call(context, name, tag, share, build, construct_by_alltoall)
