cimport cython
from libc.stdint cimport int64_t

from aiompi.core.message cimport Inbound, IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.send cimport Send
from aiompi.core.wire cimport FrameWriter
from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport DirectCopy

cdef int CANCEL_REPLY, COLLECTIVE, CTS, DATA, FIN, PAID_RTS, RMA, RTS, SHARE, SMALL, SYNCHRONOUS
cdef int NOT_NEEDED, COPIED, REVOKED, MESSAGE_OVERHEAD, SHARED_COPY_SIZE
cdef int EARLY_DATA, EARLY_SIZE, WHOLE_FRAME
cdef Span NOTHING


@cython.final
cdef class RendezvousSender:
    cdef FrameWriter writer
    cdef Py_ssize_t small_limit
    cdef dict unanswered
    cdef object streaming
    cdef Send early
    cdef bint retrying
    cdef int64_t free_rts, free_collective_rts

    cdef bint has_free_rts(self, int flags) noexcept
    cdef void _add_free_rts(self, int flags, int count) noexcept
    cdef bint put_rts(self, Send send, bint paid) except -1
    cdef bint _has_long_frames(self, Send send) except -1
    @cython.locals(send=Send)
    cdef object on_reply(self, int kind, int token, int64_t value)
    cdef object flush_data(self)
    cdef Py_ssize_t _put_data(self, Send send) except -1
    @cython.locals(copy=DirectCopy)
    cpdef object _share_copy_from(self, double start, Send send)
    cpdef object _share_copy(self, Send send)
    cdef object _count_direct_copy(self, Send send)


@cython.final
cdef class RendezvousReceiver:
    cdef Inbound inbound
    cdef readonly dict messages

    cdef bint on_rts(self, RendezvousMessage message) except -1
    @cython.locals(message=RendezvousMessage)
    cdef RendezvousMessage expecting(self, int token, Py_ssize_t nbytes)
    @cython.locals(message=RendezvousMessage)
    cdef object on_early_data(self, int token, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)


cdef class RendezvousMessage(IncomingMessage):
    cdef dict table
    cdef public DirectCopy copy
    cdef Span old_target
    cdef Py_ssize_t received, to_move, moved
    cdef bint starved, dropped_early
    cdef Operation releasing

    cpdef object pull(self, Span buffer)
    cdef object _start_transfer(self, Span target)
    cdef bint _prefers_frames(self, DirectCopy copy) except -1
    cdef object _aim(self, Span target)
    cdef bint _is_shared(self) except -1
    cdef object _reply(self, int kind, int value)
    cdef object on_unexpected(self)
    cpdef bint use_budget(self) except -1
    cdef object refund(self)
    cdef object write(self, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)
    cdef object on_data(self, Py_ssize_t nbytes)
    cdef object _check_whole(self)
    cdef object _tell_receiver(self)
    cdef object _end_copy(self, Py_ssize_t copied)
