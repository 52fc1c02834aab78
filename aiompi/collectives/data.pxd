cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.datatypes.buffers cimport Buffer, BufferChain
from aiompi.leaf cimport objects
from aiompi.leaf.memory cimport Span
from aiompi.ops.reducer cimport Reducer

cdef int BY_INDEX, COPY, FORTRAN, INPUT, OUTPUT, SCRATCH, UNTYPED
cdef Buffer NOTHING
cdef FreeList FREE_DATA


cdef class Data:
    cdef int element, layout, sent_element
    cdef int64_t shape
    cdef bint has_value
    cdef Py_ssize_t unit, work, offset, nbytes

    cdef void clear(self) noexcept
    cdef object begin(self, Schedule schedule)
    cdef Buffer locate(self, Step step)
    cdef Buffer payload(self, Buffer memory)
    cdef Buffer incoming(self, Step step)
    cdef Buffer place(self, Step step, int layout, int64_t shape)
    cdef int received(self, Step step, Span payload) except -1
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1
    cdef bint reduce_from(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes,
                          int layout) except -1
    cdef object local(self, Step step)
    cdef object end(self)
    cdef object value(self)
    cdef int recycle(self) except -1


@cython.locals(data=Data)
cdef Data _no_data()


cdef class BufferData(Data):
    cdef Buffer source, target, input, output, scratch, sending, receiving
    cdef Py_ssize_t slice_size, scratch_size, input_start
    cdef Reducer reducer
    cdef list edges
    cdef bint relays_layout, in_place, snapshot, scattered

    @cython.final
    cdef int _release(self) except -1
    cdef int recycle(self) except -1
    @cython.final
    cdef int setup(self, Buffer source, Buffer target, Py_ssize_t slice_size) except -1
    @cython.final
    cdef Buffer region(self, int region)
    @cython.final
    cdef Py_ssize_t start_of(self, int region, Py_ssize_t item) except -1
    @cython.locals(unusual=bint)
    cdef object begin(self, Schedule schedule)
    cdef Buffer locate(self, Step step)
    cdef Buffer payload(self, Buffer memory)
    cdef Buffer incoming(self, Step step)
    cdef Buffer place(self, Step step, int layout, int64_t shape)
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1
    @cython.locals(into_at=Py_ssize_t)
    cdef bint reduce_from(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes,
                          int layout) except -1
    @cython.locals(between=bint, nbytes=Py_ssize_t)
    cdef object local(self, Step step)
    cdef object end(self)
    @cython.final
    @cython.locals(at=Py_ssize_t, left_at=Py_ssize_t, right_at=Py_ssize_t)
    cdef object _apply(self, Step step, Py_ssize_t offset, Py_ssize_t nbytes)


@cython.locals(data=BufferData)
cpdef BufferData buffer_data()


cdef class HalfData(BufferData):
    cdef Reducer half
    cdef Buffer result
    cdef bint apart

    cdef int recycle(self) except -1
    cdef object begin(self, Schedule schedule)
    cdef object end(self)


@cython.locals(source=Buffer, target=Buffer, original=Buffer)
cdef object arrange_buffers(BufferData data)
cpdef bint is_fortran(Buffer buffer) except -1
cdef bint _takes_order(Buffer target, Buffer source) noexcept
@cython.locals(buffer=Buffer)
cpdef Buffer private_buffer(Py_ssize_t nbytes, int element)
cpdef object copy_in_slices(Span into, Buffer source, Py_ssize_t slice_size)
