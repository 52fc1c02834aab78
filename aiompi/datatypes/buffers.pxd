cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.dataloop cimport CopyState, Dataloop, ItemLayout
from aiompi.leaf.memory cimport Span

cdef object ndarray, BYTE, DatatypeBase
cdef list DATATYPES, ELEMENTS
cdef Py_ssize_t CHUNK_SIZE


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


cdef class NoncontiguousBuffer(Buffer):
    cdef readonly Span memory
    cdef readonly Dataloop dataloop
    cdef readonly Py_ssize_t start
    cdef public Buffer raw

    cdef object setup(self, Span memory, Dataloop dataloop, Py_ssize_t start, Py_ssize_t size,
                      int element)
    cdef object _check(self, Py_ssize_t position, Py_ssize_t nbytes)
    @cython.locals(copy=CopyState, chunk=Py_ssize_t)
    cdef object _copy(self, Py_ssize_t position, Span packed, Py_ssize_t offset, Py_ssize_t nbytes,
                      bint unpack)
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(piece=Span)
    cpdef object read_into(self, Py_ssize_t position, Span target, Py_ssize_t offset,
                           Py_ssize_t nbytes)
    @cython.locals(piece=Span)
    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)
    @cython.locals(window=NoncontiguousBuffer)
    cpdef Buffer window(self, Py_ssize_t position, Py_ssize_t nbytes, int element)
    @cython.locals(second=NoncontiguousBuffer)
    cpdef bint overlaps(self, Span other)


cdef class BufferChain(Buffer):
    cdef list parts, starts

    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)


cpdef bint names_in_place(object spec) except -1
cpdef bint may_be_retyped(Buffer buffer) except -1
@cython.locals(noncontiguous=NoncontiguousBuffer)
cpdef Py_ssize_t length_of(Span span) except -1
@cython.locals(noncontiguous=NoncontiguousBuffer, piece=Span)
cpdef Span piece_of(Span span, Py_ssize_t position, Py_ssize_t nbytes)
@cython.locals(low=Py_ssize_t, flat=Buffer, reach=Span, noncontiguous=NoncontiguousBuffer)
cpdef Buffer over(Span memory, Py_ssize_t origin, Dataloop dataloop, int element)
cpdef bint overlapping(Dataloop dataloop) except -1
cpdef Dataloop items_of(ItemLayout item_layout, Py_ssize_t count)
cpdef int64_t shape_code(object array) except? -1
@cython.locals(item_layout=ItemLayout, memory=Span, origin=Py_ssize_t, dataloop=Dataloop,
               buffer=Buffer)
cdef Buffer _parse_view(object array, object datatype, bint writable)
@cython.locals(listed=bint, whole=Buffer, number=int, item_layout=ItemLayout, count=Py_ssize_t,
               buffer=Buffer, dataloop=Dataloop)
cpdef Buffer parse_common(object spec, bint writable)
