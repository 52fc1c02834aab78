cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.datatypes.buffers cimport Buffer
from aiompi.ops.reducer cimport Reducer
from aiompi.leaf.memory cimport Span

cdef int COPY, FORTRAN, INPUT, OUTPUT, KEPT_SCRATCH, UNTYPED
cdef Buffer NOTHING


cdef class Data:
    cdef public int element, layout
    cdef public int64_t shape
    cdef public bint has_value
    cdef public Py_ssize_t work

    cdef object clear(self)
    cpdef object begin(self, Schedule schedule)
    cpdef Buffer outgoing(self, Step step)
    cpdef Buffer incoming(self, Step step)
    cpdef object received(self, Step step, Span payload)
    cpdef Buffer place(self, Step step, Buffer buffer, int layout, int64_t shape)
    cpdef object local(self, Step step)
    cpdef object end(self)
    cpdef object value(self)


cdef class BufferData(Data):
    cdef public Buffer source, target
    cdef public Py_ssize_t unit, slice_size, input_start
    cdef public Reducer reducer
    cdef public bint relays_layout, in_place, snapshot, scattered
    cdef public Buffer input, output, scratch

    cpdef object setup(self, Buffer source, Buffer target, Py_ssize_t unit, Py_ssize_t slice_size)
    cdef Buffer region(self, int region)
    cdef object release_buffers(self)
    @cython.locals(unusual=bint, nbytes=Py_ssize_t, scratch=Buffer)
    cpdef object begin(self, Schedule schedule)
    @cython.locals(region=Buffer, nbytes=Py_ssize_t, whole=bint)
    cpdef Buffer outgoing(self, Step step)
    cpdef Buffer incoming(self, Step step)
    cpdef Buffer place(self, Step step, Buffer buffer, int layout, int64_t shape)
    @cython.locals(between=bint, nbytes=Py_ssize_t)
    cpdef object local(self, Step step)
    cpdef object end(self)
    @cython.locals(into=Buffer, left=Buffer, right=Buffer, at=Py_ssize_t, left_at=Py_ssize_t,
                   right_at=Py_ssize_t)
    cdef object _apply(self, Step step, Py_ssize_t offset, Py_ssize_t nbytes)


@cython.locals(source=Buffer, target=Buffer)
cdef object arrange_buffers(BufferData data)
