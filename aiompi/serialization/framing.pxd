cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.buffers cimport Buffer, BufferChain, length_of, over
from aiompi.leaf.memory cimport Span
from aiompi.leaf cimport encoding

cdef int OBJECT, WORD, ALIGNMENT_MASK, MEMORY, BYTES, BYTEARRAY, TEXT, KIND_BITS, KIND_MASK, SLACK
cdef Span NOTHING, PADDING
cdef object pack_prefix, unpack_prefix


@cython.locals(spans=list, head=Span, span=Span, total=Py_ssize_t, start=Py_ssize_t, end=Py_ssize_t,
               index=Py_ssize_t, kind=int)
cpdef Buffer frame(object form, list parts)
@cython.locals(span=Span)
cdef Span _span_of(object memory)
cdef Py_ssize_t _padding(Py_ssize_t position) noexcept
@cython.locals(span=Span, joined=Buffer, gap=Py_ssize_t, end=Py_ssize_t, position=Py_ssize_t)
cdef Buffer _join(list spans, Py_ssize_t start)
@cython.locals(count=Py_ssize_t, index=Py_ssize_t, position=Py_ssize_t, length=Py_ssize_t,
               word=int64_t, kind=int)
cpdef list split(Span payload, list copies)
cdef object _builder(Py_ssize_t nbytes, int kind)
cdef object _copy(object view, int kind)
