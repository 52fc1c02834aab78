"""What the manual promises of layouts, maps, order, and what plans send."""

import ast
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import Block, Cyclic, DistArray, Distribution, Whole


def sent():
    counts = MPI.stats()
    return tuple(
        sum(count for key, count in counts.items() if key.endswith(f".{name}"))
        for name in ("sends", "bytes")
    )


def held(distribution, axis=0):
    ranks = range(distribution.ranks)
    return [distribution.global_indices(rank)[axis].ravel().tolist() for rank in ranks]


def test_axes_are_divided_as_documented():
    assert held(Distribution(5, Block(), 4)) == [[0, 1], [2, 3], [4], []]
    assert held(Distribution(4, Block([1, 0, 3]), 3)) == [[0], [], [1, 2, 3]]
    assert held(Distribution(7, Cyclic(2), 2)) == [[0, 1, 4, 5], [2, 3, 6]]
    assert held(Distribution(2, Block(), 4, (2, 2))) == [[0], [0], [1], [1]]
    assert held(Distribution(2, Block(grid_axis=1), 4, (2, 2))) == [[0], [1], [0], [1]]
    assert held(Distribution((3, 2), [Whole(), Block()], 4, (2, 2)), 1) == [[0], [0], [1], [1]]
    assert Distribution(4, Block([2, 2]), 2) == Distribution(4, Cyclic(2), 2)
    assert Distribution(4, Block(), 2) != Distribution(4, Cyclic(), 2)


def test_it_is_loaded_on_first_use_and_built_on_public_names():
    program = "import aiompi, sys; assert 'numpy' not in sys.modules; aiompi.darray.DistArray"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    for module in Path(MPI.darray.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(module.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("aiompi"):
                assert node.module.startswith(("aiompi.darray", "aiompi._util"))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "MPI":
                assert node.attr in MPI.__all__


@pytest.mark.ranks(4, timeout=30)
async def test_owner_and_index_conversions_find_the_elements(comm):
    full = np.arange(35).reshape(5, 7)
    index = np.ix_(np.arange(-5, 5), np.arange(7))
    for axes in [Block([4, 1]), Cyclic(2)], [Whole(), Cyclic(3)]:
        a = await DistArray.distribute(comm, full, axes, grid=(2, 2))
        parts = await comm.allgather(a.local)
        found = np.vectorize(lambda rank, i, j, parts=parts: parts[rank][i, j])
        assert np.array_equal(found(a.owner(index), *a.to_local(index)), full[index])
        assert np.array_equal(full[a.to_global(tuple(np.indices(a.local.shape)))], a.local)
        assert (a.owner(a.global_indices()) == comm.rank).all()
        assert not np.shares_memory(a.local, full)
        assert (await a.collect(root=2) is None) == (comm.rank != 2)
    with pytest.raises(IndexError, match="index 7"):
        a.owner((0, 7))
    with pytest.raises(TypeError, match="collect"):
        np.asarray(a)


@pytest.mark.ranks(3, timeout=30)
async def test_masks_outputs_and_indices_by_axis(comm):
    own = np.arange(comm.rank * 2.0).reshape(comm.rank, 2) + 10 * comm.rank
    a = await DistArray.from_local(comm, own)
    assert a.local is own
    assert (await a.gather({-1: [1], 0: [2, 0]})).tolist() == [23, 11]
    assert (await a.gather([])).shape == (0, 2)
    out = np.full((2, 2), -1.0)
    assert await a.gather([99, 1], mask=[False, True], out=out) is out
    assert out.tolist() == [[-1, -1], [20, 21]]

    await a.gather(np.s_[a.global_indices()[0].ravel(), ::-1], out=a.local)
    a.local += 100
    assert (await a.collect()).tolist() == [[111, 110], [121, 120], [123, 122]]


@pytest.mark.ranks(3, simulate=True, seed=range(2))
async def test_duplicates_combine_in_the_stated_order_on_every_replica(comm):
    terms = np.random.default_rng(5).normal(size=(3, 40, 50)) * 10.0 ** np.arange(-20, 20)[:, None]
    terms = np.random.default_rng(6).permuted(terms, axis=1)
    a = await DistArray.distribute(comm, np.full(50, 1e18), Whole())
    await a.scatter(np.tile(np.arange(50), (40, 1)), terms[comm.rank], MPI.SUM)
    expected = np.full(50, 1e18)
    for own in terms:
        expected += own.cumsum(axis=0)[-1]
    assert np.array_equal(a.local, expected)


@pytest.mark.ranks(4, timeout=30)
async def test_a_plan_sends_each_value_once_and_only_to_ranks_that_share_any(comm):
    a = await DistArray.distribute(comm, np.arange(40.0))
    aligned = await a.plan(a.global_indices(), agree=False)
    pair = await a.plan([[10, 11, 10, 11, 0], [3, 3, 4], [20], []][comm.rank], agree=False)
    before = sent()
    assert np.array_equal(await aligned.gather(a), a.local)
    await aligned.scatter(a, 1, MPI.SUM)
    assert sent() == before

    async def cost(dtype, call):
        array, start = await DistArray.zeros(comm, 40, dtype=dtype), sent()
        await call(array)
        return np.subtract(sent(), start)

    # The ranks also compare their calls, whose texts are equally long for both types.
    for call in pair.gather, lambda array: pair.scatter(array, 1, MPI.SUM):
        narrow, wide = await cost("i2", call), await cost("i8", call)
        expected = (2, 2, 2 * (8 - 2)) if comm.rank < 2 else (0, 0, 0)
        assert (narrow[0], wide[0], wide[1] - narrow[1]) == expected
    small = await DistArray.zeros(comm, 40, dtype="i2")
    await pair.scatter(small, 1, MPI.SUM)
    assert (await small.gather([0, 3, 4, 10, 11, 20, 21])).tolist() == [1, 2, 1, 2, 2, 1, 0]
    copies = await a.redistribute(Whole())
    everywhere = await copies.plan(np.arange(40), agree=False)
    assert np.array_equal(await everywhere.gather(copies), np.arange(40) + 1)


@pytest.mark.ranks(3, timeout=30)
async def test_a_few_indices_into_a_huge_array_take_little_memory(comm):
    a = await DistArray.zeros(comm, (3000, 10_000), [Cyclic(7), Block()], "u1")
    index = tuple(np.random.default_rng(comm.rank).integers(3000, size=(2, 100)))
    await a.gather(index)
    tracemalloc.start()
    try:
        plan = await a.plan(index)
        await plan.scatter(a, 1, MPI.MAX)
        assert (await plan.gather(a) == 1).all()
        assert tracemalloc.get_traced_memory()[1] < a.local.nbytes / 20
    finally:
        tracemalloc.stop()


def test_keys_too_wide_to_carry_their_positions_are_sorted_alike():
    keys = np.random.default_rng(0).integers(9, size=100)
    for limit in 9, 1 << 62:
        ordered, order = MPI.darray.schedule.sorted_with_order(keys.copy(), limit)
        assert np.array_equal(order, np.argsort(keys, kind="stable"))
        assert np.array_equal(ordered, keys[order])
