cimport cython
from libc.stdint cimport int64_t

from aiompi.core.credits cimport Budget
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.message cimport Inbox, IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport MessageHandler, ReceiveQueues
from aiompi.core.send cimport Send
from aiompi.core.wire cimport Header
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span, Words

cdef int CREDIT, DATA, EAGER, CLOSE, NOTICE, RTS, CTS, SHARE, FIN, MESSAGE_OVERHEAD
cdef int PAID_OFFER, BACKLOG, RMA, SIZE_BITS, NEVER_OFFERED


cdef class FreedHandler(MessageHandler):
    cdef object ranks
    cdef dict unmatched

    @cython.locals(answer=Send, nothing=Buffer)
    cdef bint admit(self, IncomingMessage message) except -1


cdef class RevokedHandler(MessageHandler):
    @cython.locals(inbox=Inbox)
    cdef bint admit(self, IncomingMessage message) except -1


cdef class ControlHandler(MessageHandler):
    cdef PeerTable peer_table

    cdef bint admit(self, IncomingMessage message) except -1


@cython.final
cdef class QueueTable:
    cdef readonly dict by_context, unmatched, aborted_scopes
    cdef int64_t recent_context
    cdef ReceiveQueues recent, closed
    cdef FreedHandler freed

    @cython.locals(key=object, queues=ReceiveQueues)
    cpdef ReceiveQueues get(self, int64_t context)
    cdef list _drain(self, ReceiveQueues queues, MessageHandler handler)


cdef class PeerTable:
    cdef public ProgressEngine engine
    cdef public object settings, job, mailbox, close_mailbox, forget_mailbox
    cdef public Budget budget
    cdef readonly QueueTable queue_table
    cdef public bint anyone_gone, leaving, failed, may_connect, has_notices, scoped


cdef class Peer(Inbox):
    cdef readonly PeerTable peer_table
    cdef readonly object process
    cdef readonly Peer send_queue, inbound, pause
    cdef int64_t lent
    cdef dict remote_backlogs, unsought
    cdef public bint routed, ended, died, dismissed
    cdef public bint credited
    cdef readonly bint held
    cdef readonly int restarts
    cdef bint heard, reported_left, rested
    cdef int pauses_sent, pauses_heard
    cdef Words words

    cpdef object opened(self)
    cpdef object writable(self)
    @cython.locals(frame=IncomingMessage)
    cpdef bint deliver(self, Span header, Span payload, Py_ssize_t offset,
                       Py_ssize_t nbytes) except -1
    cdef object _on_other_frame(self, Header frame, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)
    @cython.locals(keep=bint)
    cdef object _on_envelope(self, IncomingMessage message)
    cdef bint _is_from_backlog(self, IncomingMessage message) except -1
    cdef bint _lend(self) except -1
    cdef object _seek_if_stalled(self)
    @cython.locals(message=IncomingMessage, unmatched=bint)
    cdef object _on_cancel(self, int token)
    @cython.locals(message=IncomingMessage)
    cdef IncomingMessage _streaming(self, Header frame, Py_ssize_t nbytes)
    @cython.locals(message=IncomingMessage)
    cpdef object landing(self, Span header, Py_ssize_t nbytes)
    @cython.locals(message=IncomingMessage)
    cpdef object landed(self, Span header, Py_ssize_t nbytes)
