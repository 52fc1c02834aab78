cimport cython

from aiompi.leaf.memory cimport Span

cdef int SMALL_REDUCTION


@cython.final
cdef class Reducer:
    cdef object combiner, dtype
    cdef int kernel
    cdef readonly Py_ssize_t unit

    cpdef object apply(self, Span out, Py_ssize_t at, Span left, Py_ssize_t left_at, Span right,
                       Py_ssize_t right_at, Py_ssize_t nbytes)
