cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport BufferData
from aiompi.collectives.call cimport Call
from aiompi.collectives.schedule cimport Step
from aiompi.datatypes.buffers cimport Buffer

cdef int ANY_FORTRAN, CONFIRM, FORTRAN, OUTPUT, REORDERED, SHAPES_DIFFER
cdef Buffer NOTHING

cdef object axes_of(Buffer buffer, Py_ssize_t number)


cdef class EqualData(BufferData):
    cdef object name, block_shape
    cdef readonly object axes, axis
    cdef int rank
    cdef Py_ssize_t item_size
    cdef bint mismatched
    cdef Buffer whole

    cdef object replace(self, Buffer source, Buffer target)
    cdef Buffer relay(self, Step step, Buffer buffer, int layout, int64_t shape)
    cpdef object end(self)


cdef class ExchangeData(EqualData):
    @cython.locals(source=Buffer)
    cpdef object for_allgather(self, Py_ssize_t number, int own)
    @cython.locals(source=Buffer)
    cpdef object for_alltoall(self, Py_ssize_t number)
    @cython.locals(source=Buffer, target=Buffer, blocks=Buffer)
    cdef bint _settle(self, object axes, object axis) except -1
    cpdef Buffer place(self, Step step, Buffer buffer, int layout, int64_t shape)


cdef class GatherData(EqualData):
    cdef Buffer latest

    cpdef object for_sender(self, int own)
    cpdef object for_root(self, Py_ssize_t number, int own)
    cdef Buffer _blocks(self, int layout, int64_t shape)
    cpdef Buffer place(self, Step step, Buffer buffer, int layout, int64_t shape)


cdef class ScatterData(EqualData):
    cdef int own
    cdef object confirm

    @cython.locals(source=Buffer, target=Buffer)
    cpdef object for_root(self, Py_ssize_t number, int own)
    cpdef object for_receiver(self, int own, object confirm)
    cdef Buffer _own_place(self, int own)
    cpdef Buffer place(self, Step step, Buffer buffer, int layout, int64_t shape)
