cimport cython

from aiompi.ops.reducer cimport Reducer
from aiompi.leaf.memory cimport Span


@cython.final
cdef class AccumulateOp:
    cdef readonly int action, code
    cdef readonly Py_ssize_t unit
    cdef readonly object name, element
    cdef Reducer reducer

    cpdef object apply(self, Span memory, Py_ssize_t offset, Span operand, Span result,
                       Py_ssize_t nbytes)
