cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.datatypes.buffers cimport Buffer, BufferChain, NoncontiguousBuffer
from aiompi.leaf.memory cimport Span
from aiompi.ops.reducer cimport Reducer

cdef int ALWAYS, IF_IN_PLACE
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
    cdef Buffer reducing(self, Step step)
    cdef object local(self, Step step)
    cdef object end(self)
    cdef object value(self)
    cdef int recycle(self) except -1
    cdef bint calls_user(self) except -1
    cpdef bint is_repeatable(self) except -1


@cython.locals(data=Data)
cdef Data _no_data()


cdef class BufferData(Data):
    cdef Buffer source, target, input, output, scratch, sending, receiving
    cdef Py_ssize_t slice_size, scratch_size, input_start
    cdef Reducer reducer
    cdef list edges
    cdef bint relays_layout, in_place, snapshot, scattered

    @cython.final
    cdef inline int _release(self) except -1
    cdef bint calls_user(self) except -1
    cdef int recycle(self) except -1
    @cython.final
    cdef int setup(self, Buffer source, Buffer target, Py_ssize_t slice_size) except -1
    @cython.final
    cdef inline Buffer region(self, int region)
    @cython.final
    cdef inline Py_ssize_t start_of(self, int region, Py_ssize_t item) except -1
    cdef Buffer _new_scratch(self)
    @cython.locals(unusual=bint)
    cdef object begin(self, Schedule schedule)
    cdef Buffer locate(self, Step step)
    cdef Buffer payload(self, Buffer memory)
    cdef Buffer incoming(self, Step step)
    cdef Buffer place(self, Step step, int layout, int64_t shape)
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1
    @cython.final
    cdef inline bint _reduces_on_arrival(self) noexcept
    @cython.final
    @cython.locals(to=Py_ssize_t)
    cdef inline int reduce_piece(self, Step step, Py_ssize_t offset, Span frame, Py_ssize_t at,
                                 Py_ssize_t nbytes) except -1
    @cython.locals(conflicts=bint, buffer=ReducingBuffer)
    cdef Buffer reducing(self, Step step)
    cdef bint reduce_from(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes,
                          int layout) except -1
    @cython.locals(between=bint, nbytes=Py_ssize_t)
    cdef object local(self, Step step)
    cdef object end(self)
    @cython.final
    @cython.locals(at=Py_ssize_t, left_at=Py_ssize_t, right_at=Py_ssize_t)
    cdef object _apply(self, Step step, Py_ssize_t offset, Py_ssize_t nbytes)


cdef class ReducingBuffer(NoncontiguousBuffer):
    cdef BufferData owner_data
    cdef Step step
    cdef Py_ssize_t reduced

    @cython.locals(end=Py_ssize_t, whole=Py_ssize_t)
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    cpdef Span piece(self, Py_ssize_t position, Py_ssize_t limit)


@cython.locals(data=BufferData)
cpdef BufferData buffer_data()


cdef class HalfData(BufferData):
    cdef Reducer half
    cdef Buffer result
    cdef bint apart

    cpdef bint is_repeatable(self) except -1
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
