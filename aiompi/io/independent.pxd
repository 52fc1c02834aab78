cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport private_buffer
from aiompi.core.status cimport Status, check_status
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport parse_buffer
from aiompi.io.fields cimport DiskFields, ViewFields
from aiompi.io.operation cimport FileCall, FileOperation
from aiompi.io.state cimport FileState
from aiompi.leaf cimport system_clock
from aiompi.leaf cimport threads
from aiompi.leaf.files cimport transfer

cdef int NO_READS, NO_WRITES
cdef int64_t LARGEST_FILE, PACKING_COST, SMALL_TRANSFER
cdef double QUICK_FOR, QUICK_TRANSFER

cpdef FileState known(FileState state, object name)
cpdef FileState live(FileState state, object name)
cpdef Buffer native_buffer(object buf, bint writing)
@cython.locals(position=int64_t)
cpdef int64_t take_position(FileState state, bint writing, object offset,
                            int64_t nbytes) except -1
@cython.locals(began=double, now=double, packed=Buffer, offset=int64_t)
cpdef bint transfer_now(DiskFields disk, bint writing, ViewFields view, int64_t position,
                        Buffer buffer) except -1
@cython.locals(nbytes=int64_t, position=int64_t)
cdef object _start(FileState state, object name, bint writing, object offset, object buf,
                   object status)


cdef class AccessCall(FileCall):
    cdef FileState state
    cdef bint writing
    cdef object offset, buf

    @cython.locals(state=FileState, status=Status, operation=FileOperation)
    cdef object _begin(self)


@cython.locals(call=AccessCall)
cpdef object access_call(FileState state, object name, bint writing, object offset, object buf,
                         object status, bint as_request)
