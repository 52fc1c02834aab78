cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class TagCounter:
    cdef readonly int64_t key, hashed
    cdef public int64_t calls
    cdef readonly int64_t last_detail, last_count
    cdef readonly int last_element
    cdef public list failed
