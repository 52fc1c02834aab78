"""The decoder gives what the plain parser of rare specs gives, for every source and spelling."""

import array
import ctypes
import itertools
import mmap

import numpy as np
import pytest

import aiompi as MPI
from aiompi.datatypes import decoder
from aiompi.datatypes.buffers import may_be_retyped
from aiompi.datatypes.specs import parse_spec
from aiompi.leaf.memory import Span, shape_code


class Subclass(np.ndarray):
    pass


def filled(shape, dtype):
    made = np.empty(shape, dtype)
    made.reshape(-1).view("u1")[:] = np.arange(made.nbytes) % 251
    return made


def usual_sources():
    cube, pairs = filled((4, 3, 4), "d"), filled(8, np.dtype("d,i", align=True))
    arrays = [filled(12, code) for code in ("d", "i", "u1", "?", "D", "S4", "U2", "m8[s]", "d,i")]
    views = [cube.T, cube[1:], cube[:, 1], cube[::-1, :, ::2], cube.T[::2], pairs[::-2]]
    others = [bytearray(range(48)), memoryview(arrays[0]), array.array("i", range(12)), None]
    rest = [cube, pairs, cube.view(Subclass), np.array(2.0), np.empty((0, 3)), mmap.mmap(-1, 48)]
    return arrays + views + others + rest


def rare_sources():
    flat = filled(12, "d")
    readable = [bytes(range(48)), np.broadcast_to(flat, (2, 12)), np.float64(1), np.empty(2, "O")]
    return [*readable, flat.astype(">d"), memoryview(flat)[::2], (ctypes.c_int * 12)(), "text", 3]


def outcome(parse, spec, writable):
    try:
        buffer = parse(spec, writable)
    except MPI.MPIError as error:
        return type(error), str(error)
    packed = bytearray(buffer.size)
    buffer.read_into(0, Span(packed), 0, buffer.size)
    retyped = may_be_retyped(buffer) and buffer.size and buffer.array.itemsize > 1
    misread = bool(retyped and buffer.element)
    return packed, buffer.datatype, buffer.element, buffer.layout, buffer.shape, misread


def test_every_spelling_of_every_source_gives_the_same_buffer_or_error():
    vector = MPI.DOUBLE.Create_vector(2, 1, 2)
    types = [MPI.DOUBLE, MPI.BYTE, "i", MPI.DOUBLE_INT, None, "nonsense", vector.Dup()]
    types += [vector.Commit(), vector.Create_resized(0, 8).Commit()]
    counts = [[], [0], [np.int32(3)], [(2, 1)], [None, 2], [1, 99], [-1], [2**70], [1.0]]
    tails = [[*count, given] for count, given in itertools.product(counts, types)] + counts[1:4]
    for source, writable in itertools.product(usual_sources() + rare_sources(), (False, True)):
        for spec in [source] + [[source, *tail] for tail in tails]:
            expected = outcome(parse_spec, spec, writable)
            assert outcome(decoder.parse_buffer, spec, writable) == expected, spec


def test_the_usual_specs_never_reach_the_plain_parser(monkeypatch):
    monkeypatch.setattr(decoder, "parse_spec", None)
    for source in usual_sources():
        own = decoder.parse_buffer(source, True).datatype
        for spec in [source, own], (source, 0, own), [source, (np.int64(0), 0), own], [source, 0]:
            assert decoder.parse_buffer(spec, True).datatype is own


@pytest.mark.parametrize("shape", [(0, 0), (2, 3), (3, 2), (1, 1 << 40), (7,) * 5])
def test_a_shape_has_one_code_whether_or_not_a_rank_is_compiled(shape):
    assert shape_code(np.broadcast_to(0, shape)) == hash(shape) | 1


def test_any_range_is_copied_from_one_view_to_another():
    views = [np.s_[:12, 1], np.s_[12:0:-1, 2], np.s_[:4, :3], np.s_[3:9, 1:3], np.s_[:6, ::3]]
    ranges = [(0, 0, 96), (24, 48, 44), (3, 8, 80)]
    for ours, theirs, (position, offset, nbytes) in itertools.product(views, views, ranges):
        source, target = filled((13, 4), "d")[ours], np.zeros((13, 4))[theirs]
        buffer = decoder.parse_buffer(source, False)
        buffer.read_into(position, decoder.parse_buffer(target, True), offset, nbytes)
        expected = bytes(offset) + source.tobytes()[position : position + nbytes]
        assert target.tobytes() == expected.ljust(96, b"\0")


def test_a_bytearray_keeps_its_size_while_it_is_a_buffer():
    data = bytearray(8)
    buffer = decoder.parse_buffer(data, True)
    with pytest.raises(BufferError):
        data.clear()
    del buffer
    data.clear()


def test_packages_find_the_private_names_of_mpi4py():
    for code in "?", "l", "e", "D", "u2", "f8":
        assert MPI._typedict[code].to_numpy_dtype() == np.dtype(code)
    assert MPI._typedict["d"] is MPI.DOUBLE
    assert [MPI._sizeof(each) for each in (MPI.Cartcomm, MPI.SUM, MPI.Status)] == [4, 4, 20]
    with pytest.raises(TypeError):
        MPI._sizeof(int)


def test_a_type_that_the_platform_lacks_answers_as_the_null_type():
    assert {MPI.INTEGER16} == {MPI.DATATYPE_NULL}
    assert MPI.INTEGER16.name == "MPI_DATATYPE_NULL"
    with pytest.raises(MPI.MPIError, match="INTEGER16 is unavailable") as caught:
        MPI.INTEGER16.Get_size()
    assert caught.value.Get_error_class() == MPI.ERR_TYPE
