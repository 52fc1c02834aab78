"""Grids, graphs and distributed graphs."""

import itertools
import math

import numpy as np
import pytest

import aiompi as MPI

six = pytest.mark.ranks(6, simulate=True)
NULL = MPI.PROC_NULL


@pytest.mark.parametrize(
    ("nnodes", "dims", "expected"),
    [
        (1, 0, []),
        (7, 2, [7, 1]),
        (72, 2, [9, 8]),
        (360, 3, [10, 6, 6]),
        (12, [0, 3, 0], [2, 3, 2]),
        (12, np.array([4, 3]), [4, 3]),
        (2**30, 10, [8] * 10),
        (735134400, 6, [34, 33, 30, 30, 28, 26]),
    ],
)
def test_compute_dims_fills_in_the_free_dimensions(nnodes, dims, expected):
    assert MPI.Compute_dims(nnodes, dims) == expected


def test_compute_dims_finds_the_least_spread():
    for nnodes in range(1, 130):
        divisors = [each for each in range(1, nnodes + 1) if nnodes % each == 0]
        grids = itertools.combinations_with_replacement(divisors, 3)
        least = min(grid[-1] - grid[0] for grid in grids if math.prod(grid) == nnodes)
        dims = MPI.Compute_dims(nnodes, 3)
        assert (math.prod(dims), dims[0] - dims[-1], dims) == (nnodes, least, sorted(dims)[::-1])


@pytest.mark.parametrize(
    ("nnodes", "dims"), [(0, 2), (7, [0, 2]), (12, [2, 3]), (4, [-1]), (4, -1)]
)
def test_compute_dims_refuses_what_has_no_answer(nnodes, dims):
    with pytest.raises(ValueError, match=r"Compute_dims.*give"):
        MPI.Compute_dims(nnodes, dims)


@six
async def test_a_grid_is_in_row_major_order(comm):
    grid = await comm.Create_cart([2, 3], [True, False], reorder=True)
    assert (type(grid), grid.topology, grid.is_topo) == (MPI.Cartcomm, MPI.CART, True)
    assert grid.topo == ([2, 3], [1, 0], list(divmod(comm.rank, 3)))
    assert grid.dim == grid.ndim == 2
    for rank, coords in enumerate(np.ndindex(2, 3)):
        assert (grid.Get_coords(rank), grid.Get_cart_rank(coords)) == (list(coords), rank)
    assert grid.Get_cart_rank([-1, 2]) == 5
    assert (comm.topology, comm.is_topo) == (MPI.UNDEFINED, False)


@six
async def test_shifts_wrap_round_only_in_periodic_dimensions(comm):
    grid = await comm.Create_cart([3, 2], [True, False])
    up, down = (comm.rank - 2) % 6, (comm.rank + 2) % 6
    sideways = (comm.rank - 1, NULL) if comm.rank % 2 else (NULL, comm.rank + 1)
    assert (grid.Shift(0, 1), grid.Shift(0, -4), grid.Shift(1, 1)) == (
        (up, down),
        (down, up),
        sideways,
    )
    assert (grid.Shift(1, 0), grid.Shift(1, 2)) == ((comm.rank, comm.rank), (NULL, NULL))
    assert grid.inoutedges == ([up, down, *sideways],) * 2
    assert grid.degrees == (4, 4)


@six
async def test_a_grid_refuses_places_that_it_lacks(comm):
    grid = await comm.Create_cart([2, 3])
    for call, words in (
        (lambda: grid.Shift(2, 1), "direction is 2; give 0 to 1"),
        (lambda: grid.Get_coords(6), "rank is 6; give 0 to 5"),
        (lambda: grid.Get_cart_rank([0, 3]), r"coords\[1\] is 3; give 0 to 2"),
        (lambda: grid.Get_cart_rank([0]), "has 1 items; give 2"),
    ):
        with pytest.raises(ValueError, match=words):
            call()


@six
async def test_ranks_beyond_a_topology_get_null(comm):
    for dims in ([2, 2], []):
        grid, inside = await comm.Create_cart(dims), comm.rank < math.prod(dims)
        assert (type(grid), bool(grid)) == (MPI.Cartcomm, inside)
        assert comm.Cart_map(dims) == (comm.rank if inside else MPI.UNDEFINED)
        assert not inside or await grid.allreduce(1) == math.prod(dims)
    assert bool(await comm.Create_graph([1, 2], [1, 0])) == (comm.rank < 2)
    assert comm.Graph_map([1, 2], [1, 0]) == (comm.rank if comm.rank < 2 else MPI.UNDEFINED)
    assert not await comm.Create_graph([], [])


@pytest.mark.ranks(12, simulate=True)
async def test_sub_gives_the_slice_through_this_rank(comm):
    grid = await comm.Create_cart([2, 3, 2], [False, True, False])
    for remain in itertools.product([False, True], repeat=3):
        part = await grid.Sub(remain)
        index = tuple(
            slice(None) if kept else at for kept, at in zip(remain, grid.coords, strict=True)
        )
        assert (
            await part.allgather(comm.rank)
            == np.arange(12).reshape(2, 3, 2)[index].ravel().tolist()
        )
        assert part.topo == tuple(list(itertools.compress(each, remain)) for each in grid.topo)


@six
async def test_only_a_duplicate_keeps_the_topology(comm):
    dims = [3, 2]
    grid = await comm.Create_cart(dims, True)
    dims[0] = grid.dims[0] = grid.inedges[0] = 99
    duplicate = await grid.Dup()
    assert (type(duplicate), duplicate.dims, duplicate.periods) == (MPI.Cartcomm, [3, 2], [1, 1])
    assert 99 not in duplicate.inedges
    assert not (await grid.Split()).is_topo


@six
@pytest.mark.parametrize("start", [[], [0]], ids=["totals", "row-pointers"])
async def test_every_rank_knows_a_whole_graph(comm, start):
    neighbours = [[1, 3], [0], [], [0, 4, 4], [3, 3], [5]]
    index, edges = [2, 3, 3, 6, 8, 9], list(itertools.chain(*neighbours))
    graph = await comm.Create_graph(start + index, edges)
    assert (type(graph), graph.topology) == (MPI.Graphcomm, MPI.GRAPH)
    assert (graph.dims, graph.topo) == ((6, 9), (index, edges))
    assert [graph.Get_neighbors(rank) for rank in range(6)] == neighbours
    assert graph.neighbors == graph.inedges == graph.outedges == neighbours[comm.rank]
    assert graph.nneighbors == graph.Get_neighbors_count(comm.rank) == len(neighbours[comm.rank])


@six
async def test_an_adjacent_graph_keeps_the_order_of_its_edges(comm):
    sources = [(comm.rank - 2) % 6, NULL, (comm.rank - 1) % 6]
    destinations = [(comm.rank + 1) % 6, (comm.rank + 2) % 6]
    graph = await comm.Create_dist_graph_adjacent(sources, destinations, [2, 0, 1], [1, 2])
    assert (type(graph), graph.topology) == (MPI.Distgraphcomm, MPI.DIST_GRAPH)
    assert graph.Get_dist_neighbors() == (sources, destinations, ([2, 0, 1], [1, 2]))
    assert graph.Get_dist_neighbors_count() == (3, 2, True)
    for weights, expected in ((None, None), (MPI.UNWEIGHTED, None), (MPI.WEIGHTS_EMPTY, ([], []))):
        graph = await comm.Create_dist_graph_adjacent([], [], weights, weights)
        assert graph.Get_dist_neighbors() == ([], [], expected)


@six
async def test_edges_reach_their_ends_whoever_gave_them(comm):
    given = {0: ([1, 2], [2, 1], [2, 1, 3], [12, 11, 23]), 5: ([1], [1], [2], [99])}
    graph = await comm.Create_dist_graph(*given.get(comm.rank, ([], [], [])))
    expected = {
        1: ([1], [2, 1, 2], ([11], [12, 11, 99])),
        2: ([1, 1], [3], ([12, 99], [23])),
        3: ([2], [], ([23], [])),
    }
    assert graph.Get_dist_neighbors() == expected.get(comm.rank, ([], [], ([], [])))
    star = await comm.Create_dist_graph([comm.rank], [1], [0])
    assert star.Get_dist_neighbors() == ([] if comm.rank else [*range(6)], [0], None)


@six
async def test_ranks_that_describe_different_topologies_get_a_mismatch_error(comm):
    odd, grid = comm.rank == 4, await comm.Create_cart([2, 3])
    loops = [comm.rank] * 40
    for call, words in (
        (
            lambda: comm.Create_cart([3, 2] if odd else [2, 3]),
            r"\[2, 3\].*rank 4 gave dims=\[3, 2\]",
        ),
        (lambda: comm.Create_cart([6], [odd]), r"periods=\[False\].*periods=\[True\]"),
        (lambda: grid.Sub([odd, True]), r"rank 4 gave remain_dims=\[True, True\]"),
        (lambda: comm.Create_graph([50, 50], [0] * 49 + [odd]), "50 items"),
        (lambda: comm.Create_dist_graph_adjacent([], [1] * odd), "rank 4 has 1 among its dest"),
        (lambda: comm.Create_dist_graph_adjacent(loops, loops[odd:]), "different edges"),
        (
            lambda: comm.Create_dist_graph([0], [1], [1], [1] if odd else None),
            "rank 4 gave weights",
        ),
    ):
        with pytest.raises(MPI.MismatchError, match=words):
            await call()
    assert await grid.allreduce(await comm.allreduce(1)) == 36
