"""The reductions give what numpy gives."""

import itertools
from functools import partial

import numpy as np
import pytest

from aiompi.leaf.memory import Span, find_kernel

INTEGERS, FLOATS = "bhilBHIL", "efdg"
CODES = {
    np.add: [*INTEGERS, *FLOATS, *"FDG", "m8[s]"],
    np.multiply: [*INTEGERS, *FLOATS, *"FDG"],
    **dict.fromkeys([np.maximum, np.minimum], (*INTEGERS, *FLOATS, "m8[s]", "M8[s]")),
    **dict.fromkeys([np.logical_and, np.logical_or, np.logical_xor], "?" + INTEGERS),
    **dict.fromkeys([np.bitwise_and, np.bitwise_or, np.bitwise_xor], "?" + INTEGERS),
}
KERNELS = [(ufunc, np.dtype(code)) for ufunc, codes in CODES.items() for code in codes]


def operands(dtype):
    """Every pair of the type's awkward values, often enough to fill the widest vectors."""
    if dtype.kind in "iumM":
        limits = np.iinfo(dtype if dtype.kind in "iu" else "i8")
        values = [limits.min, limits.min + 1, -7 if limits.min else 7, 0, 1, 2, limits.max]
    elif dtype.kind == "f":
        limits = np.finfo(dtype)
        values = [np.nan, -np.inf, limits.min, -0.1, 0, limits.smallest_subnormal, 1, np.inf]
    else:
        values = [0, 1] if dtype.kind == "b" else [0, 1, -1j, 2.5 - 3j, complex(np.nan, 1)]
    return np.array(list(itertools.product(values, repeat=2)) * 19, dtype).T.copy()


@pytest.mark.parametrize(("ufunc", "dtype"), KERNELS, ids=str)
def test_a_kernel_equals_its_ufunc_at_any_alignment_and_in_place(ufunc, dtype):
    kernel = find_kernel(ufunc.__name__, dtype.kind, dtype.itemsize)
    left, right = operands(dtype)
    with np.errstate(all="ignore"):
        if ufunc is np.add and dtype.kind == "m":  # it wraps around, where numpy 2.6 raises
            expected = (left.view("i8") + right.view("i8")).view(dtype)
            expected[np.isnat(left) | np.isnat(right)] = "NaT"
        else:
            expected = ufunc(left, right).astype(dtype)
    for offsets, target in itertools.product([(0, 0, 0), (1, 2, 3), (7, 4, 5)], range(3)):
        spans = [
            Span(bytearray(b"<" * offset + array.tobytes() + b">"))
            for offset, array in zip(offsets, [left, right, np.zeros_like(left)], strict=True)
        ]
        out, at = spans[target], offsets[target]
        assert out.combine(at, spans[0], offsets[0], spans[1], offsets[1], left.nbytes, kernel)
        np.testing.assert_array_equal(np.frombuffer(out.read(at, left.nbytes), dtype), expected)
        assert out.read(0, at) + out.read(at + left.nbytes, 1) == b"<" * at + b">"


def precedence(sign, pair):
    value, index = pair
    return (1, sign * value, index) if value == value else (0, 0, index)


@pytest.mark.parametrize("code", INTEGERS + FLOATS)
def test_a_location_goes_to_nan_then_to_the_better_value_then_to_the_lower_index(code):
    values = operands(np.dtype(code))[:, :192]
    for index, (name, sign) in itertools.product("bHiIlL", [("minloc", 1), ("maxloc", -1)]):
        pairs = np.empty(values.shape, f"{code},{index}")
        pairs["f0"], pairs["f1"] = values, np.random.default_rng(0).integers(-2, 2, values.shape)
        expected = [
            min(both, key=partial(precedence, sign)) for both in zip(*pairs.tolist(), strict=True)
        ]
        left, right = (Span(each.view("u1")) for each in pairs)
        kernel = find_kernel(name, values.dtype.kind, values.itemsize, np.dtype(index))
        assert left.combine(0, left, 0, right, 0, left.nbytes, kernel)
        for field, wanted in zip(("f0", "f1"), zip(*expected, strict=True), strict=True):
            np.testing.assert_array_equal(pairs[0][field], np.array(wanted, pairs.dtype[field]))


@pytest.mark.parametrize("shift", [-8, 8])
def test_an_operand_that_overlaps_the_result_in_part_is_read_first(shift):
    data = np.arange(100)
    expected, span = data[1:-1] + np.roll(data, -shift // 8)[1:-1], Span(data)
    assert span.combine(8, span, 8, span, 8 + shift, 98 * 8, find_kernel("add", "i", 8))
    np.testing.assert_array_equal(data[1:-1], expected)


def test_a_part_of_an_element_is_left_alone():
    out, ones = Span(bytearray(7)), Span(b"\1" * 7)
    assert out.combine(0, ones, 0, ones, 0, 7, find_kernel("add", "i", 4))
    assert out.read(0, 7) == b"\2\2\2\2\0\0\0"


@pytest.mark.parametrize("offsets", [(1, 0, 0), (0, 1, 0), (0, 0, 1), (-1, 0, 0)])
def test_each_operand_is_checked_for_bounds(offsets):
    span = Span(bytearray(8))
    with pytest.raises(IndexError):
        span.combine(offsets[0], span, offsets[1], span, offsets[2], 8, find_kernel("add", "i", 8))


def test_a_kernel_does_not_write_to_read_only_memory():
    span = Span(b"\1" * 8)
    with pytest.raises(TypeError, match="read-only"):
        span.combine(0, span, 0, span, 0, 8, find_kernel("add", "i", 8))
