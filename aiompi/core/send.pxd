cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.core.operation cimport Operation
from aiompi.core.wire cimport FrameWriter
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf cimport objects
from aiompi.transports.table cimport DirectCopy

cdef int NEW, UNSENT, QUEUED, IN_FLIGHT, DELIVERED, LOST
cdef Buffer NOTHING
cdef FreeList FREE_SENDS


cdef class Send(Operation):
    cdef readonly FrameWriter writer
    cdef public Buffer payload
    cdef public int64_t context, detail, count
    cdef public int flags
    cdef readonly int token
    cdef readonly Py_ssize_t nbytes
    cdef Py_ssize_t position
    cdef int state
    cdef public bint buffered, prefers_frames
    cdef bint free_rts, cancel_requested, consumed
    cdef public DirectCopy copy
    cdef public object leave_backlog
    cdef PayloadCopy payload_copy

    cpdef object prepare(self, int64_t context, Buffer payload, int flags)
    cpdef bint is_active(self) noexcept
    cdef void enqueue(self, FrameWriter writer) noexcept
    cdef void on_envelope_sent(self) noexcept
    cdef object end(self, object error)
    cpdef object abort(self, object error)
    cdef object release_direct_copy(self)
    cpdef object consume(self)
    cdef object recycle(self)
    cpdef Operation detach(self)
    cpdef object child_finished(self, Operation child)


@cython.locals(send=Send)
cpdef Send blank_send()


@cython.final
cdef class PayloadCopy(Operation):
    cdef Send send
    cdef Buffer private, original
    cdef Py_ssize_t position

    cdef object begin(self, Send send)
