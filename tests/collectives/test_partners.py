"""Collectives between two groups, and among neighbours."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiompi as MPI

from .checks import Variant

two_groups = pytest.mark.ranks([2, 5, 14], simulate=True, strict=True)


async def bridge(comm):
    """An intercommunicator between every third rank and the rest, and the two groups' ranks."""
    side = comm.rank % 3 == 1
    local = await comm.Split(side)
    groups = [[r for r in range(comm.size) if (r % 3 == 1) == each] for each in (side, not side)]
    return await local.Create_intercomm(0, comm, groups[1][0]), *groups


@two_groups
@pytest.mark.parametrize("length", [0, 3, 1000])
async def test_a_root_deals_with_the_other_group(comm, length):
    inter, own, other = await bridge(comm)
    variant = Variant(length, ordered=True)
    for top in comm.size - 1, 1, 0:
        beside = MPI.ROOT if comm.rank == top else MPI.PROC_NULL
        root = beside if top in own else other.index(top)
        everyone = np.concatenate([variant.share(rank) for rank in other])
        data = variant.share(comm.rank)
        await inter.Bcast(data, root)
        assert_array_equal(data, variant.share(comm.rank if top in own else top))
        assert await inter.bcast(comm.rank, root) == (None if top in own else top)
        result = variant.blank(length)
        await inter.Reduce(variant.share(comm.rank), result, variant.op, root)
        assert_array_equal(result, variant.total(other if comm.rank == top else [-1]))
        expected = other if comm.rank == top else None
        assert await inter.reduce([comm.rank], root=root) == expected
        assert await inter.gather(comm.rank, root) == expected
        assert await inter.scatter(other, root) == (None if top in own else comm.rank)
        for gather, scatter in (inter.Gather, inter.Scatter), (inter.Gatherv, inter.Scatterv):
            result = variant.blank(len(everyone))
            await gather(variant.share(comm.rank), result, root)
            assert_array_equal(result, everyone if comm.rank == top else variant.blank(len(result)))
            result = variant.blank(length)
            await scatter(everyone, result, root)
            assert_array_equal(result, variant.share(-1 if top in own else comm.rank))


@two_groups
async def test_each_group_gets_what_the_other_gave(comm):
    inter, own, other = await bridge(comm)
    variant, rank = Variant(3, ordered=True), comm.rank
    await inter.Barrier()
    assert await inter.allgather(rank) == await inter.allreduce([rank]) == other
    assert await inter.alltoall([(rank, r) for r in other]) == [(r, rank) for r in other]
    result = variant.blank(3)
    await inter.Allreduce(variant.share(rank), result, variant.op)
    assert_array_equal(result, variant.total(other))
    for gather, swap in (inter.Allgather, inter.Alltoall), (inter.Allgatherv, inter.Alltoallv):
        width, theirs = (1, 2) if 1 in own else (2, 1)
        result = np.zeros((len(other), theirs), int)
        await gather(np.full(width, rank), result)
        assert_array_equal(result[:, -1], other)
        await swap(np.repeat(other, width) * 100 + rank, result)
        assert_array_equal(result[:, -1], np.add(other, 100 * rank))
    length, count = len(own) * len(other), len(other)
    expected = variant.total(other, length)[inter.rank * count :][:count]
    for call in (
        lambda *buffers: inter.Reduce_scatter_block(*buffers, variant.op),
        lambda *buffers: inter.Reduce_scatter(*buffers, [count] * len(own), variant.op),
        lambda *buffers: inter.Reduce_scatter(*buffers, None, variant.op),
    ):
        result = variant.blank(count)
        await call(variant.share(rank, length), result)
        assert_array_equal(result, expected)


@two_groups
async def test_mistakes_between_groups_are_named(comm):
    inter, _, _ = await bridge(comm)
    with pytest.raises(ValueError, match="IN_PLACE has no meaning between two groups"):
        await inter.Allreduce(MPI.IN_PLACE, np.ones(1))
    with pytest.raises(ValueError, match="ROOT or PROC_NULL"):
        await inter.bcast(1, 99)
    with pytest.raises(MPI.MismatchError):
        await inter.bcast(1, 0)  # each side takes the other for the root's
    assert await inter.allreduce(1) == inter.remote_size


@pytest.mark.ranks(6, simulate=True, strict=True)
@pytest.mark.parametrize("periodic", [False, True])
async def test_a_grid_swaps_blocks_with_both_neighbours_even_if_they_are_one_rank(comm, periodic):
    grid = await comm.Create_cart([3, 2, 1], [periodic] * 3)
    neighbours = [rank for dimension in range(3) for rank in grid.Shift(dimension, 1)]
    real = [rank != MPI.PROC_NULL for rank in neighbours]
    expected = np.where(real, [10 * r + (side ^ 1) for side, r in enumerate(neighbours)], -1)
    ours = 10 * grid.rank + np.arange(6)

    def mixed(array):
        return [array, [1] * 6, list(range(0, 48, 8)), [MPI.LONG] * 6]

    for name, spec in ("", np.asarray), ("v", np.asarray), ("w", mixed):
        result, later = np.full(6, -1), np.full(6, -1)
        await getattr(grid, f"Neighbor_alltoall{name}")(spec(ours), spec(result))
        await (await getattr(grid, f"Ineighbor_alltoall{name}")(spec(ours), spec(later)))
        assert_array_equal([result, later], [expected] * 2)
    objects = [None if number < 0 else number for number in expected.tolist()]
    assert await grid.neighbor_alltoall(ours.tolist()) == objects
    assert await (await grid.ineighbor_alltoall(ours.tolist())) == objects
    result = np.full(6, -1)
    await grid.Neighbor_allgather(np.array([grid.rank]), result)
    assert_array_equal(result, np.where(real, neighbours, -1))


@pytest.mark.ranks(5, simulate=True)
async def test_a_directed_graph_has_its_own_number_of_blocks_each_way(comm):
    rank = comm.rank
    sources, destinations = list(range(rank))[::-1], list(range(rank + 1, 5))
    graph = await comm.Create_dist_graph_adjacent(sources, destinations)
    assert await graph.neighbor_allgather(rank) == sources
    assert await (await graph.ineighbor_allgather(rank)) == sources
    assert await graph.neighbor_alltoall(destinations) == [rank] * rank
    result = np.zeros(sum(sources), int)
    await (await graph.Ineighbor_allgatherv(np.full(rank, rank), [result, sources]))
    assert_array_equal(result, np.repeat(sources, sources))
    result = np.zeros(rank, int)
    await (await graph.Ineighbor_allgather(np.array([rank]), result))
    assert_array_equal(result, sources)
