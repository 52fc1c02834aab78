cimport cython

from aiompi.datatypes.buffers cimport (Buffer, NoncontiguousBuffer, items_of, layout_of, piece_of,
                                       place)
from aiompi.datatypes.dataloop cimport DatatypeHandle, ItemLayout
from aiompi.leaf.memory cimport Span


@cython.final
cdef class Reducer:
    cdef object combiner, dtype, function
    cdef DatatypeHandle datatype
    cdef int kernel
    cdef bint bfloat
    cdef readonly Py_ssize_t unit
    cdef readonly Reducer wide

    @cython.locals(total=Span, first=Span, second=Span)
    cpdef int apply(self, Span out, Py_ssize_t at, Span left, Py_ssize_t left_at, Span right,
                    Py_ssize_t right_at, Py_ssize_t nbytes) except -1
    @cython.locals(result=Span)
    cpdef int apply_scattered(self, Span out, Py_ssize_t at, Span left, Py_ssize_t left_at,
                              Span right, Py_ssize_t right_at, Py_ssize_t nbytes) except -1
    cpdef int widen(self, Span out, Py_ssize_t at, Span source, Py_ssize_t source_at,
                    Py_ssize_t nbytes) except -1
    cpdef int narrow(self, Span out, Py_ssize_t at, Span source, Py_ssize_t source_at,
                     Py_ssize_t nbytes) except -1
    cdef int _call_function(self, Span out, Span left, Span right) except -1
    @cython.locals(first=Span, second=Span)
    cdef int _call_with_gaps(self, Span out, Span left, Span right) except -1


cpdef bint is_array(object value) except -1


cdef class OpBase:
    cdef public int _code
    cdef public object _on_objects, _function
    cdef public bint _commutative
    cdef public list _reducers

    @cython.locals(reducer=Reducer, copy=DatatypeHandle, known=bint)
    cpdef Reducer _known_reducer(self, DatatypeHandle datatype)
    cpdef Reducer _reducer(self, DatatypeHandle datatype)
