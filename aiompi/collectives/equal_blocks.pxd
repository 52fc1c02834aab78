cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.collectives.axes cimport Axes, equal_axes, in_order, place_block
from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport BufferData
from aiompi.collectives.schedule cimport Step
from aiompi.datatypes.buffers cimport Buffer

cdef int ANY_FORTRAN, FORTRAN, NO_AXIS, OUTPUT, REORDERED, SHAPES_DIFFER
cdef Buffer NOTHING
cdef FreeList FREE_EXCHANGES, FREE_GATHERS, FREE_SCATTERS


cdef class EqualData(BufferData):
    cdef object name
    cdef Axes axes
    cdef int rank, number, axis
    cdef Py_ssize_t count
    cdef bint mismatched
    cdef Buffer whole, latest

    @cython.final
    cdef int prepare(self, Call call, Buffer source, Buffer target) except -1
    @cython.final
    cdef int keep_in(self, FreeList free) except -1
    @cython.final
    cdef Axes find_axes(self, Buffer buffer)
    @cython.final
    cdef int replace(self, Buffer source, Buffer target) except -1
    @cython.final
    cdef Buffer relay(self, Step step, int layout, int64_t shape)
    cdef Buffer _reordered(self, Step step, int layout)
    @cython.final
    cdef Buffer part(self, Buffer blocks, Step step)
    cdef object end(self)


cdef class ExchangeData(EqualData):
    cdef int recycle(self) except -1
    cdef int for_allgather(self, int own) except -1
    cdef int for_alltoall(self) except -1
    cdef bint _settle(self) except -1
    cdef Buffer place(self, Step step, int layout, int64_t shape)


cdef class GatherData(EqualData):
    cdef int recycle(self) except -1
    cdef int for_sender(self, int own) except -1
    cdef int for_root(self, int own) except -1
    cdef Buffer _blocks(self, int layout, int64_t shape)
    @cython.locals(place=Buffer)
    cdef Buffer place(self, Step step, int layout, int64_t shape)


cdef class ScatterData(EqualData):
    cdef int own, root

    cdef int recycle(self) except -1
    cdef int for_root(self, int own) except -1
    cdef int for_receiver(self, int own, int root) except -1
    cdef Buffer _own_place(self, int own)
    cdef Buffer place(self, Step step, int layout, int64_t shape)


@cython.locals(data=ExchangeData)
cpdef ExchangeData exchange_data()
@cython.locals(data=GatherData)
cpdef GatherData gather_data()
@cython.locals(data=ScatterData)
cpdef ScatterData scatter_data()
