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


cpdef bint is_array(object value) except -1


cdef class OpBase:
    cdef public int _code
    cdef public object _on_objects, _function
    cdef public bint _commutative
    cdef public dict _reducers
    cdef object _last_type
    cdef Reducer _last_reducer

    cdef Reducer _reducer_again(self, object datatype)
