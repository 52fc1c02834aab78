from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from aiompi.leaf.memory cimport Span


cdef inline int64_t get(Span table, Py_ssize_t index) noexcept:
    cdef int64_t value
    memcpy(&value, table.data + 8 * index, 8)  # a user's array may not be aligned
    return value


cdef inline int32_t get32(Span table, Py_ssize_t index) noexcept:
    cdef int32_t value
    memcpy(&value, table.data + 4 * index, 4)
    return value


cdef inline void put(Span table, Py_ssize_t index, int64_t value) noexcept:
    memcpy(table.data + 8 * index, &value, 8)
