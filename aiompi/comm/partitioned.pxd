cimport cython
from libc.stdint cimport int64_t

from aiompi.comm.base cimport CommBase
from aiompi.comm.persistent cimport PersistentCall
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport InlineReceiver, MessageHandler, Receive, ReceiveQueues
from aiompi.core.send cimport Send
from aiompi.core.status cimport Status
from aiompi.core.wire cimport RawHeader
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf cimport ints, threads
from aiompi.leaf.memory cimport Span

cdef int EAGER, NOT_NEEDED, OFFSET_SHIFT, PROC_NULL
cdef Buffer NOTHING

cdef class Transfer
cdef class PartitionedSend
cdef class PartitionedReceive


cdef class FrameReader(InlineReceiver):
    cdef PartitionedReceive receive

    @cython.locals(source=int)
    cdef bint take(self, RawHeader header, Span frame, Py_ssize_t offset,
                   Py_ssize_t nbytes) except -1


cdef class PartitionTable(MessageHandler):
    cdef readonly Context context
    cdef readonly object late
    cdef ReceiveQueues queues
    cdef int64_t channels_made
    cdef dict active
    cdef FrameReader reader

    @cython.locals(receive=PartitionedReceive)
    cdef bint admit(self, IncomingMessage message) except -1


cdef class Channel(PersistentCall):
    cdef Context parent
    cdef PartitionTable table
    cdef Buffer buffer
    cdef Span progress
    cdef object role
    cdef int peer
    cdef int64_t tag, base, number
    cdef Py_ssize_t partitions, partition_size
    cdef bint active

    @cython.final
    cdef object _check(self, CommBase comm, object role, object buf, object partitions,
                       object peer, object tag, object info)
    @cython.final
    cdef bint _begin(self, Transfer transfer) except -1
    @cython.final
    cdef Py_ssize_t _index(self, str name, object partition) except -1


cdef class Transfer(Operation):
    cdef Channel channel
    cdef dict children
    cdef object failure
    cdef bint stopped, busy

    @cython.final
    cdef int _add_child(self, Operation child) except -1
    cpdef object child_finished(self, Operation child)
    @cython.final
    cdef int _finish_if_over(self) except -1


cdef class SendChannel(Channel):
    @cython.locals(send=PartitionedSend)
    cdef Operation start(self)
    cdef int on_free(self, Operation operation) except -1
    @cython.locals(first=Py_ssize_t, last=Py_ssize_t, index=Py_ssize_t)
    cdef int ready_range(self, str name, Operation operation, object low, object high) except -1
    @cython.locals(indices=list, place=Py_ssize_t, first=Py_ssize_t, stop=Py_ssize_t,
                   index=Py_ssize_t)
    cdef int ready_list(self, Operation operation, object partitions) except -1
    @cython.locals(send=PartitionedSend)
    @cython.final
    cdef PartitionedSend _active_send(self, str name, Operation operation)


cdef class PartitionedSend(Transfer):
    cdef SendChannel sender
    cdef Py_ssize_t unready
    cdef bint is_expected

    @cython.final
    cdef object send_partitions(self, Py_ssize_t first, Py_ssize_t stop)
    @cython.locals(detail=int64_t)
    @cython.final
    cdef object _send(self, Py_ssize_t offset, Py_ssize_t nbytes)
    @cython.final
    cdef Send _new_send(self, Buffer payload, int64_t detail)


cdef class ReceiveChannel(Channel):
    cdef Buffer words
    cdef Receive announcement, spare
    cdef object mismatch
    cdef Py_ssize_t size, counted
    cdef bint in_order, is_lost

    @cython.locals(receive=PartitionedReceive)
    cdef Operation start(self)
    @cython.locals(size=Py_ssize_t, end=Py_ssize_t, index=Py_ssize_t, stop=Py_ssize_t,
                   before=int64_t)
    @cython.final
    cdef int note_arrival(self, Py_ssize_t offset, Py_ssize_t nbytes) except -1
    @cython.final
    cdef bint _is_whole(self, Py_ssize_t index) except -1
    cdef bint has_arrived(self, Operation operation, object partition) except -1


cdef class PartitionedReceive(Transfer):
    cdef ReceiveChannel receiver
    cdef Receive posted
    cdef object problem, scope, outcome

    @cython.final
    cdef object begin(self)
    @cython.locals(message=IncomingMessage)
    @cython.final
    cdef object _receive_next(self)
    @cython.locals(receive=Receive)
    @cython.final
    cdef object _post(self)
    @cython.final
    cdef int _unpost(self) except -1
    cpdef bint ready(self) except -1
    @cython.final
    cdef int _read_ring(self) except -1
    @cython.final
    cdef bint fits(self, int64_t detail, Py_ssize_t nbytes) noexcept
    @cython.final
    cdef bint _is_inside(self, int64_t detail, Py_ssize_t nbytes) noexcept
    @cython.final
    cdef int write(self, int64_t detail, Span frame, Py_ssize_t at, Py_ssize_t nbytes) except -1
    @cython.final
    cdef int take_message(self, IncomingMessage message, Span frame, Py_ssize_t at) except -1
    @cython.final
    cdef int _count(self, Py_ssize_t nbytes) except -1
    @cython.locals(receive=Receive, offset=Py_ssize_t)
    cdef object child_matched(self, Operation child)
    @cython.locals(receive=Receive)
    cpdef object child_finished(self, Operation child)
    cpdef object fill(self, Status status)
    cpdef object value(self)
    cpdef object object_result(self, Status status)
