"""Predefined operations, pairs with locations, and users' own operations."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import aiompi as MPI

UFUNCS = {
    "SUM": (np.add, "bhilqBHILQefdgFDG"),
    "PROD": (np.multiply, "bhilqBHILQefdgFDG"),
    "MAX": (np.maximum, "bhilqBHILQefdg"),
    "MIN": (np.minimum, "bhilqBHILQefdg"),
    "LAND": (np.logical_and, "?bilB"),
    "LOR": (np.logical_or, "?bilB"),
    "LXOR": (np.logical_xor, "?bilB"),
    "BAND": (np.bitwise_and, "?bilBQ"),
    "BOR": (np.bitwise_or, "?bilBQ"),
    "BXOR": (np.bitwise_xor, "?bilBQ"),
}
PAIRS = {"SHORT": "h", "INT": "i", "LONG": "l", "FLOAT": "f", "DOUBLE": "d", "LONG_DOUBLE": "g"}


def subtract(inbuf, inoutbuf, datatype):
    if datatype is None:
        return inbuf - inoutbuf
    total = np.frombuffer(inoutbuf, datatype.typechar)
    total[:] = np.frombuffer(inbuf, datatype.typechar) - total
    return None


@pytest.mark.ranks(3, simulate=True)
@pytest.mark.parametrize("length", [7, 2000])
async def test_each_operation_equals_numpy_on_each_of_its_types(comm, length):
    for name, (ufunc, codes) in UFUNCS.items():
        for code in codes:
            shares = np.random.default_rng(0).integers(0, 5, (3, length)).astype(code)
            result = np.empty(length, code)
            await comm.Allreduce(shares[comm.rank], result, getattr(MPI, name))
            assert_array_equal(result, ufunc.reduce(shares).astype(code), f"{name} {code}")


@pytest.mark.ranks(5, simulate=True)
@pytest.mark.parametrize("name", PAIRS)
async def test_ties_between_locations_go_to_the_lowest_index(comm, name):
    dtype = np.dtype([("value", PAIRS[name]), ("index", "i")], align=True)
    values = np.random.default_rng(1).integers(0, 3, (5, 20))
    ours, result = np.empty(20, dtype), np.empty(20, dtype)
    ours["value"], ours["index"] = values[comm.rank], 4 - comm.rank
    datatype = getattr(MPI, f"{name}_INT")
    assert datatype.extent == dtype.itemsize
    for op, choose in (MPI.MINLOC, np.argmin), (MPI.MAXLOC, np.argmax):
        index = choose(values[::-1], axis=0)
        expected = [(values[4 - at, column], at) for column, at in enumerate(index)]
        await comm.Allreduce(ours if comm.rank else [ours, datatype], result, op)
        assert result.tolist() == expected
        assert await comm.allreduce(ours[0].tolist(), op) == expected[0]


@pytest.mark.ranks(2, simulate=True)
async def test_pairs_of_different_values_do_not_match(comm):
    datatype = [MPI.DOUBLE_INT, MPI.LONG_INT][comm.rank]
    with pytest.raises(MPI.MismatchError, match=r"\(float64, int32\).*\(int64, int32\)"):
        await comm.Allreduce(MPI.IN_PLACE, [bytearray(16), datatype], MPI.MINLOC)


def test_nan_wins_a_location_from_either_side():
    dtype = np.dtype([("value", "d"), ("index", "i8")])
    for first, second in [(1, 0), (np.nan, 1)], [(np.nan, 1), (1, 0)], [(np.nan, 2), (np.nan, 1)]:
        result = np.array([second], dtype)
        MPI.MINLOC.Reduce_local(np.array([first], dtype), result)
        assert result["index"] == 1


def test_reduce_local_puts_its_first_buffer_on_the_left():
    op, left = MPI.Op.Create(subtract), np.arange(6.0).reshape(2, 3)
    for right in np.ones((2, 3)), np.ones((2, 3), ">f8", "F"), np.ones((2, 6))[:, ::2]:
        op.Reduce_local(left, right)
        assert_array_equal(right, left - 1)
    assert op(5, 3) == 2
    with pytest.raises(ValueError, match="48 bytes of MPI_DOUBLE, but inoutbuf 8"):
        op.Reduce_local(left, np.ones(1))


def test_operations_are_handles_as_in_mpi4py():
    op = MPI.Op.Create(subtract, commute=True)
    assert (op.is_commutative, op.is_predefined, bool(op)) == (True, False, True)
    assert not MPI.Op.Create(subtract).Is_commutative()
    assert MPI.Op(op) == op != MPI.Op.Create(subtract)
    assert MPI.Op(MPI.SUM) == MPI.SUM != MPI.MAX
    assert pickle.loads(pickle.dumps(MPI.SUM)) is MPI.SUM
    assert pickle.loads(pickle.dumps(op))(5, 3) == 2
    assert (MPI.REPLACE(1, 2), MPI.NO_OP(1, 2)) == (2, 1)
    op.Free()
    assert op == MPI.OP_NULL == MPI.Op()
    op.free()
    MPI.SUM.free()
    for call in op.Free, MPI.SUM.Free, lambda: op(1, 2), lambda: MPI.Op.Create(3):
        with pytest.raises(MPI.MPIError) as caught:
            call()
        assert caught.value.Get_error_class() == MPI.ERR_OP
    assert MPI.SUM(1, 2) == 3


@pytest.mark.ranks(3, simulate=True)
@pytest.mark.parametrize("dtype", ["c8", "c16"])
async def test_a_complex_product_has_the_same_bits_on_every_rank(comm, dtype):
    factors = np.random.default_rng(comm.rank).random((50, 2)).view("c16").astype(dtype)
    products = np.empty_like(factors)
    for factor, product in zip(factors, products, strict=True):
        await comm.Allreduce(factor, product, MPI.PROD)
    assert len(set(await comm.allgather(products.tobytes()))) == 1
