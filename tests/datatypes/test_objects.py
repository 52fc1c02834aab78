"""Objects arrive equal and of the same type."""

import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import http
import random

import numpy as np
import pytest

import aiompi as MPI

alone = pytest.mark.ranks(1, timeout=20)
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Parcel:
    content: object


class Colour(enum.StrEnum):
    RED = "red"


class Stack(list):
    pass


RECORD = np.dtype([("id", ">i2"), ("position", "f4", (3,)), ("inner", [("flag", "?")])])
HASHABLE = [
    *(None, True, False, 0, -1, 2**63 - 1, 2**63, 2**64 - 1, 2**64, -(2**63), -(2**63) - 1, 10**40),
    *(0.0, -0.0, 1.5, float("inf"), 1j, "", "café", "\ud800", b"", b"\xc1", (), (1, (2,))),
    *(frozenset({1}), np.float32(1.5), np.float64(2), np.int8(-1), np.bool_(True), np.longlong(3)),
]
ARRAYS = [
    *(np.arange(6).astype(code) for code in ["?", "u1", ">i4", "q", "e", "g", "D", "S3", "U2"]),
    *(np.arange(3).astype(code) for code in ["M8[s]", "m8[ms]"]),
    *(np.array(1.5), np.empty((0, 3)), np.ones(2, RECORD), np.broadcast_to(np.arange(2), (3, 2))),
    *(np.arange(24).reshape(2, 3, 4).T, np.arange(24).reshape(4, 6)[::-1, ::2], np.arange(9000.0)),
]
WITHOUT_PICKLE = [*HASHABLE, *ARRAYS, [], {}, set(), bytearray(b"ab"), b"x" * 70_000, "y" * 70_000]
WITH_PICKLE = [
    *(Point(1, 2), Parcel([1]), Colour.RED, http.HTTPStatus.OK, Stack([1]), range(3), len, int),
    *(collections.OrderedDict(a=1), collections.deque([1]), datetime.date(2000, 1, 2)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), np.array([None, "a"]), np.str_("a")),
    *(np.datetime64("2000-01-02"), np.ma.masked_array([1, 2], [0, 1])),
]


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray):
        assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
        assert np.array_equal(got, sent) if sent.dtype == RECORD else got.tolist() == sent.tolist()
        assert got.flags.writeable
        assert got.flags.aligned
    elif isinstance(sent, dict):
        assert_same(list(got.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, set | frozenset):
        assert_same(sorted(got, key=repr), sorted(sent, key=repr))
    else:
        assert (got, repr(got)) == (sent, repr(sent))


def nested(rng, leaves, depth):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(leaves)
    kind, count = rng.choice([list, tuple, dict, set]), rng.randrange(5)
    if kind is set:
        return set(rng.sample(HASHABLE, count))
    items = [nested(rng, leaves, depth - 1) for _ in range(count)]
    return (
        dict(zip(rng.sample(HASHABLE, count), items, strict=True)) if kind is dict else kind(items)
    )


async def round_trip(comm, value):
    return await comm.sendrecv(value, comm.rank, source=comm.rank)


@alone
async def test_each_type_arrives_as_itself_alone_and_beside_a_pickle(comm):
    for value in WITHOUT_PICKLE + WITH_PICKLE:
        for wrapped in [value, [value], {"key": value}, [value, Parcel(0)]]:
            assert_same(await round_trip(comm, wrapped), wrapped)


@pytest.mark.ranks(2, transport=["shm", "tcp"])
async def test_random_nested_objects_arrive_as_themselves(comm):
    rng = random.Random(7)
    for number in range(300):
        value = nested(rng, [HASHABLE, WITHOUT_PICKLE, WITHOUT_PICKLE + WITH_PICKLE][number % 3], 4)
        assert_same(await comm.sendrecv(value, 1 - comm.rank), value)


@alone
async def test_shared_references_cycles_and_deep_nesting_survive(comm):
    for shared in [[1], {}, np.zeros(2), bytearray(1)]:
        got = await round_trip(comm, [shared, {"again": shared}])
        assert got[0] is got[1]["again"]
    cycle, deep = [], []
    cycle.append(cycle)
    got = await round_trip(comm, cycle)
    assert got[0] is got
    for _ in range(250):
        deep = [deep]
    assert await round_trip(comm, deep) == deep


@alone
@pytest.mark.parametrize("count", [4, 100_000])
async def test_arrays_arrive_writable_in_their_order_and_apart_from_the_original(comm, count):
    original = np.ones((2, count), order="F")
    frozen = original.view()
    frozen.flags.writeable = False
    for array in [original, frozen]:
        inside = await round_trip(comm, Parcel(array))
        for got in [await round_trip(comm, array), inside.content, await comm.bcast(array)]:
            assert got.flags.f_contiguous
            got[:] = 0
    assert original.all()


@pytest.mark.ranks(2)
async def test_without_pickle_plain_types_and_arrays_travel_and_the_rest_is_refused(comm):
    await MPI.leave()
    comm = await MPI.join(allow_pickle=comm.rank == 0)
    for value in [*WITHOUT_PICKLE, WITHOUT_PICKLE]:
        assert_same(await comm.sendrecv(value, 1 - comm.rank), value)
    if comm.rank == 0:
        await comm.send(Parcel(1), 1)
        await comm.send("next", 1)
        return
    for value in WITH_PICKLE:
        with pytest.raises(TypeError, match="allow_pickle"):
            await comm.send([value], 0)
    with pytest.raises(MPI.MPIError, match="allow_pickle"):
        await comm.recv()
    assert await comm.recv() == "next"
