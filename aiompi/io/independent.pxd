cimport cython
from libc.stdint cimport int64_t

from aiompi.core.status cimport Status, check_status
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport parse_buffer
from aiompi.io.fields cimport DiskFields, StateFields, ViewFields
from aiompi.leaf cimport system_clock
from aiompi.leaf cimport threads
from aiompi.leaf.files cimport transfer

cdef int NO_READS, NO_WRITES
cdef int64_t LARGEST_FILE, SMALL_TRANSFER
cdef double QUICK_FOR, QUICK_TRANSFER

cpdef StateFields known(StateFields state, object name)
cpdef StateFields live(StateFields state, object name)
@cython.locals(position=int64_t)
cpdef int64_t take_position(StateFields state, bint writing, object offset,
                            int64_t nbytes) except -1
@cython.locals(began=double, now=double)
cpdef bint transfer_now(DiskFields disk, bint writing, ViewFields view, int64_t position,
                        Buffer buffer) except -1
@cython.locals(nbytes=int64_t, position=int64_t)
cdef object _start(StateFields state, object name, bint writing, object offset, object buf,
                   object status)
@cython.locals(filled=Status)
cpdef object blocking(StateFields state, object name, bint writing, object offset, object buf,
                      object status)
