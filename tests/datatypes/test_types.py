"""Predefined types, numpy dtypes, external32, and types that are huge or deep."""

import struct
import tracemalloc

import numpy as np
import pytest

import aiompi as MPI
from aiompi.datatypes import external32
from aiompi.datatypes.specs import parse_spec

PORTABLE = "external32"


def external(datatype, data):
    packed = bytearray(datatype.Pack_external_size(PORTABLE, len(data)))
    assert datatype.Pack_external(PORTABLE, data, packed, 0) == len(packed)
    back = np.zeros_like(data)
    assert datatype.Unpack_external(PORTABLE, packed, 0, back) == len(packed)
    return bytes(packed), back


def test_pairs_are_laid_out_as_c_lays_them_out():
    for name, code in {"SHORT": "h", "LONG": "l", "FLOAT": "f", "DOUBLE": "d"}.items():
        pair = getattr(MPI, f"{name}_INT")
        assert pair.extent == struct.calcsize(f"{code}i0{code}")
        assert pair.true_extent == struct.calcsize(f"{code}i")
        assert MPI.Datatype.Get_value_index(getattr(MPI, name), MPI.INT) == pair


def test_a_structs_bounds_enclose_resized_and_empty_fields():
    for field in MPI.CHAR.Create_resized(0, 1), MPI.CHAR.Create_contiguous(0):
        assert MPI.Datatype.Create_struct([1, 1], [0, 20], [MPI.DOUBLE, field]).Get_extent() == (
            0,
            24,
        )


def test_half_precision_complex_numbers_multiply():
    product = np.array([3, 4], "f2")
    MPI.PROD.Reduce_local([np.array([1, 2], "f2"), MPI.COMPLEX4], [product, MPI.COMPLEX4])
    assert product.tolist() == [-5, 10]


def test_a_regular_type_takes_no_memory_for_its_blocks():
    MPI.DOUBLE.Create_vector(2, 1, 2).Commit()
    tracemalloc.start()
    try:
        huge = MPI.DOUBLE_INT.Create_vector(10**9, 2, 3).Create_vector(1000, 1, -2).Commit()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert huge.size == 24 * 10**12
    assert peak < 50_000


def test_a_message_resumes_past_4_gib():
    message = parse_spec(np.broadcast_to(np.arange(251, dtype="u1"), (1 << 25, 251)), False)
    position = (1 << 32) + 12345
    piece = message.piece(position, 600)
    assert list(piece.view(0, 600)) == [(position + index) % 251 for index in range(600)]


def test_neighbouring_runs_are_merged():
    pieces = MPI.INT.Create_indexed([2, 0, 1, 3], [0, 9, 2, 3]).Create_vector(4, 1, 1).Commit()
    assert pieces._describe() == MPI.INT.Create_contiguous(24).Commit()._describe()


def test_nesting_has_no_limit():
    depth, nested = 1100, MPI.SHORT
    for level in range(1, depth + 1):
        nested = MPI.Datatype.Create_struct([1, 1], [0, 4 * level], [nested, MPI.SHORT])
    data, packed = np.arange(2 * depth + 1, dtype="h"), np.zeros(depth + 1, "h")
    nested.Commit().Pack(data, packed, 0)
    assert np.array_equal(packed, data[::2])


@pytest.mark.parametrize("align", [False, True])
def test_dtypes_become_types_and_come_back(align):
    inner = np.dtype([("flag", "?"), ("z", "c16")], align=align)
    record = np.dtype(
        [("id", "i2"), ("grid", "f4", (2, 3)), ("in", inner), ("s", "S3")], align=align
    )
    for dtype in map(np.dtype, [record, "f2", "U4", "M8[s]", "(2,2)i8"]):
        datatype = MPI.Datatype.from_numpy_dtype(dtype)
        assert (datatype.extent, datatype.to_numpy_dtype()) == (dtype.itemsize, dtype)
    data, packed = np.ones(2, record), bytearray(2 * 46)
    assert MPI.Datatype.from_numpy_dtype(record).Commit().Pack(data, packed, 0) == len(packed)
    assert packed == 2 * struct.pack("=h6f?2d3s", 1, *[1] * 6, True, 1, 0, b"1")


def test_constructed_types_become_dtypes():
    mixed = MPI.Datatype.Create_struct([1, 3], [0, 8], [MPI.INT, MPI.DOUBLE])
    assert mixed.to_numpy_dtype() == np.dtype("i4,(3,)f8", align=True)
    assert MPI.DOUBLE_INT.to_numpy_dtype() == np.dtype("f8,i4", align=True)
    fields = MPI.FLOAT.Create_vector(2, 1, 3).to_numpy_dtype().fields
    assert list(fields.values()) == [(np.dtype("f4"), 0), (np.dtype("f4"), 12)]


def test_longs_take_four_bytes_and_wide_characters_two():
    for datatype, data, expected in [
        (MPI.LONG, np.array([-(2**31), 5], "l"), struct.pack(">2i", -(2**31), 5)),
        (MPI.UNSIGNED_LONG, np.array([2**32 - 1], "L"), b"\xff" * 4),
        (MPI.WCHAR, np.array(["a", "€"]), "a€".encode("utf-16-be")),
        (MPI.LONG_INT, np.array([(-2, 3)], np.dtype("l,i", align=True)), struct.pack(">2i", -2, 3)),
    ]:
        packed, back = external(datatype, data)
        assert packed == expected
        assert np.array_equal(back, data)


def test_long_doubles_are_ieee_quads():
    known = {1.0: "3fff", -2.5: "c0004", np.inf: "7fff", -0.0: "8", 2.0**-1074: "3bcd"}
    packed, _ = external(MPI.LONG_DOUBLE, np.array(list(known), "g"))
    assert packed.hex() == "".join(digits.ljust(32, "0") for digits in known.values())
    limits = np.finfo("g")
    edges = [limits.max, limits.smallest_normal, limits.smallest_subnormal, 1 + limits.eps, np.nan]
    values = np.array([*edges, np.longdouble(1) / 3], "g")
    for datatype, data in (MPI.LONG_DOUBLE, values), (MPI.C_LONG_DOUBLE_COMPLEX, values.view("G")):
        assert np.array_equal(external(datatype, data)[1], data, equal_nan=True)


def test_external32_works_in_batches():
    data = np.zeros(16 * external32.BATCH // 12, np.dtype("d,i", align=True))
    data["f0"] = data["f1"] = np.arange(len(data))
    expected = data.astype(">f8,>i4").tobytes()
    packed = bytearray(len(expected))
    tracemalloc.start()
    try:
        MPI.DOUBLE_INT.Pack_external(PORTABLE, data, packed, 0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert packed == expected
    assert peak < len(packed) / 2


def test_pack_takes_views_and_appends():
    matrix, packed = np.arange(12.0).reshape(3, 4), bytearray(32)
    position = MPI.DOUBLE.Pack(matrix.astype(">f8")[::-1, 1], packed, 0)
    assert MPI.INT.Pack(np.array([7, 8], "i"), packed, position) == 32
    assert packed == struct.pack("3d2i", 9, 5, 1, 7, 8)
    assert MPI.DOUBLE.Unpack(packed, 0, matrix[:, 0]) == position
    assert matrix[:, 0].tolist() == [9, 5, 1]


def test_long_runs_of_close_set_words_end_where_they_should():
    for count in range(255, 263):
        for step in 2, 4, -1, -3, 5:
            view = np.arange((count - 1) * abs(step) + 1.0)[::step]
            packed = np.full(count + 1, -1.0)
            MPI.DOUBLE.Pack(view, packed, 0)
            assert packed.tolist() == [*view, -1]


def test_a_callback_that_nothing_would_await_is_refused():
    async def forget(datatype, keyval, value):
        pass

    with pytest.raises(TypeError, match=r"delete_fn is .* nothing awaits it"):
        MPI.Datatype.Create_keyval(None, forget)
    with pytest.raises(TypeError, match=r"Op.Create: .* nothing awaits it"):
        MPI.Op.Create(forget)


def test_attributes_are_copied_by_dup_and_deleted_by_free():
    deleted = []
    key = MPI.Datatype.Create_keyval(True, lambda datatype, key, value: deleted.append(value))
    original = MPI.INT.Create_contiguous(2)
    original.name = "two"
    original.Set_attr(key, "kept")
    copy = original.Dup()
    assert (original.name, copy.name, copy.Get_attr(key)) == ("two", "", "kept")
    original.Free()
    assert (deleted, original, copy.size) == (["kept"], MPI.DATATYPE_NULL, 8)
