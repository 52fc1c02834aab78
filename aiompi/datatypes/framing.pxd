cimport cython

from aiompi.datatypes.buffers cimport Buffer, Chain
from aiompi.leaf.memory cimport Span

cdef int OBJECT, WORD, ALIGNMENT_MASK, MAX_DEPTH
cdef Span NOTHING, PADDING
cdef dict NUMBERS
cdef object ndarray, unpackb, pack_prefix, unpack_prefix, ARRAY


@cython.final
cdef class Marker:
    cdef bint keep_aliases
    cdef set seen
    cdef list parts

    cdef object mark(self, object value, int depth)
    cdef object _visit(self, object container, int depth)
    cdef object _mark_dict(self, dict mapping, int depth)
    @cython.locals(block=Span)
    cdef object _mark_array(self, object array)
    cdef object _add(self, object part)


@cython.locals(marker=Marker)
cpdef Buffer encode(object value, bint allow_pickle, object pack)
@cython.locals(spans=list, head=Span, span=Span, joined=Buffer, total=Py_ssize_t, start=Py_ssize_t,
               index=Py_ssize_t)
cpdef Buffer _frame(object form, list parts)
@cython.locals(span=Span)
cdef Span _span_of(object memory)
cdef Py_ssize_t _padding(Py_ssize_t position) noexcept
@cython.locals(span=Span, joined=Buffer, gap=Py_ssize_t, end=Py_ssize_t, position=Py_ssize_t)
cdef Buffer _join(list spans, Py_ssize_t start)
@cython.locals(count=Py_ssize_t, index=Py_ssize_t, position=Py_ssize_t, length=Py_ssize_t)
cpdef object decode(Span payload, bint allow_pickle)
