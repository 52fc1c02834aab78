cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span

cdef object ndarray, BYTE
cdef list DATATYPES, ELEMENTS


@cython.no_gc
cdef class Buffer(Span):
    cdef public object datatype, array
    cdef public Py_ssize_t size
    cdef public int element, layout
    cdef public int64_t shape
    cdef public bint borrowed

    cdef void clear(self) noexcept
    cpdef bint parse_plain(self, object spec, bint writable) except -1
    cpdef object parse(self, object spec, bint writable)
    cpdef object cover(self, Span span, Py_ssize_t offset, Py_ssize_t nbytes, int element)
    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)


@cython.no_gc
cdef class Chain(Buffer):
    cdef list parts, starts

    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)
