cimport cython
from libc.stdint cimport int64_t

from aiompi.core.progress cimport ProgressEngine
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.peer cimport PeerTable, Peer
from aiompi.core.receive cimport (InlineReceive, MessageHandler, PostedReceive, Receive,
                                  ReceiveQueues, public_receive)
from aiompi.core.send cimport Send, blank_send
from aiompi.core.send_queue cimport SendQueue
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport parse_buffer
from aiompi.leaf cimport blocking, ints
from aiompi.serialization.codec cimport Codec

cdef int ANY_SOURCE, ANY_TAG, PROC_NULL, POLL_IN
cdef object MAX_TAG, current_scope
cdef Buffer NOTHING


@cython.final
cdef class RankMap:
    cdef public object owner, members, ranks
    cdef public int size
    cdef list peers
    cdef public tuple known_hosts

    @cython.locals(peer=Peer)
    cpdef Peer peer(self, int rank)
    cdef Peer _look_up(self, int rank)


@cython.final
cdef class Context:
    cdef public object owner, send_buffer, own_group, other_group, properties, handles, on_wait
    cdef public PeerTable peer_table
    cdef public ProgressEngine engine
    cdef public Codec codec
    cdef public int64_t id, origin
    cdef public RankMap rank_map, targets
    cdef public int rank, size, acknowledged, send_flags
    cdef public Context both
    cdef public bint freed, revoked, restricted, between_groups
    cdef public list dependents
    cdef public Py_ssize_t slice_size
    cdef public ReceiveQueues queues
    cdef public MessageHandler collectives
    cdef object __weakref__

    cdef object setup(self, object owner, int64_t identifier, RankMap rank_map, int rank,
                      object own_group)
    @cython.locals(both=Context, own_start=Py_ssize_t, other_start=Py_ssize_t, first=bint)
    cpdef object set_remote_group(self, RankMap remote)
    cpdef object add_dependent(self, Context dependent)
    @cython.locals(number=int)
    cpdef int check_rank(self, object name, object role, object rank, bint wildcard) except? -9
    cdef int _check_unusual_rank(self, object name, object role, object rank,
                                 bint wildcard) except? -9
    @cython.locals(number=int)
    cpdef int64_t check_tag(self, object name, object tag, bint wildcard) except? -9
    cdef int64_t _check_unusual_tag(self, object name, object tag, bint wildcard) except? -9
    @cython.locals(buffer=Buffer)
    cpdef Buffer parse(self, object name, object spec, bint writable)
    cpdef Buffer encode(self, object name, object value)
    cdef Buffer payload(self, object name, object data, bint as_object, int dest)
    @cython.locals(send=Send)
    cpdef Send new_send(self, object name, Buffer payload, int dest, int64_t tag, int flags)
    cdef int64_t _scope_number(self) except -1
    cdef Operation send(self, object name, Buffer payload, int dest, int64_t tag, int flags)
    @cython.locals(queue=SendQueue, scope=int64_t)
    cdef bint send_now(self, Buffer payload, int dest, int64_t tag, int flags) except -1
    cpdef Send start_send(self, Send send)
    cdef bint _fail_if_forbidden(self, Send send) except -1
    cdef Buffer room(self, object name, object spec, bint as_object, int source)
    @cython.locals(receive=Receive)
    cdef Receive new_receive(self, object name, Buffer buffer, int source, int64_t tag)
    cdef Receive receive(self, object name, Buffer buffer, int source, int64_t tag)
    cdef bint needs_operation(self, int source) except -1
    @cython.locals(message=IncomingMessage)
    cdef InlineReceive poll_for(self, Buffer buffer, int source, int64_t tag)
    cdef InlineReceive probe_frames(self, int source, int64_t tag, bint claims, bint waits)
    cdef bint receive_claimed(self, IncomingMessage message, Buffer buffer) except -1
    @cython.locals(scoped=bint)
    cpdef object post(self, ReceiveQueues queues, PostedReceive receive)
    cdef object _check_posted(self, PostedReceive receive)
