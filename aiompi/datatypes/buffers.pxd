cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.patterns cimport Move, Pattern, Tile
from aiompi.leaf.memory cimport Span

cdef object ndarray, BYTE, Datatype
cdef list DATATYPES, ELEMENTS
cdef Py_ssize_t STRETCH


cdef class Buffer(Span):
    cdef public object datatype, array
    cdef public Py_ssize_t size
    cdef public int element, layout
    cdef public int64_t shape
    cdef public bint borrowed

    cdef void clear(self) noexcept
    cpdef bint parse_plain(self, object spec, bint writable) except -1
    cpdef object cover(self, Span span, Py_ssize_t offset, Py_ssize_t nbytes, int element)
    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)
    cpdef object read_into(self, Py_ssize_t position, Span target, Py_ssize_t offset,
                           Py_ssize_t nbytes)
    @cython.locals(window=Buffer)
    cpdef Buffer window(self, Py_ssize_t position, Py_ssize_t nbytes, int element)
    cpdef bint overlaps(self, Span other)


cdef class Scattered(Buffer):
    cdef readonly Span memory
    cdef readonly Pattern pattern
    cdef readonly Py_ssize_t start
    cdef public Buffer raw

    cdef object spread(self, Span memory, Pattern pattern, Py_ssize_t start, Py_ssize_t size,
                       int element)
    cdef object _check(self, Py_ssize_t position, Py_ssize_t nbytes)
    @cython.locals(move=Move, stretch=Py_ssize_t)
    cdef object _move(self, Py_ssize_t position, Span packed, Py_ssize_t offset, Py_ssize_t nbytes,
                      bint unpack)
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(piece=Span)
    cpdef object read_into(self, Py_ssize_t position, Span target, Py_ssize_t offset,
                           Py_ssize_t nbytes)
    @cython.locals(piece=Span)
    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)
    @cython.locals(window=Scattered)
    cpdef Buffer window(self, Py_ssize_t position, Py_ssize_t nbytes, int element)
    @cython.locals(peer=Scattered)
    cpdef bint overlaps(self, Span other)


cdef class Chain(Buffer):
    cdef list parts, starts

    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)


cpdef bint names_in_place(object spec) except -1
cpdef bint is_labelled(Buffer buffer) except -1
@cython.locals(scattered=Scattered)
cpdef Py_ssize_t length_of(Span span) except -1
@cython.locals(scattered=Scattered, piece=Span)
cpdef Span piece_of(Span span, Py_ssize_t position, Py_ssize_t nbytes)
@cython.locals(low=Py_ssize_t, flat=Buffer, reach=Span, scattered=Scattered)
cpdef Buffer over(Span memory, Py_ssize_t origin, Pattern pattern, int element)
cpdef bint overlapping(Pattern pattern) except -1
cpdef Pattern items_of(Tile tile, Py_ssize_t count)
cpdef int64_t shape_code(object array) except? -1
@cython.locals(tile=Tile, memory=Span, origin=Py_ssize_t, pattern=Pattern, buffer=Buffer)
cdef Buffer _parse_view(object array, object datatype, bint writable)
@cython.locals(listed=bint, whole=Buffer, number=int, tile=Tile, count=Py_ssize_t, buffer=Buffer,
               pattern=Pattern)
cpdef Buffer parse_common(object spec, bint writable)
