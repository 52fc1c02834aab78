cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.peer cimport Peer
from aiompi.counters cimport Counters
from aiompi.datatypes.buffers cimport Buffer, over
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport Control, copy_process
from aiompi.rma.arguments cimport RmaAccess
from aiompi.rma.channel cimport new_buffer
from aiompi.rma.exposed cimport is_listed
from aiompi.rma.locks cimport TicketLock
from aiompi.rma.target cimport TargetHandler

cdef int FINISHED_JOB, IDLE, WORKED, OPEN, OPEN_ADDRESS
cdef Py_ssize_t STAGING_LIMIT
cdef Buffer NOTHING


cdef class DirectTarget:
    cdef readonly TargetHandler handler
    cdef readonly Context context
    cdef readonly Peer peer
    cdef readonly Control control
    cdef readonly int rank, pid
    cdef TicketLock ticket_lock
    cdef Span memory
    cdef Counters counters
    cdef bint dynamic
    cdef int restarts, copying_flag
    cdef int64_t base

    cdef bint is_mapped(self) except -1
    @cython.locals(sent=Py_ssize_t)
    cdef int count(self, RmaAccess access) except -1
    @cython.locals(local=bint, moved=bint, most=Py_ssize_t)
    cdef int move_slice(self, RmaAccess access) except -1
    cdef bint _move_attached(self, RmaAccess access, Py_ssize_t nbytes) except -1
    @cython.locals(short_read=bint)
    cdef bint _can_copy(self, RmaAccess access) except -1
    cdef bint _move_across(self, RmaAccess access, Control control, Py_ssize_t nbytes) except -1
    @cython.locals(low=Py_ssize_t, length=Py_ssize_t, here=Buffer, is_put=bint, combines=bint, reads=bint)
    cdef bint _copy(self, RmaAccess access, Py_ssize_t nbytes) except -1


@cython.locals(buffer=Buffer)
cdef bint _is_flat(RmaAccess access) except -1
cdef bint _apply(RmaAccess access, Span memory, Py_ssize_t start, Py_ssize_t nbytes) except -1
@cython.locals(operand=Span, operand_at=Py_ssize_t)
cdef bint _apply_at(RmaAccess access, Span memory, Py_ssize_t offset, Py_ssize_t nbytes) except -1
