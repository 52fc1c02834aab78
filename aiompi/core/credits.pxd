cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Budget:
    cdef public int64_t window, free
    cdef public object starved, pool

    cdef int64_t grant(self, int64_t credit, int64_t window) except -1
    cdef object give_back(self, int64_t amount)
