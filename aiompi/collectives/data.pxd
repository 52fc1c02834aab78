cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.steps cimport Step
from aiompi.core.receiving cimport Receive
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int COPY, INPUT, OUTPUT
cdef Buffer NOTHING


cdef class Data:
    cdef public int element, layout
    cdef public int64_t shape

    cpdef object begin(self, Py_ssize_t scratch)
    cpdef Buffer outgoing(self, Step step)
    cpdef Buffer incoming(self, Step step)
    cpdef object received(self, Step step, Receive receive)
    cpdef object adopt(self, int layout, int64_t shape)
    cpdef object local(self, Step step)
    cpdef object end(self)
    cpdef object value(self)


cdef class BufferData(Data):
    cdef public Buffer source, target
    cdef public Py_ssize_t unit, slice_size
    cdef public object reducer
    cdef public bint relays_layout
    cdef public Span input, output, scratch

    cdef Span region(self, int region)
    cpdef object begin(self, Py_ssize_t scratch)
    @cython.locals(buffer=Buffer)
    cpdef Buffer outgoing(self, Step step)
    cpdef Buffer incoming(self, Step step)
    cpdef object adopt(self, int layout, int64_t shape)
    cpdef object local(self, Step step)
    cdef object _apply(self, Step step, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object end(self)
