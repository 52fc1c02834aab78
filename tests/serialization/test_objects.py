"""Objects arrive equal and of the same type."""

import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import fractions
import http
import io
import pickle
import random
import re
import types
import uuid
import weakref

import msgpack
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy

import aiompi as MPI
from aiompi.leaf.memory import Span
from aiompi.serialization import framing, markers
from aiompi.serialization.codec import Codec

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
@pytest.mark.parametrize("count", [0, 6, 60_000])
async def test_a_memoryview_arrives_with_its_format_and_shape(comm, count):
    numbers = np.arange(float(count))
    views = [memoryview(numbers.tobytes()), memoryview(bytearray(count))[::2]]
    views += [numbers.data, numbers.reshape(-1, 3).T.data, numbers.astype(">i4").data]
    for view in views:
        by_pickle = await round_trip(comm, [view, Parcel(0), np.array([None])])
        for got in await round_trip(comm, view), by_pickle[0], await comm.bcast(view):
            assert type(got) is memoryview
            assert (got.format, got.shape, got.readonly) == (view.format, view.shape, view.readonly)
            assert got.tobytes() == view.tobytes()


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


UNION = np.dtype((np.int32, {"low": ("i2", 0), "high": ("i2", 2)}))
WITH_UNIT = np.dtype("f8", metadata={"unit": "m"})
ODD_DTYPES = [
    *(UNION, WITH_UNIT, np.dtype("u1", metadata={}), np.dtype((np.record, RECORD))),
    *(np.dtype([("x", WITH_UNIT)]), np.dtype([("x", WITH_UNIT, 2)]), np.dtype([("x", UNION)])),
    *(np.dtype([(("title", "x"), "f4")]), np.dtype([(np.str_("x"), "f4")]), np.dtype("V3")),
    np.dtype([("x", "u1"), ("y", "f8")], align=True),
    np.dtype({"names": ["x", "y"], "formats": ["i2", "u4"], "offsets": [2, 0], "itemsize": 9}),
]
VIEWS = [np.asarray, np.transpose, np.flip, lambda array: np.broadcast_to(array, (2, *array.shape))]


@st.composite
def arrays(draw):
    dtype = draw(st.sampled_from(ODD_DTYPES) | st_numpy.nested_dtypes(max_leaves=3))
    shape = draw(st.sampled_from([(), (0, 2), (3,), (2, 3), (70_000 // max(dtype.itemsize, 1), 1)]))
    array = np.zeros(shape, dtype)
    array.reshape(-1).view(np.uint8)[::4] = np.arange(0, array.nbytes, 4) % 127
    return np.asarray(draw(st.sampled_from(VIEWS))(array))


LONG = ["é" * 2000, b"a" * 2000, "s" * 70_000, b"b" * 40_000, b"c" * 70_000]
PICKLED_EXACTLY = [each for each in HASHABLE if type(each) is not np.longlong] + LONG
KEYS = st.sampled_from(PICKLED_EXACTLY) | st.text() | st.integers() | st.floats(allow_nan=False)
LEAVES = KEYS | arrays() | st.sampled_from([0, 5, 70_000]).map(bytearray)
OBJECTS = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.lists(inner, max_size=3).map(tuple),
        st.dictionaries(KEYS, inner, max_size=3),
        st.sets(KEYS, max_size=3),
        st.builds(Parcel, inner),
        inner.map(lambda item: [item] * 40),
    ),
    max_leaves=6,
)


def facts(dtype):
    """All that tells two dtypes apart, most of which == ignores."""
    fields = [(name, facts(t), *rest) for name, (t, *rest) in (dtype.fields or {}).items()]
    items = dtype.subdtype and (facts(dtype.base), dtype.shape)
    return repr((dtype.type, dtype.str, dtype.metadata, dtype.isalignedstruct, fields, items))


def contents(array):
    """The bytes, without a record's padding."""
    names = array.dtype.names
    return [contents(array[name]) for name in names] if names else array.tobytes()


def outline(value, seen):
    """Equal for equal objects of the same types, whose mutable parts are shared alike."""
    if isinstance(value, list | dict | set | bytearray | np.ndarray | Parcel):
        if id(value) in seen:
            return seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray):
        return facts(value.dtype), value.shape, contents(value)
    if isinstance(value, set):
        return sorted(map(repr, value))
    if isinstance(value, dict | Parcel):
        pairs = (value if isinstance(value, dict) else vars(value)).items()
        return type(value), [(repr(key), outline(item, seen)) for key, item in pairs]
    if isinstance(value, list | tuple):
        return type(value), [outline(item, seen) for item in value]
    return type(value), value if isinstance(value, str | bytes | bytearray) else repr(value)


class ContiguousPickler(pickle.Pickler):
    """numpy's pickle of a strided array loses its byte order, and ours must not."""

    def reducer_override(self, value):
        if type(value) is not np.ndarray:
            return NotImplemented
        return np.ndarray, (value.shape, value.dtype, value.tobytes())


def bytes_of(message):
    wire = bytearray()
    while len(wire) < message.size:
        piece = message.piece(len(wire), 50_000)
        wire += piece.view(0, piece.nbytes)
    return wire


def through(codec, value):
    """The object that arrives, and the length of its message."""
    message = codec.encode(value)
    return codec.decode(Span(bytes_of(message))), message.size


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(OBJECTS)
@example([np.ones(2, dtype) for dtype in ODD_DTYPES[-2:]] * 2)
def test_an_object_arrives_as_from_a_pickle_in_a_message_of_about_that_size(value):
    file = io.BytesIO()
    ContiguousPickler(file, 5).dump(value)
    expected = outline(pickle.loads(file.getvalue()), {})
    for allow_pickle in True, False:
        try:
            got, size = through(Codec(allow_pickle), value)
        except TypeError as error:
            if allow_pickle or "needs pickle" not in str(error):
                raise
        else:
            assert outline(got, {}) == expected
            assert size <= 3 * file.tell() + 2048


@pytest.mark.parametrize("dtype", ODD_DTYPES, ids=str)
def test_a_dtype_arrives_as_from_a_pickle(dtype):
    got, _ = through(Codec(True), np.ones(3, dtype))
    assert facts(got.dtype) == facts(pickle.loads(pickle.dumps(dtype))) == facts(dtype)


WIDE_RECORD = np.dtype([(f"field {number}", "u1") for number in range(100)])
SHARED = ["s" * 100_000, b"b" * 100_000, "é" * 900, b"b" * 20, 1j, np.float64(1), tuple(range(99))]


@pytest.mark.parametrize("allow_pickle", [True, False])
def test_what_an_object_shares_travels_once(allow_pickle):
    doubled = [bytearray(1000)]
    for _ in range(12):
        doubled = [doubled, doubled]
    values = [doubled, [np.zeros(1, WIDE_RECORD) for _ in range(100)]]
    for shared in SHARED:
        values += [[{"id": i, "data": shared} for i in range(300)], [shared] * 1000]
        values += [[{shared: i} for i in range(60)]]
    for value in values:
        got, size = through(Codec(allow_pickle), value)
        assert size <= 3 * len(pickle.dumps(value, 5)) + 1024
        assert outline(got, {}) == outline(value, {})


@pytest.mark.parametrize("allow_pickle", [True, False])
def test_sharing_is_kept_where_nothing_else_refers_to_the_item(allow_pickle):
    for pair in [[1]] * 2, ([1],) * 2, dict.fromkeys([0, 1], [1]):  # noqa: RUF024
        got, _ = through(Codec(allow_pickle), pair)
        assert got[0] is got[1]


def test_without_pickle_a_cycle_is_refused():
    cycle = {"list": []}
    cycle["list"].append(cycle)
    with pytest.raises(TypeError, match="a cycle"):
        Codec(False).encode(cycle)


class Plain:
    class Inner:
        pass

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def method(self):
        pass


class Slotted:
    __slots__ = ("__dict__", "first", "second")

    def __init__(self, **attributes):
        for name, item in attributes.items():
            setattr(self, name, item)


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: object


class Reduces:
    """Pickles as it is told to."""

    def __init__(self, reduce):
        self.reduce = reduce

    def __reduce__(self):
        return self.reduce()


class HasState(Plain):
    def __getstate__(self):
        return self.state

    def __setstate__(self, state):
        self.restored = state


class SetsState(Plain):
    def __setstate__(self, state):
        self.restored = state


class HasNewArguments(Plain):
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.allocated = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size + 1}

    def __getstate__(self):
        return {"size": self.size}


class Registered(Plain):
    pass


class Table(dict):
    pass


class Child:
    def __init__(self, parent):
        self.parent = weakref.ref(parent)

    def __reduce__(self):
        return Parcel, (self.parent(),)


copyreg.pickle(Registered, lambda value: (Parcel, ("registered",)))


def graph(value, seen):
    """Equal for objects that pickle takes apart alike, with the same mutable parts shared."""
    if isinstance(value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc):
        return value
    if type(value) in (int, float, bool, str, bytes, type(None), type(...)):
        return type(value), value
    if type(value) is tuple:
        return tuple(graph(item, seen) for item in value)
    if id(value) in seen:
        return seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if type(value) in (list, set, dict):
        return type(value), graph(tuple(value.items() if type(value) is dict else value), seen)
    if isinstance(value, Plain):
        return type(value), graph(tuple(vars(value).items()), seen)
    reduced = copyreg.dispatch_table.get(type(value), lambda each: each.__reduce_ex__(2))(value)
    return graph((*reduced[:3], *(tuple(more or ()) for more in reduced[3:])), seen)


def instances():
    table, stack = Table(a=1), Stack([1, "two"])
    table.note = stack.note = ["both"]
    one_dict = [Plain(), Plain()]
    one_dict[0].__dict__ = one_dict[1].__dict__ = {"inner": [1]}
    return [
        *(Plain(), Plain(a=1, bb=[2], ccc="three"), Plain.Inner(), Plain().method, one_dict),
        *([Slotted(), Slotted(first=1), Slotted(second=2, other=3)], Frozen([1]), table, stack),
        *(HasState(state=state) for state in (None, False, {}, (1, 2), {"a": 1})),
        *(SetsState(), SetsState(a=1), HasNewArguments(size=1), Registered(), Colour.RED),
        *(collections.defaultdict(list, a=[1]), collections.Counter("aab"), Point([], ())),
        *(collections.deque([1, 2], 5), collections.OrderedDict(b=1, a=2), iter([1, 2])),
        *(KeyError("key"), re.compile("a+"), uuid.UUID(int=1 << 100), slice(1, None), ...),
        *(type(None), np.add, graph, Plain.method, datetime.datetime.max.replace(year=2000)),
        Reduces(lambda: (Plain, (), {"a": 1}, None, None, SetsState.__setstate__)),
        Reduces(lambda: (Plain, (), {1: "not a name"})),
        [Plain(), Plain(left_out=1, __getstate__=dict)],
        [Plain(), Plain(__reduce_ex__=range(3).__reduce_ex__)],
    ]


def cycles():
    nodes = [Plain(number=number) for number in range(60)]
    for node, following in zip(nodes, nodes[1:] + nodes[:1], strict=True):
        node.next, node.near = following, {nodes[0]}
    through_tuple, table, stack = ([],), Table(), Stack()
    through_tuple[0].append(through_tuple)
    table["self"] = table
    stack.append(stack)
    return [nodes[0], through_tuple, table, stack]


def references_made_while_encoding():
    inner = {"only here": [1]}
    parents = [Plain()]
    return [[inner, Reduces(lambda: (Parcel, (dict(inner),)))], [parents, Child(parents[0])]]


@pytest.mark.parametrize("make", [instances, cycles, references_made_while_encoding])
@pytest.mark.parametrize("by_pickle", [False, True])
def test_other_objects_arrive_as_from_a_pickle(make, by_pickle, monkeypatch):
    monkeypatch.setattr(markers, "PICKLE_IS_FASTER", by_pickle)
    codec = Codec(True)
    for value in make():
        for wrapped in value, [value, value]:
            expected = graph(pickle.loads(pickle.dumps(wrapped, 5)), {})
            assert graph(through(codec, wrapped)[0], {}) == expected


def test_a_cycle_that_only_the_call_refers_to_stays_one():
    def cycle():
        made = []
        made.append(made)
        return made

    codec = Codec(True)
    got = codec.decode(codec.encode(cycle()))
    assert got[0] is got


def test_a_rank_that_refuses_pickle_refuses_every_instance_and_cycle():
    plain_cycle = []
    plain_cycle.append(plain_cycle)
    for value in [*instances(), *cycles(), plain_cycle, pickle.PickleBuffer(b"")]:
        with pytest.raises((TypeError, ValueError), match="allow_pickle"):
            Codec(False).decode(Codec(True).encode(value))


def test_an_object_that_fails_or_changes_leaves_the_codec_usable(monkeypatch):
    monkeypatch.setattr(markers, "PICKLE_IS_FASTER", False)
    codec, growing = Codec(True), []
    growing.append(Reduces(lambda: growing.append(1) or (int, ())))
    for bad in lambda: 0, Reduces(lambda: 1), Reduces(lambda: (1, ())), (n for n in ()), growing:
        with pytest.raises((pickle.PicklingError, AttributeError, TypeError, RuntimeError)):
            codec.encode(["before", bad])
        assert through(codec, ["after"] * 2)[0] == ["after"] * 2
    nested = Reduces(lambda: (list, (through(codec, ["inner"] * 2)[0],)))
    assert through(codec, ["outer", nested, "outer"])[0] == ["outer", ["inner"] * 2, "outer"]


@pytest.mark.parametrize("last", ["a", "\xff", "\u20ac", "\ud83d\ude00", "\U0010ffff"])
@pytest.mark.parametrize("length", [0, 1, 30, 31, 255, 256, 65_535, 70_001])
def test_a_string_of_any_width_and_length_arrives_equal(last, length):
    text = "x" * length + last
    got, _ = through(Codec(False), text)
    assert (got, hash(got), got.isascii()) == (text, hash(text), text.isascii())


def test_a_string_that_is_not_stored_in_its_least_width_is_refused():
    def decode(width, stored):
        return Codec(False).decode(Span(bytes([0xC7, len(stored), 14 + width]) + stored))

    assert decode(1, b"\xe9") == "é"
    bad = [(0, b"\xff"), (1, b"a"), (2, bytes(2)), (2, b"abc"), (3, b"abc"), (4, b"\xff" * 4)]
    for width, stored in bad:
        with pytest.raises(ValueError, match=r"width|size|range"):
            decode(width, stored)


def test_numbers_at_every_boundary_arrive_equal_and_are_msgpack():
    numbers = [sign * (1 << bits) + by for bits in range(131) for sign in (1, -1) for by in (-1, 0)]
    assert through(Codec(False), numbers)[0] == numbers
    plain = {"numbers": [n for n in numbers if abs(n) < 2**63 - 1], "rest": [1.5, None, b"b", True]}
    assert Codec(False).decode(Span(msgpack.packb(plain))) == plain
    message = Codec(False).encode(plain["numbers"])
    assert msgpack.unpackb(message.read(0, message.size))[1] == plain["numbers"]


def test_more_shared_values_than_two_bytes_can_number():
    words = [f"w{number}" for number in range(66_000)]
    assert through(Codec(False), words + words[-3:])[0] == words + words[-3:]


@pytest.mark.parametrize("count", [10, 20_000])
def test_nothing_refers_to_a_read_only_message(count):
    array = np.arange(float(count))
    for value in array, Parcel(array), [array, ([],) * 2, cycles()[1]]:
        memory = bytes_of(Codec(True).encode(value))
        span = Span(memory)
        span.freeze()
        got = Codec(True).decode(span)
        span.release()
        memory.clear()  # which fails while anything has a view of it
        got = got.content if type(got) is Parcel else got[0] if type(got) is list else got
        assert np.array_equal(got, array)
        assert got.flags.writeable


@pytest.mark.parametrize("character", ["a", "\xe9", "\u20ac", "\U0001f600"])
def test_a_long_string_is_rebuilt_in_slices(character):
    message = Codec(False).encode({"text": character * 100_000})
    assert not message.borrowed
    wire = bytes_of(message)
    splitting, steps = framing.split_in_slices(Span(wire), 10_001), 0
    try:
        while next(splitting) is None:
            steps += 1
    except StopIteration as end:
        parts = end.value
    assert steps >= 9
    assert Codec(False).decode(Span(wire), parts) == {"text": character * 100_000}
