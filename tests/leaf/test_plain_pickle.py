"""The compiled writer and reader of plain pickles agree with `pickle`."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aiompi.leaf import plain_pickle
from aiompi.leaf.memory import Span

pytestmark = pytest.mark.skipif(plain_pickle.dumps(0) is None, reason="needs the C leaf")

ATOMS = st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats() | st.text()
VALUES = st.recursive(
    ATOMS | st.binary(),
    lambda each: st.lists(each) | st.lists(each).map(tuple) | st.dictionaries(ATOMS, each),
)


def assert_as_pickle(value):
    data = pickle.dumps(value, 5)
    assert plain_pickle.dumps(value) == data
    assert pickle.dumps(plain_pickle.loads(Span(data)), 5) == pickle.dumps(pickle.loads(data), 5)


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_plain_data_and_shared_references(value):
    assert_as_pickle(value)
    assert_as_pickle([value, (value,), {1: value}])


def test_the_limits_of_each_opcode():
    numbers = [sign * 2**bits + step for bits in range(63) for sign in (1, -1) for step in (-1, 0)]
    names, cycle = [str(number) for number in range(10, 400)], []
    cycle.append(cycle)
    lists = [[0] * length for length in (1000, 1001, 2000)]
    for value in *numbers, "x" * 255, "x" * 256, bytes(256), names + names, cycle, *lists:
        assert_as_pickle(value)


def test_all_else_is_left_to_pickle():
    deep, through_tuple = [], ([],)
    through_tuple[0].append(through_tuple)
    for _ in range(200):
        deep = [deep, 0]
    for value in 2**63, "\ud800", {1}, [1, 1j], deep, through_tuple:
        assert plain_pickle.dumps(value) is None
        assert plain_pickle.loads(Span(pickle.dumps(value, 5))) is NotImplemented
    assert plain_pickle.dumps([0.5] * 8000) is plain_pickle.dumps(bytes(70000)) is None


def test_a_damaged_pickle_gives_what_pickle_gives_or_nothing():
    data = pickle.dumps({"a": [1, 2**40, (0.5, "a")], "b": (1, 2, 3, b"x"), "c": [[]]}, 5)
    cut = [data[:length] for length in range(len(data))]
    changed = [
        data[:place] + bytes([byte]) + data[place + 1 :]
        for place in range(11, len(data))
        for byte in b"(.ahejstu]})\x00\x85\x87\x8a\x94\xff"
    ]
    for damaged in cut + changed:
        if (value := plain_pickle.loads(Span(damaged))) is not NotImplemented:
            assert repr(value) == repr(pickle.loads(damaged))
