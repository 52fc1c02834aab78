cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.dataloop cimport Dataloop, DatatypeHandle, ItemLayout, VectorLoop, repeated
from aiompi.leaf.memory cimport (Span, dtype_of, length_along, ndim_of, number_of, order_of,
                                 stride_along)

cdef DatatypeHandle BYTE
cdef list DATATYPES
cdef dict OTHER_DATATYPES
cdef Py_ssize_t CHUNK_SIZE
cdef int FORTRAN_ORDER


cdef class Buffer(Span):
    cdef public DatatypeHandle datatype
    cdef public object array
    cdef public Py_ssize_t size
    cdef public int element, layout
    cdef public int64_t shape
    cdef public bint borrowed

    cdef void clear(self) noexcept
    cpdef object cover(self, Span span, Py_ssize_t offset, Py_ssize_t nbytes, int element)
    @cython.locals(piece=Span)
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
    cdef int _check(self, Py_ssize_t position, Py_ssize_t nbytes) except -1
    cdef int _copy(self, Py_ssize_t position, Span packed, Py_ssize_t offset, Py_ssize_t nbytes,
                   bint unpack) except -1
    @cython.locals(ours=VectorLoop, theirs=VectorLoop, alike=bint)
    cdef Py_ssize_t _copy_directly(self, Py_ssize_t position, NoncontiguousBuffer target,
                                   Py_ssize_t offset, Py_ssize_t nbytes) except -1
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(piece=Span, other=NoncontiguousBuffer)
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
@cython.locals(fits=bint, flat=Buffer)
cpdef Buffer place(Span memory, Py_ssize_t origin, Py_ssize_t count, ItemLayout item_layout)
cpdef Dataloop view_dataloop(Dataloop item, object array)
cpdef ItemLayout layout_of(DatatypeHandle datatype)
cpdef DatatypeHandle own_datatype(object array)
