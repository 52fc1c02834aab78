cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiompi.leaf.memory cimport Span


cdef extern from "shared.h":
    ctypedef struct ring_t:
        char* data
        void* tail
        uint64_t payload_offset, capacity
        uint64_t header_size


@cython.final
cdef class Ring:
    cdef ring_t ring
    cdef Span memory
    cdef Word tail
    cdef readonly Py_ssize_t payload_offset

    cpdef bint push(self, Span header, Span payload, Py_ssize_t offset, Py_ssize_t nbytes) except -1
    cpdef bint has_room(self, Py_ssize_t nbytes) noexcept
    cpdef Py_ssize_t peek(self, Span header, int tries=*) except -2
    cpdef void prefetch(self) noexcept
    cpdef bint pop(self) noexcept


@cython.final
cdef class Word:
    cdef Span memory
    cdef char* word

    cpdef int64_t load(self) noexcept
    cpdef int64_t exchange(self, int64_t value) noexcept
    cpdef int64_t add(self, int64_t amount) noexcept


cpdef size_t address(Span span) except? 0
cpdef int copy_across(int pid, Span here, uint64_t there, Py_ssize_t offset, Py_ssize_t nbytes,
                      bint outward) except -1
