cimport cython

from aiompi.core.credits cimport Budget
from aiompi.core.dispatch cimport QueueTable, ReceiveFlow
from aiompi.core.message cimport Inbound, IncomingMessage, new_message
from aiompi.core.operation cimport Completed
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.receive cimport InlineReceive, MessageHandler
from aiompi.core.rendezvous cimport RendezvousMessage, RendezvousReceiver
from aiompi.core.send cimport Send
from aiompi.core.send_queue cimport SendQueue
from aiompi.core.wire cimport FrameWriter, Header, RawHeader
from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport Link, Transport

cdef int CANCEL_REPLY, CREDIT, CTS, DATA, EAGER, FIN, NOTICE, PAID_RTS, RTS, SHARE
cdef int EAGER_ONLY, MESSAGE_OVERHEAD, SIZE_BITS


cdef class ControlHandler(MessageHandler):
    cdef PeerTable peer_table

    cdef bint admit(self, IncomingMessage message) except -1


cdef class PeerTable:
    cdef public ProgressEngine engine
    cdef public object settings, job
    cdef public Budget budget
    cdef readonly QueueTable queue_table
    cdef readonly Completed completed
    cdef InlineReceive inline_receive
    cdef public bint anyone_gone, leaving, failed, may_connect, has_notices, scoped


@cython.final
cdef class CheckpointPause:
    cdef SendQueue send_queue
    cdef RendezvousReceiver rendezvous
    cdef readonly bint active
    cdef bint finished
    cdef int sent, received

    @cython.locals(message=RendezvousMessage)
    cdef object advance(self)
    @cython.locals(send=Send)
    cdef bint on_pause_frame(self) except -1


cdef class Peer(Link):
    cdef readonly PeerTable peer_table
    cdef readonly object process, gone_error
    cdef readonly Transport transport
    cdef readonly list counters
    cdef RawHeader header
    cdef Header control_header
    cdef FrameWriter writer
    cdef readonly SendQueue send_queue
    cdef readonly Inbound inbound
    cdef ReceiveFlow flow
    cdef readonly RendezvousReceiver rendezvous
    cdef readonly CheckpointPause pause
    cdef readonly int restarts
    cdef public bint routed, ended, died, dismissed
    cdef bint credited, reported_left

    cpdef object opened(self)
    cpdef object writable(self)
    cpdef bint deliver(self, Span header, Span payload, Py_ssize_t offset,
                       Py_ssize_t nbytes) except -1
    @cython.locals(message=IncomingMessage)
    cdef object _on_eager(self, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)
    @cython.locals(message=RendezvousMessage)
    cdef object _on_rts(self)
    @cython.locals(frame=Header)
    cdef object _on_other_frame(self, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)
    cdef object _on_data(self, int token, Span payload, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object landing(self, Span header, Py_ssize_t nbytes)
    @cython.locals(message=RendezvousMessage)
    cpdef object landed(self, Span header, Py_ssize_t nbytes)
    @cython.locals(message=IncomingMessage)
    cdef object _on_cancel(self, int token)
    @cython.locals(message=IncomingMessage)
    cdef object _forget_unanswered(self)
