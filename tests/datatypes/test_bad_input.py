"""Bad types and buffers are refused with the cause, before anything is written or sent."""

import ctypes
import random
import types

import numpy as np
import pytest

import aiompi as MPI
from aiompi.datatypes.buffers import place
from aiompi.datatypes.dataloop_encoding import rebuild
from aiompi.leaf.memory import Span

alone = pytest.mark.ranks(1, timeout=20)


def refused(cause):
    return pytest.raises(MPI.MPIError, match=cause)


def test_bad_arguments_of_constructors_are_named():
    double, made = MPI.DOUBLE, MPI.Datatype
    block, default = [MPI.DISTRIBUTE_BLOCK], [MPI.DISTRIBUTE_DFLT_DARG]
    for cause, call, *arguments in [
        ("count has -1", double.Create_contiguous, -1),
        ("stride is 1.5", double.Create_vector, 1, 1, 1.5),
        ("the limit is 2", double.Create_vector, 2**40, 1, 2**40),
        ("the limit is 2", double.Create_resized, 0, 2**62 + 1),
        ("give an int of 64 bits", double.Create_resized, 0, 2**70),
        ("2 blocklengths and 1 displacements", double.Create_indexed, [1, 1], [0]),
        ("sequence of ints", double.Create_hindexed, 3, [0]),
        ("not a sequence of datatypes", made.Create_struct, [1], [0], ["d"]),
        ("DATATYPE_NULL", made.Create_struct, [1], [0], [MPI.DATATYPE_NULL]),
        ("reach outside", double.Create_subarray, [4], [3], [2]),
        ("no dimensions", double.Create_subarray, [], [], []),
        ("order=0", double.Create_subarray, [4], [1], [0], 0),
        ("does not have 3 ranks", double.Create_darray, 3, 0, [8], block, default, [2]),
        ("give 4 or more", double.Create_darray, 2, 0, [8], block, [3], [2]),
        ("no REAL type of 3 bytes", made.Match_size, MPI.TYPECLASS_REAL, 3),
        ("no type of this platform", made.Create_f90_integer, 40),
        ("INTEGER16 is unavailable", MPI.INTEGER16.Create_contiguous, 1),
        ("predefined", double.Free),
        ("no contents", double.Get_contents),
        ("no type code", MPI.DOUBLE_INT.tocode),
        ("Python objects", made.from_numpy_dtype, "i4,O"),
        ("byte order", made.from_numpy_dtype, np.dtype("d").newbyteorder()),
        ("part of an array", double.Create_subarray([4], [2], [0]).to_numpy_dtype),
        *(("not a type code", made.fromcode, code) for code in ["", "zz", "O", ">f8", "(,", 8]),
    ]:
        with refused(cause):
            call(*arguments)


@pytest.mark.parametrize("packed", [bytearray(16), np.zeros(16, "u1")], ids=["bytes", "array"])
def test_packing_that_cannot_finish_writes_nothing(packed):
    data = np.ones(3)
    longs = np.ones(100_000, "l")
    longs[-1] = 2**31
    wide = bytearray(4 * len(longs))
    for cause, call, *arguments in [
        ("take 24 bytes from position 0", MPI.DOUBLE.Pack, data, packed, 0),
        ("take 24 bytes from position 0", MPI.DOUBLE.Unpack, packed, 0, data),
        ("position is -1", MPI.DOUBLE.Pack, data[:1], packed, -1),
        ("give the items as buf", MPI.DOUBLE.Pack, [1.0, 2.0], packed, 0),
        ("packed buffer alone", MPI.DOUBLE.Pack, data[:1], [packed, 16], 0),
        ("read-only", MPI.DOUBLE.Pack, data, bytes(24), 0),
        ("not committed", MPI.DOUBLE.Create_contiguous(1).Pack, data[:1], packed, 0),
        ('give "external32"', MPI.DOUBLE.Pack_external, "native", data[:1], packed, 0),
        ("2147483648 of int64 is too wide", MPI.LONG.Pack_external, "external32", longs, wide, 0),
        ("too wide", MPI.WCHAR.Pack_external, "external32", np.array(["\U0001f600"]), packed, 0),
    ]:
        with refused(cause):
            call(*arguments)
    assert not any(bytes(packed) + wide)
    assert data.all()


def test_a_view_is_packed_at_a_position_even_of_its_own_array():
    data, packed = np.arange(8.0), np.zeros(6)
    assert MPI.DOUBLE.Pack(data[::-2], packed, 8) == 40
    assert packed.tolist() == [0, 7, 5, 3, 1, 0]
    assert MPI.DOUBLE.Pack(data[::-1], data, 0) == 64
    assert data.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]


@alone
async def test_a_bad_spec_is_refused_by_sends_receives_and_collectives(comm):
    data, released, freed = np.zeros(8), memoryview(bytearray(8)), MPI.DOUBLE.Dup()
    released.release()
    freed.Free()
    for cause, spec in [
        ("outside the buffer", [data, 1, MPI.DOUBLE.Create_vector(2, 1, 8).Commit()]),
        ("outside the buffer", [data, 1, MPI.DOUBLE.Create_vector(2, 1, -1).Commit()]),
        ("outside the buffer", [data, 2, MPI.DOUBLE.Create_resized(0, -8).Commit()]),
        ("outside the buffer", [data, 1, 8, MPI.DOUBLE]),
        ("the limit is 2", [data, 2**62, MPI.DOUBLE]),
        ("give an int of 64 bits", [data, 2**64, MPI.DOUBLE]),
        ("the limit is 2", [data, 2**61, MPI.DOUBLE_INT]),
        ("not committed", [data, 1, MPI.DOUBLE.Create_contiguous(2)]),
        ("was freed", [data, 1, freed]),
        ("unavailable", [data, 1, MPI.INTEGER16]),
        ("not a type code", [data, "zz"]),
        ("has gaps", [data[::2], 1, MPI.DOUBLE.Create_vector(2, 1, 2).Commit()]),
        ("addresses from Get_address", [MPI.BOTTOM, 1, MPI.DOUBLE]),
        ("released", released),
        ("Python objects", np.zeros(2, "i4,O")),
        ("Python objects|can't be a buffer", (ctypes.py_object * 2)()),
        ("can't be a buffer.*__dlpack_device__", types.SimpleNamespace(__dlpack__=None)),
        ("GPU", types.SimpleNamespace(__cuda_array_interface__={})),
    ]:
        for call in comm.Send, comm.Recv, comm.Bcast:
            with refused(cause):
                await call(spec, 0)
        with refused(cause):
            await comm.Allgather(spec, np.zeros(64))
    assert not comm.iprobe()


@alone
async def test_pointers_from_ctypes_are_plain_bytes(comm):
    class Node(ctypes.Structure):
        _fields_ = (("Owner", ctypes.c_void_p), ("weight", ctypes.c_double))

    pointers, node = (ctypes.c_void_p * 2)(), Node()
    await comm.Sendrecv((ctypes.c_void_p * 2)(16, 32), 0, recvbuf=pointers)
    await comm.Sendrecv(Node(8, 2.5), 0, recvbuf=node)
    assert (list(pointers), node.Owner, node.weight) == ([16, 32], 8, 2.5)
    assert MPI.Get_address(pointers) == ctypes.addressof(pointers)


@alone
async def test_interleaved_blocks_that_overlap_cannot_be_received(comm):
    recvbuf, spaced = np.zeros(40), MPI.DOUBLE.Create_vector(2, 1, 10)
    for datatype in [
        spaced.Create_hvector(3, 1, 40),
        MPI.Datatype.Create_struct([1, 1, 1], [0, 80, 240], [spaced, spaced, MPI.DOUBLE]),
    ]:
        with refused("overlap"):
            await comm.Irecv([recvbuf, 1, datatype.Commit()], 0)
    with refused("overlap"):
        await comm.Irecv(np.lib.stride_tricks.as_strided(recvbuf, (3, 2), (40, 80)), 0)
    ring = await comm.Create_cart([1], [True])
    sent, types = [np.ones(4), [2, 2], [0, 16], [MPI.DOUBLE] * 2], [spaced.Commit()] * 2
    with refused("blocks 0 and 1 of the receive buffer overlap"):
        await ring.Neighbor_alltoallw(sent, [recvbuf, [1, 1], [0, 80], types])
    await ring.Neighbor_alltoallw(sent, [recvbuf, [1, 1], [0, 8], types])
    assert recvbuf.nonzero()[0].tolist() == [0, 1, 10, 11]


@alone
async def test_overlapping_blocks_can_be_sent_but_not_received(comm):
    data = np.arange(16.0)
    for datatype, count, expected in [
        (MPI.DOUBLE.Create_vector(2, 2, 1), 1, [0, 1, 1, 2]),
        (MPI.DOUBLE.Create_indexed([2, 1, 1], [0, 9, 1]), 1, [0, 1, 9, 1]),
        (MPI.DOUBLE.Create_resized(0, 0), 4, [0, 0, 0, 0]),
    ]:
        spec = [data, count, datatype.Commit()]
        await comm.Sendrecv(spec, 0, recvbuf=(recvbuf := np.ones(4)))
        assert recvbuf.tolist() == expected
        with refused("overlap"):
            await comm.Recv(spec, 0)
    with refused("overlap"):
        await comm.Recv(np.lib.stride_tricks.as_strided(data, (3, 3), (8, 8)), 0)


@alone
async def test_an_operation_must_suit_its_type(comm):
    mixed = MPI.Datatype.Create_struct([1, 1], [0, 8], [MPI.INT, MPI.DOUBLE]).Commit()
    for op, datatype in [
        (MPI.BAND, MPI.DOUBLE.Create_contiguous(2).Commit()),
        (MPI.MAX, MPI.C_DOUBLE_COMPLEX),
        (MPI.SUM, MPI.BYTE),
        (MPI.SUM, MPI.LOGICAL),
        (MPI.LAND, MPI.INTEGER),
        (MPI.SUM, mixed),
        (MPI.MAXLOC, MPI.DOUBLE),
        (MPI.MAXLOC, MPI.TWOCOMPLEX),
    ]:
        with refused("is not defined for"):
            await comm.Allreduce(MPI.IN_PLACE, [np.zeros(2), 1, datatype], op)


@alone
async def test_records_and_times_must_agree(comm):
    for sent, expected in [("i4,f8", "f8,i4"), ("i4,f4", "i4,i4"), ("M8[s]", "M8[ms]")]:
        recvbuf = np.zeros(2, expected)
        with pytest.raises(MPI.MismatchError):
            await comm.Sendrecv(np.ones(2, sent), 0, recvbuf=recvbuf)
        assert not any(recvbuf.tobytes())


def test_a_damaged_description_is_refused_or_stays_in_its_memory():
    datatype = MPI.DOUBLE_INT.Create_indexed([2, 1], [3, 0]).Create_vector(3, 1, 2).Commit()
    dice, outcomes = random.Random(0), set()
    for _ in range(500):
        damaged = bytearray(datatype._describe())
        damaged[dice.randrange(len(damaged))] = dice.randrange(256)
        memory = np.zeros(3000, "u1")
        try:
            buffer = place(Span(memory[1000:2000]), 0, 1, rebuild(bytes(damaged)))
        except MPI.MPIError:
            outcomes.add("refused")
        else:
            buffer.write(0, Span(b"x" * buffer.size), 0, buffer.size)
            outcomes.add("written")
        assert not memory[:1000].any()
        assert not memory[2000:].any()
    assert outcomes == {"refused", "written"}
