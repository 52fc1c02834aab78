cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.core.matching cimport Entry, MatchQueue, matches
from aiompi.core.message cimport Inbound, IncomingMessage, Receiver, new_message, private_span
from aiompi.core.operation cimport Operation
from aiompi.core.progress cimport Completable, ProgressEngine
from aiompi.core.status cimport Status
from aiompi.core.wire cimport FrameWriter, RawHeader
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport recycle_buffer
from aiompi.serialization.codec cimport Codec
from aiompi.leaf cimport objects
from aiompi.leaf.memory cimport Span

cdef int ANY_SOURCE, ANY_TAG, PROC_NULL, EAGER, FIN, NOT_NEEDED, NOTICE, SYNCHRONOUS, OBJECT
cdef int UNCHECKED
cdef object DECODING
cdef int MESSAGE_OVERHEAD, RING_LOOKS, FRAMES_PER_READ
cdef Buffer NOTHING
cdef FreeList FREE_RECEIVES


cdef class MessageHandler:
    cdef bint admit(self, IncomingMessage message) except -1


cdef class InlineReceiver(Completable):
    cdef bint take(self, RawHeader header, Span frame, Py_ssize_t offset,
                   Py_ssize_t nbytes) except -1
    cdef bint claim(self, ReceiveQueues queues, Inbound inbound, Span frame,
                    Py_ssize_t offset) except -1
    cdef object on_message(self, IncomingMessage message)


cdef class InlineReceive(InlineReceiver):
    cdef Buffer buffer
    cdef Span payload
    cdef IncomingMessage message
    cdef bint as_object, is_pickle, claims, received
    cdef int source
    cdef int64_t tag, size

    @cython.locals(source=int, tag=int64_t)
    cdef bint take(self, RawHeader header, Span frame, Py_ssize_t offset,
                   Py_ssize_t nbytes) except -1
    cdef bint claim(self, ReceiveQueues queues, Inbound inbound, Span frame,
                    Py_ssize_t offset) except -1
    @cython.final
    cdef bint _fits(self, int element, int layout, int64_t size) noexcept
    cdef object on_message(self, IncomingMessage message)
    cdef object take_message(self, ReceiveQueues queues, IncomingMessage message)
    cdef void fill(self, Status status) noexcept


@cython.final
cdef class ReceiveQueues:
    cdef readonly MatchQueue posted, probes, unexpected
    cdef int64_t context, last_order
    cdef public MessageHandler handler
    cdef InlineReceiver polling
    cdef readonly dict backlogs

    cdef object setup(self, int64_t context)
    @cython.locals(receive=Receive)
    cdef Receive new_receive(self)
    cdef bint poll_for(self, InlineReceiver receiver, ProgressEngine engine,
                       FrameWriter sender) except -1
    cdef bint look_in_ring(self, InlineReceiver receiver, Inbound inbound) except -1
    @cython.locals(looks=int, nbytes=Py_ssize_t)
    cdef bint read_ring(self, Inbound inbound, Completable wanted, bint waits) except -1
    @cython.locals(charge=Py_ssize_t, flags=int, source=int, token=int, entry=Entry,
                   receive=Receive)
    cdef bint offer(self, Inbound inbound, Span frame, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    cpdef int64_t next_order(self) noexcept
    cpdef object arrive(self, IncomingMessage message)
    cdef object match_message(self, IncomingMessage message)
    @cython.locals(entry=Entry, receive=PostedReceive)
    cpdef PostedReceive find_receive(self, int source, int64_t tag)
    @cython.locals(entry=Entry, probe=PostedReceive)
    cpdef object finish_probes(self, IncomingMessage message)
    @cython.locals(message=IncomingMessage)
    cdef bint match_receive(self, PostedReceive receive) except -1
    @cython.locals(entry=Entry)
    cpdef object post(self, PostedReceive receive)
    cpdef object peek(self, int source, int64_t tag)


cdef class PostedReceive(Receiver):
    cdef public ReceiveQueues queues
    cdef public IncomingMessage message
    cdef Entry entry
    cdef readonly int64_t order
    cdef bint consumed

    cpdef object prepare(self)
    cdef MatchQueue match_queue(self)
    @cython.locals(entry=Entry)
    cpdef object unpost(self)
    cpdef object bind(self, IncomingMessage message)
    cpdef object consume(self)
    cdef object _finish_message(self)
    cpdef object fill(self, Status status)


cdef class Probe(PostedReceive):
    cdef MatchQueue match_queue(self)


cdef class Discard(PostedReceive):
    cpdef object bind(self, IncomingMessage message)


cdef class Receive(PostedReceive):
    cdef public Buffer buffer
    cdef public Codec codec
    cdef object outcome, problem, unpacking
    cdef bint decoded, after_send, takes_frames, copied
    cdef RawHeader header
    cdef Inbound sender

    cdef object expect(self, Buffer buffer, Codec codec)
    cpdef bint ready(self) except -1
    @cython.final
    cdef bint take(self, Inbound inbound, Span frame, Py_ssize_t offset,
                   Py_ssize_t nbytes) except -1
    cpdef object fill(self, Status status)
    @cython.locals(buffer=Buffer, direct=bint)
    cpdef object bind(self, IncomingMessage message)
    cdef bint _begins(self, IncomingMessage message) except -1
    cdef bint _check(self, IncomingMessage message, int element, Py_ssize_t room) except -1
    cdef object advance(self)
    cdef object _begin_unpacking(self, IncomingMessage message, Buffer buffer)
    cpdef Span payload(self)
    @cython.locals(buffer=Buffer)
    cdef object _finish_message(self)
    cpdef bint failed(self) except -1
    cdef object _decode(self)
    @cython.locals(status=Status)
    cpdef object value(self)
    @cython.locals(message=IncomingMessage)
    cdef object recycle(self)
    cpdef object object_result(self, Status status)


@cython.locals(receive=Receive)
cpdef Receive public_receive(ProgressEngine engine, object name, int rank, Buffer buffer,
                             int source, int64_t tag)
cdef bint fits(Buffer buffer, int element, int layout, int64_t size) noexcept
@cython.locals(queues=ReceiveQueues)
cpdef ReceiveQueues new_queues(int64_t context)
@cython.locals(queue=MatchQueue)
cdef MatchQueue _match_queue(bint wildcards)
