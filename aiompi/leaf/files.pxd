from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span


cpdef Py_ssize_t transfer(int descriptor, bint writing, Span memory, int64_t offset,
                          int read_flags) except -2
