cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span


@cython.final
cdef class Control:
    cdef Span memory

    cpdef int64_t claim(self, int64_t holder) noexcept
    cpdef void leave(self) noexcept


cpdef void fence() noexcept
