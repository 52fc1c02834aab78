cimport cython
from libc.stdint cimport int64_t

from aiompi.core.credits cimport Budget
from aiompi.core.message cimport Inbound, IncomingMessage
from aiompi.core.receive cimport MessageHandler, ReceiveQueues, new_queues
from aiompi.core.send cimport Send
from aiompi.core.wire cimport FrameWriter
from aiompi.datatypes.buffers cimport Buffer

cdef int NOTICE, RMA, SMALL, MESSAGE_OVERHEAD


cdef class FreedHandler(MessageHandler):
    cdef dict ranks, unmatched

    @cython.locals(answer=Send, nothing=Buffer)
    cdef bint admit(self, IncomingMessage message) except -1


cdef class RevokedHandler(MessageHandler):
    cdef bint admit(self, IncomingMessage message) except -1


@cython.final
cdef class QueueTable:
    cdef readonly dict by_context, unmatched, aborted_scopes
    cdef int64_t recent_context
    cdef ReceiveQueues recent, closed
    cdef FreedHandler freed
    cdef object closings

    @cython.locals(queues=ReceiveQueues)
    cpdef list close(self, int64_t context, int rank)
    @cython.locals(key=object, queues=ReceiveQueues)
    cpdef ReceiveQueues get(self, int64_t context)
    cdef list _drain(self, ReceiveQueues queues, MessageHandler handler)


@cython.final
cdef class ReceiveFlow:
    cdef object peer
    cdef FrameWriter writer
    cdef Budget budget
    cdef QueueTable queue_table
    cdef Inbound inbound
    cdef dict backlogs, not_seeking

    @cython.locals(keep=bint)
    cdef bint accept(self, IncomingMessage message) except -1
    cdef bint _is_from_backlog(self, IncomingMessage message) except -1
    cdef object _seek_if_stalled(self)
