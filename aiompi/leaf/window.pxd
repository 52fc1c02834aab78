cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span


@cython.final
cdef class Control:
    cdef Span memory

    cdef inline char* word(self, Py_ssize_t index) except NULL
    cpdef int64_t claim(self, int64_t holder) noexcept
    cpdef void leave(self) noexcept
    cpdef int64_t load(self, Py_ssize_t index) except? -1
    cpdef int store(self, Py_ssize_t index, int64_t value) except -1
    cpdef int publish(self, Py_ssize_t index, int64_t value) except -1
    cpdef int64_t add(self, Py_ssize_t index, int64_t amount) except? -1
    cpdef bint replace(self, Py_ssize_t index, int64_t old, int64_t value) except -1


cpdef int64_t address_of(Span span) except -1
cpdef bint copy_process(int pid, int64_t address, Span here, Py_ssize_t offset, Py_ssize_t nbytes,
                        bint outward) except -1
cpdef void fence() noexcept
