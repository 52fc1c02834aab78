"""float16 and bfloat16, against numpy and ml_dtypes."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy.testing import assert_array_equal

import aiompi as MPI
from aiompi.leaf.memory import Span

HALVES = {np.float16: MPI.FLOAT16_T, bfloat16: MPI.BFLOAT16_T}
UFUNCS = {MPI.SUM: np.add, MPI.PROD: np.multiply, MPI.MAX: np.maximum, MPI.MIN: np.minimum}


@pytest.mark.parametrize("half", HALVES)
@np.errstate(all="ignore")
def test_every_number_widens_exactly_and_a_tie_narrows_to_even(half):
    reducer, every = MPI.SUM._reducer(HALVES[half]), np.arange(1 << 16, dtype="u2")
    wide = np.empty(every.size, "f")
    reducer.widen(Span(wide), 0, Span(every), 0, every.nbytes)
    assert_array_equal(wide, every.view(half).astype("f"))
    ties = (wide[:-1] / 2 + wide[1:] / 2).view("u4")
    anything = np.random.default_rng(0).integers(0, 1 << 32, 1 << 16, "u4")
    numbers = np.concatenate([wide.view("u4"), ties - 1, ties, ties + 1, anything]).view("f")
    narrow = np.empty(numbers.size, "u2")
    reducer.narrow(Span(narrow), 0, Span(numbers), 0, narrow.nbytes)
    assert_array_equal(narrow.view(half).astype("f"), numbers.astype(half).astype("f"))


@np.errstate(all="ignore")
def test_each_operation_rounds_as_the_type_does():
    for half, (op, ufunc) in itertools.product(HALVES, UFUNCS.items()):
        left, right = np.random.default_rng(0).integers(0, 1 << 16, (2, 3001), "u2").view(half)
        expected = ufunc(left.astype("f"), right.astype("f")).astype(half)
        op.Reduce_local(left, right)
        assert_array_equal(right.astype("f"), expected.astype("f"))


@pytest.mark.ranks(2, simulate=True)
async def test_bfloat16_is_a_type_of_its_own(comm):
    data, total = np.arange(6).astype(bfloat16), np.empty(3, bfloat16)
    await comm.Allreduce(data[::2], total)
    assert total.tolist() == [0, 4, 8]
    await comm.Allreduce(MPI.IN_PLACE, [total.view("u2"), MPI.BFLOAT16_T])
    assert total.tolist() == [0, 8, 16]
    with pytest.raises(MPI.MismatchError, match="bfloat16"):
        await comm.Sendrecv(data, 1 - comm.rank, recvbuf=np.empty(6, "e"))
    for array, datatype in (data, MPI.FLOAT16_T), (np.ones(6, "e"), MPI.BFLOAT16_T):
        with pytest.raises(TypeError, match="junk"):
            MPI.SUM.Reduce_local([array.copy(), datatype], [array, datatype])


@pytest.mark.ranks(2, simulate=True)
async def test_accumulate_rounds_each_update(comm):
    memory = np.array([256, 1], bfloat16)
    win = await MPI.Win.Create(memory, 2, comm=comm)
    await win.Fence()
    for _ in range(4):
        await win.Accumulate(np.ones(2, bfloat16), 1 - comm.rank)
    await win.Fence()
    await win.Free()
    assert memory.tolist() == [256, 5]


def test_bfloat16_converts_to_and_from_numpy_and_external32():
    assert MPI.Datatype.fromcode(MPI.BFLOAT16_T.tocode()) == MPI.BFLOAT16_T
    assert MPI.Datatype.from_numpy_dtype(bfloat16).to_numpy_dtype() == bfloat16
    assert not MPI.Datatype.Get_value_index(MPI.BFLOAT16_T, MPI.INT)
    MPI.BFLOAT16_T.Pack_external("external32", np.ones(1, bfloat16), packed := bytearray(2), 0)
    assert packed == b"\x3f\x80"


@pytest.mark.ranks([2, 5], simulate=True, env={"AIOMPI_SLICE_SIZE": "64"})
@pytest.mark.parametrize("half", HALVES)
async def test_a_collective_rounds_once(comm, half):
    def given(rank, length):
        return np.random.default_rng(rank).integers(1, 2000, length).astype(half)

    def total(ranks, length):
        parts = [given(rank, length).astype("f") for rank in range(ranks)]
        return sum(parts, np.zeros(length, "f")).astype(half).astype("f")

    for length in 2 * comm.size, 40 * comm.size:
        ours, result = given(comm.rank, length), np.zeros(2 * length, half)[::2]
        await comm.Allreduce(ours, result)
        assert_array_equal(result.astype("f"), total(comm.size, length))
        await comm.Reduce(ours, result, root=1)
        assert_array_equal(result.astype("f"), total(comm.size, length))
        result = ours.copy()
        await comm.Scan(MPI.IN_PLACE, result)
        assert_array_equal(result.astype("f"), total(comm.rank + 1, length))
        result[:] = 0
        await comm.Exscan(ours, result)
        assert_array_equal(result.astype("f"), total(comm.rank, length))
        counts = [length - comm.size + 1] + [1] * (comm.size - 1)
        share = np.zeros(counts[comm.rank], half)
        await comm.Reduce_scatter(ours, share, counts)
        start = sum(counts[: comm.rank])
        assert_array_equal(share.astype("f"), total(comm.size, length)[start : start + share.size])
