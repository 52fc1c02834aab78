"""The small reductions give what numpy gives."""

import itertools

import numpy as np
import pytest

from aiompi.leaf.memory import Span, find_kernel

UFUNCS = [np.add, np.maximum, np.minimum]
DTYPES = [np.dtype(code) for code in ("i4", "i8", "f4", "f8")]


def operands(dtype):
    """Every pair of the type's awkward values."""
    if dtype.kind == "i":
        values = [np.iinfo(dtype).min, -7, -1, 0, 1, np.iinfo(dtype).max]
    else:
        limits = np.finfo(dtype)
        values = [np.nan, -np.inf, limits.min, -0.1, 0, limits.smallest_subnormal, 1, np.inf]
    return np.array(list(itertools.product(values, repeat=2)), dtype).T.copy()


@pytest.mark.parametrize("ufunc", UFUNCS, ids=lambda ufunc: ufunc.__name__)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_kernel_equals_its_ufunc_at_any_alignment_and_in_place(ufunc, dtype):
    kernel = find_kernel(ufunc.__name__, dtype.kind, dtype.itemsize)
    left, right = operands(dtype)
    with np.errstate(all="ignore"):
        expected = ufunc(left, right)
    for offsets, target in itertools.product([(0, 0, 0), (1, 2, 3), (7, 4, 5)], range(3)):
        spans = [
            Span(bytearray(b"<" * offset + array.tobytes() + b">"))
            for offset, array in zip(offsets, [left, right, np.zeros_like(left)], strict=True)
        ]
        out, at = spans[target], offsets[target]
        assert out.combine(at, spans[0], offsets[0], spans[1], offsets[1], left.nbytes, kernel)
        np.testing.assert_array_equal(np.frombuffer(out.read(at, left.nbytes), dtype), expected)
        assert out.read(0, at) + out.read(at + left.nbytes, 1) == b"<" * at + b">"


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
