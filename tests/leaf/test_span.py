"""The compiled `Span` and its portable twin keep the same promises."""

import random
import runpy
import weakref
from pathlib import Path

import numpy as np
import pytest

from aiompi.leaf import memory

PORTABLE = runpy.run_path(str(Path(memory.__file__).with_name("memory.py")))["Span"]
HUGE = (1 << 63) - 1


@pytest.fixture(params=[memory.Span, PORTABLE], ids=["installed", "portable"])
def Span(request):
    return request.param


def contents(span):
    return span.read(0, span.nbytes)


@pytest.mark.parametrize(
    ("owner", "readonly"),
    [
        (b"bytes", True),
        (bytearray(b"bytearray"), False),
        (memoryview(b"a view")[2:], True),
        (np.arange(6.0).reshape(2, 3), False),
        (np.array(7, np.int16), False),
        (np.empty((0, 3)), False),
        (b"", True),
    ],
    ids=["bytes", "bytearray", "view", "matrix", "scalar", "empty-matrix", "empty-bytes"],
)
def test_a_span_covers_all_the_bytes_of_a_buffer(Span, owner, readonly):
    span = Span(owner)
    assert (contents(span), span.readonly) == (memoryview(owner).tobytes(), readonly)


@pytest.mark.parametrize("owner", ["text", np.arange(6)[::2], np.ones((2, 3), order="F")])
def test_what_is_no_contiguous_buffer_is_refused_and_changes_nothing(Span, owner):
    span = Span(b"before")
    with pytest.raises(TypeError):
        span.hold(owner)
    assert contents(span) == b"before"


@pytest.mark.parametrize(
    ("offset", "nbytes"), [(-1, 1), (0, -1), (0, 17), (16, 1), (17, 0), (HUGE, 1), (1, HUGE)]
)
def test_no_access_reaches_outside_the_span(Span, offset, nbytes):
    owner = bytearray(b"." * 48)
    span, roomy = Span(), Span(bytearray(64))
    span.narrow(Span(owner), 16, 16)
    for access in (
        lambda: span.read(offset, nbytes),
        lambda: span.view(offset, nbytes),
        lambda: Span().narrow(span, offset, nbytes),
        lambda: span.write(offset, roomy, 0, nbytes),
        lambda: roomy.write(0, span, offset, nbytes),
    ):
        with pytest.raises(IndexError, match="outside a span"):
            access()
    assert (owner, contents(roomy)) == (b"." * 48, bytes(64))


@pytest.mark.parametrize("offset", [-1, 9, HUGE])
def test_no_word_reaches_outside_the_span(Span, offset):
    span = Span(bytearray(16))
    with pytest.raises(IndexError):
        span.word(offset)
    with pytest.raises(IndexError):
        span.set_word(offset, 1)


@pytest.mark.parametrize("value", [-1, 0, HUGE, -HUGE - 1])
def test_a_word_is_a_native_integer_at_any_alignment(Span, value):
    for offset in range(9):
        span = Span(bytearray(b"." * 16))
        span.set_word(offset, value)
        assert span.word(offset) == value
        assert contents(span) == b"." * offset + np.int64(value).tobytes() + b"." * (8 - offset)


def test_read_only_memory_stays_so_in_parts_and_views(Span):
    owner = bytes(range(16))
    part = Span()
    part.narrow(Span(owner), 4, 8)
    with pytest.raises(TypeError, match="read-only"):
        part.write(0, Span(b"x"), 0, 1)
    with pytest.raises(TypeError, match="read-only"):
        part.set_word(0, 1)
    assert part.view(0, 8).readonly
    assert owner == bytes(range(16))


def test_a_view_writes_through_and_outlives_the_spans_next_use(Span):
    array = np.zeros(8, np.uint8)
    span, alive = Span(array), weakref.ref(array)
    view = span.view(2, 3)
    del array
    span.hold(b"something else")
    view[:] = b"abc"
    assert alive().tobytes() == b"\0\0abc\0\0\0"
    del view
    assert alive() is None


def test_a_bytearray_cannot_be_resized_under_a_span(Span):
    owner = bytearray(8)
    span = Span(owner)
    span.narrow(span, 2, 2)
    with pytest.raises(BufferError):
        owner.clear()
    span.hold(b"")
    owner.clear()


@pytest.mark.parametrize("nbytes", [0, 1, (1 << 20) - 1, 1 << 20])
def test_allocated_memory_is_writable_to_its_end(Span, nbytes):
    data = random.Random(nbytes).randbytes(nbytes)
    span = Span(b"read-only")
    span.allocate(nbytes)
    span.write(0, Span(data), 0, nbytes)
    assert contents(span) == data


def test_a_negative_size_cannot_be_allocated(Span):
    with pytest.raises(ValueError, match="negative"):
        Span().allocate(-1)


@pytest.mark.parametrize("code", "?bBhHiIlLefdgFD")
@pytest.mark.parametrize("shape", [(), (0,), (5,)])
def test_flat_native_numbers_are_held_with_their_type(Span, code, shape):
    array, span = np.ones(shape, code), Span()
    assert span.hold_numbers(array) == array.dtype.num
    assert (contents(span), span.readonly) == (array.tobytes(), False)
    array.flags.writeable = False
    span.hold_numbers(array)
    assert span.readonly


@pytest.mark.parametrize(
    "array",
    [
        np.ones((2, 2), order="F"),
        np.ones(4)[::2],
        np.ones(4)[::-1],
        np.ones(2, np.dtype(float).newbyteorder()),
        np.array(["text"]),
        np.array([None]),
        np.zeros(2, "m8[s]"),
        np.zeros(2, "i4,f4"),
    ],
    ids=["Fortran", "strided", "reversed", "swapped", "text", "objects", "durations", "records"],
)
def test_other_arrays_are_left_alone(Span, array):
    span = Span(b"before")
    assert (span.hold_numbers(array), contents(span)) == (-1, b"before")


def test_spans_overlap_only_if_they_share_a_byte(Span):
    whole, parts = Span(bytearray(5)), []
    for start in range(6):
        for stop in range(start, 6):
            parts.append((Span(), set(range(start, stop))))
            parts[-1][0].narrow(whole, start, stop - start)
    for one, its in parts:
        for other, others in parts:
            assert one.overlaps(other) == bool(its & others)
    assert not whole.overlaps(Span(bytearray(5)))


def test_copies_within_a_span_agree_with_slice_assignment(Span):
    generator = random.Random(1)
    for _ in range(500):
        model = bytearray(generator.randbytes(100))
        span, nbytes = Span(model.copy()), generator.randint(0, 100)
        target, source = (generator.randint(0, 100 - nbytes) for _ in range(2))
        span.write(target, span, source, nbytes)
        model[target : target + nbytes] = model[source : source + nbytes]
        assert contents(span) == model


@pytest.mark.parametrize("widths", [[8] * 9, [4] * 9, [8, 8, 4, 4, 8], range(1, 70)], ids=str)
def test_runs_are_copied_up_to_a_negative_offset_and_checked_for_bounds(Span, widths):
    starts, count = np.cumsum([0, *widths]), len(widths)
    table = np.stack([2 * starts, starts], axis=1)
    data = np.random.default_rng(0).bytes(2 * starts[-1])
    expected = b"".join(data[2 * at : 2 * at + n] for at, n in zip(starts, widths, strict=False))
    packed, blank = Span(bytearray(len(expected))), Span(bytearray(len(data)))
    assert Span(data).copy_runs(0, packed, 0, Span(table), 0, count, False) == count
    assert blank.copy_runs(0, packed, 0, Span(table), 0, count, True) == count
    assert contents(packed) == expected
    assert sum(contents(blank)) == sum(expected)
    for origin, base in (widths[-1] + 1, 0), (0, 1):
        with pytest.raises(IndexError):
            blank.copy_runs(origin, packed, base, Span(table), 0, count, True)
    table[3, 0] = -1
    assert blank.copy_runs(0, packed, 0, Span(table), 0, count, True) == 3


def test_an_unknown_kernel_says_so_and_writes_nothing(Span):
    out, ones = Span(bytearray(8)), Span(b"\1" * 8)
    assert not out.combine(0, ones, 0, ones, 0, 8, memory.find_kernel("maximum", "c", 16))
    assert contents(out) == bytes(8)


@pytest.mark.parametrize("nbytes", [2047, 2048, 2049, 5000])
def test_long_writes_are_exact_at_any_alignment_and_overlap(Span, nbytes):
    original = np.random.default_rng(0).bytes(16384)
    for start in (0, 1, 31, 33, 4000 - nbytes // 2, 3999, 4001, 4000 + nbytes, 10_003):
        data, expected = bytearray(original), bytearray(original)
        Span(data).write(start, Span(data), 4000, nbytes)
        expected[start : start + nbytes] = original[4000 : 4000 + nbytes]
        assert data == expected
