from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span


cdef inline int64_t get(Span table, Py_ssize_t index) noexcept:
    return (<int64_t*>table.data)[index]


cdef inline void put(Span table, Py_ssize_t index, int64_t value) noexcept:
    (<int64_t*>table.data)[index] = value
