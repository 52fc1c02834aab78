"""Random arrays, distributions, indices, masks and operations give what numpy gives.

Every rank draws the same case, with all ranks' arguments, and works out the answer serially.
Set DARRAY_CASES above 5 for a longer search.
"""

import os

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import COPY, COUNT, Block, Cyclic, DistArray, Whole, schedule, steps
from aiompi.testing import simulate

CASES = int(os.environ.get("DARRAY_CASES", "5"))
UFUNCS = {
    MPI.SUM: np.add,
    MPI.PROD: np.multiply,
    MPI.MAX: np.maximum,
    MPI.MIN: np.minimum,
    MPI.BAND: np.bitwise_and,
    MPI.BOR: np.bitwise_or,
    MPI.BXOR: np.bitwise_xor,
    MPI.LAND: np.logical_and,
    MPI.LOR: np.logical_or,
    MPI.LXOR: np.logical_xor,
    COUNT: np.add,
    COPY: None,
}
ORDERED = [MPI.MAX, MPI.MIN, COPY]
OPS = {
    "i8": list(UFUNCS),
    "u1": list(UFUNCS),
    ">i4": list(UFUNCS),
    "?": [op for op in UFUNCS if op is not COUNT],
    "f8": [MPI.SUM, MPI.LOR, COUNT, *ORDERED],
    "c8": [MPI.SUM, COPY],
    "M8[s]": ORDERED,
    "O": [MPI.SUM, *ORDERED],
    "U3": [COPY],
    "i2,f8": [COPY],
}


def pick(rng, items):
    return items[rng.integers(len(items))]


def draw_values(rng, shape, dtype):
    return np.asarray(rng.integers(0, 2 if dtype == "?" else 9, shape)).astype(dtype)


def draw_layout(rng, shape, ranks):
    divided = [axis for axis in range(len(shape)) if rng.random() < 0.7]
    grid = [1] * max(1, len(divided) + (rng.random() < 0.4))
    for prime in (2, 2, 2, 3, 3, 5, 7, 11):
        if ranks % prime == 0:
            ranks //= prime
            grid[rng.integers(len(grid))] *= prime
    named = rng.random() < 0.3
    axes = [Whole()] * len(shape)
    for axis, on in zip(divided, rng.permutation(len(grid)) if named else range(9), strict=False):
        sizes = rng.multinomial(shape[axis], rng.dirichlet([0.5] * grid[on])).tolist()
        where = {"grid_axis": int(on)} if named else {}
        cycle = Cyclic(int(rng.integers(1, 4)), **where)
        axes[axis] = pick(rng, [Block(**where), Block(sizes, **where), cycle])
    return {"axes": axes, "grid": grid}


def draw_index(rng, shape, common):
    """An index, and the shape of its arrays together."""
    entries = []
    for length in shape:
        kind = rng.random() if length else 1
        if kind < 0.55:
            own = [each if rng.random() < 0.8 else 1 for each in common][rng.integers(2) :]
            array = rng.integers(-length, length, own[::-1]).T
            entries.append(array.astype(pick(rng, ["i8", "i1", ">i4"])))
        elif kind < 0.62:
            entries.append(int(rng.integers(-length, length)))
        elif kind < 0.85:
            entries.append(slice(None))
        else:
            ends = [pick(rng, [None, int(rng.integers(-9, 9))]) for _ in range(2)]
            entries.append(slice(*ends, pick(rng, [1, 2, -1, -3])))
    arrays = [np.shape(each) for each in entries if not isinstance(each, slice)]
    if entries and isinstance(entries[place := rng.integers(len(entries))], slice):
        entries[place] = pick(rng, [entries[place], ...])
    if rng.random() < 0.15:
        entries.insert(rng.integers(len(entries) + 1), None)
    return tuple(entries), np.broadcast_shapes(*arrays)


def shown_by(mask, index, shape, common):
    """The mask in the result's shape. numpy says where the arrays' axes go."""
    if mask is None:
        return np.ones(np.empty(shape)[index].shape, bool)
    arrays = [each for each in index if isinstance(each, int | np.ndarray)]
    if not arrays:
        return np.broadcast_to(mask, np.empty(shape)[index].shape)
    flags = np.broadcast_to(mask, common).astype(int)
    marked = tuple(flags if isinstance(each, int | np.ndarray) else each for each in index)
    given = [each for each in index if each is not None]  # `...` stands for one axis here
    indexed = [axis for axis, each in enumerate(given) if isinstance(each, int | np.ndarray)]
    lengths = [2 if axis in indexed else length for axis, length in enumerate(shape)]
    return np.asarray(np.indices(lengths)[indexed[0]][marked], bool)


def serial_scatter(full, index, shown, values, op):
    places = np.arange(full.size).reshape(full.shape)[index]
    places, values = np.asarray(places)[shown], np.broadcast_to(values, shown.shape)[shown]
    if op is COUNT:
        values = (values != 0).astype(full.dtype)
    if op == COPY:
        for place, value in zip(places, values, strict=True):
            full.reshape(-1)[place] = value
    else:
        native = full.astype(full.dtype.newbyteorder("="))
        UFUNCS[op].at(native.reshape(-1), places, values.astype(native.dtype))
        full[...] = native


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.tolist() == expected.tolist()


def serial_gather(full, index, shown):
    places = np.asarray(np.arange(full.size).reshape(full.shape)[index])
    expected = np.zeros(places.shape, full.dtype)
    expected[shown] = full.reshape(-1)[places[shown]]
    return expected


def part_of(full, array):
    return full[(*array.global_indices(), ...)]


def draw_call(rng, shape):
    common = rng.choice([0, 1, 2, 3, 5], rng.integers(1, 3), p=[0.05, 0.1, 0.25, 0.3, 0.3])
    index, common = draw_index(rng, shape, common)
    mask = np.asarray(rng.random(common[rng.integers(2) :]) < 0.7) if rng.random() < 0.4 else None
    return index, mask, shown_by(mask, index, shape, common)


async def check_case(comm, seed):
    rng = np.random.default_rng([seed, comm.size])
    ndim = rng.choice(4, p=[0.04, 0.32, 0.4, 0.24])
    shape = tuple(int(n) for n in rng.choice([0, 1, 2, 3, 5, 7, 8, 13, 4, 6, 9, 11], ndim))
    dtype, root = pick(rng, list(OPS)), int(rng.integers(comm.size))
    full = draw_values(rng, shape, dtype)
    layout = draw_layout(rng, shape, comm.size)
    a = await DistArray.distribute(comm, full if comm.rank == root else None, root=root, **layout)
    assert_same(a.local, part_of(full, a))
    assert (await DistArray.from_local(comm, a.local, **layout)).distribution == a.distribution

    calls = [draw_call(rng, shape) for _ in range(comm.size)]
    index, mask, shown = calls[comm.rank]
    plan = await a.plan(index, mask=mask, agree=rng.random() < 0.2)
    assert_same(await a.gather(index, mask=mask), serial_gather(full, index, shown))
    for planned in (False, True, True):
        op = pick(rng, OPS[dtype])
        values = [draw_values(rng, each[2].shape[rng.integers(2) :], dtype) for each in calls]
        if planned:
            await plan.scatter(a, values[comm.rank], op)
        else:
            await a.scatter(index, values[comm.rank], op, mask=mask)
        for (each_index, _, each_shown), each_values in zip(calls, values, strict=True):
            serial_scatter(full, each_index, each_shown, each_values, op)
        assert_same(a.local, part_of(full, a))
    assert_same(await plan.gather(a), serial_gather(full, index, shown))

    a = await a.redistribute(**draw_layout(rng, shape, comm.size))
    assert_same(a.local, part_of(full, a))
    await check_distributed_operands(comm, rng, a, full, dtype)
    assert_same(await a.collect(), full)


async def check_distributed_operands(comm, rng, a, full, dtype):
    async def spread(array):
        return await DistArray.distribute(comm, array, **draw_layout(rng, array.shape, comm.size))

    index, mask, shown = draw_call(rng, full.shape)
    if not any(isinstance(each, np.ndarray) for each in index):
        return
    entries = tuple([await spread(e) if isinstance(e, np.ndarray) else e for e in index])
    mask = None if mask is None else await spread(mask)
    gathered = await a.gather(entries, mask=mask)
    assert_same(gathered.local, part_of(serial_gather(full, index, shown), gathered))
    op = pick(rng, [op for op in OPS[dtype] if op != COPY] or [COPY])
    if op != COPY:  # which value is the last depends on the index's distribution
        values = draw_values(rng, shown.shape[rng.integers(2) :], dtype)
        await a.scatter(entries, await spread(values), op, mask=mask)
        serial_scatter(full, index, shown, values, op)
        plan = await a.plan(entries, mask=mask)
        await plan.scatter(a, gathered, op)
        serial_scatter(full, index, shown, await gathered.collect(), op)
        assert_same(a.local, part_of(full, a))


async def check_cases(comm, seeds):
    for seed in seeds:
        try:
            await check_case(comm, seed)
        except Exception as error:
            error.add_note(f"in case {seed} of {comm.size} ranks")
            raise


@pytest.mark.parametrize("ranks", range(1, 13))
async def test_simulated_ranks_agree_with_numpy(ranks, monkeypatch):
    if ranks < 5:
        monkeypatch.setattr(steps, "ELEMENTS_PER_STEP", 4)
    if ranks % 2:
        monkeypatch.setattr(schedule, "WINDOW", 2)
        monkeypatch.setattr(schedule, "STAGING_THRESHOLD", 1)
    await simulate(check_cases, range(max(1, CASES * 3 // ranks)), ranks=ranks, seed=ranks)


@pytest.mark.parametrize("grid", [(4,), (2, 2)])
async def test_staged_plans_agree_with_numpy(grid, monkeypatch):
    """Sparse and dense, with ranks that read nothing, only their own, or none of their own."""

    async def main(comm):
        rng = np.random.default_rng(0)
        ids, full = np.arange(4000), np.arange(4000)
        a = await DistArray.distribute(comm, full, Cyclic(3), grid=grid)
        is_own = a.owner(ids) == comm.rank
        uneven = [ids[:0], ids[is_own], ids[~is_own], ids][comm.rank]
        drawn = [rng.choice(ids[::40], (4, 200)), rng.choice(ids, (4, 1000))]
        for index in [*(each[comm.rank] for each in drawn), uneven[::-41]]:
            mask = np.arange(len(index)) % 7 > 0
            plan = await a.plan(index, mask=mask)
            for op in (MPI.SUM, COPY):
                assert_same(await plan.gather(a), full[index] * mask)
                await plan.scatter(a, np.arange(len(index)), op)
                for each, shown in await comm.allgather((index, mask)):
                    serial_scatter(full, (each,), shown, np.arange(len(each)), op)
                assert_same(a.local, part_of(full, a))

    monkeypatch.setattr(schedule, "WINDOW", 16)
    monkeypatch.setattr(schedule, "STAGING_THRESHOLD", 16)
    await simulate(main, ranks=4)


@pytest.mark.ranks([3, 4], timeout=60)
async def test_real_ranks_agree_with_numpy(comm):
    await check_cases(comm, range(1000, 1000 + CASES))


@pytest.mark.ranks(3, timeout=60)
async def test_long_indices_agree_with_numpy(comm):
    """These take many steps, threads, a stage, and the protocol for large messages."""
    rng = np.random.default_rng(1)
    for shape, count, axes in [(700_000, 340_000, Cyclic(7)), ((9000, 16), 9000, None)]:
        full = rng.integers(100, size=shape)
        indices = rng.integers(len(full), size=(comm.size, count))
        a = await DistArray.distribute(comm, full, axes)
        plan = await a.plan(indices[comm.rank])
        values = await a.gather(indices[comm.rank])
        assert np.array_equal(values, full[indices[comm.rank]])
        await plan.scatter(a, values, MPI.SUM)
        np.add.at(full, indices, full[indices])
        assert np.array_equal(await plan.gather(a), full[indices[comm.rank]])
        a = await a.redistribute([Cyclic(3)] * a.ndim)
        assert np.array_equal(await a.collect(), full)
