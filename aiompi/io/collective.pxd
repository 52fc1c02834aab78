cimport cython
from libc.stdint cimport int64_t

from aiompi.core.status cimport check_status
from aiompi.datatypes.buffers cimport Buffer
from aiompi.io.fields cimport ViewFields
from aiompi.io.independent cimport native_buffer, take_position, transfer_now
from aiompi.io.state cimport CollectiveOperation, FileState

cdef int READ_ALL, READ_ORDERED


cdef class CollectiveAccess(CollectiveOperation):
    cdef bint writing, ordered
    cdef ViewFields view
    cdef int64_t position, nbytes
    cdef Buffer buffer
    cdef object converted, failure, counted

    cdef object decode(self, object offset, object buf, object status)
    cdef object access(self)
    cdef object take_shared_position(self)
    cdef bint transfer_now(self) except -1
    cdef object _end(self, object error)


@cython.locals(call=CollectiveAccess)
cpdef CollectiveAccess start_access(FileState state, object name, bint writing, object offset,
                                    object buf, object status, bint waits)
