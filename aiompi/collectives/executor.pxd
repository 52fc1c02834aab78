cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport Data
from aiompi.collectives.identity cimport CallIdentity
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.peer cimport Peer
from aiompi.core.receive cimport InlineReceiver, Receive, ReceiveQueues
from aiompi.core.send cimport blank_send
from aiompi.core.wire cimport RawHeader
from aiompi.datatypes.buffers cimport Buffer, NoncontiguousBuffer
from aiompi.leaf.memory cimport Span

cdef int ALLOWED, SPENT, UNASKED
cdef int JOIN, RECEIVE, SEND, COLLECTIVE, EAGER, MOST_DEFERRED, STEPS_PER_RUN, SHAPE_SHIFT
cdef int64_t SHAPE_MASK
cdef Data NO_DATA


cdef class Executor(InlineReceiver):
    cdef Context context
    cdef ReceiveQueues queues
    cdef CallIdentity identity
    cdef Data data
    cdef Schedule schedule
    cdef list children
    cdef object slices, error
    cdef Py_ssize_t next_step, first_index
    cdef Step first
    cdef Peer peer
    cdef int64_t deferred
    cdef int outstanding, budget, peer_rank
    cdef bint stopped, waiting, defers, posting, reduced

    @cython.final
    cdef void reset(self) noexcept
    @cython.final
    cdef int load(self, Schedule schedule, Data data) except -1
    @cython.locals(step=Step, steps=list, count=int)
    @cython.final
    cdef bint run(self, Operation call, bint polls) except -1
    @cython.final
    cdef bint _pause(self, Operation call) except -1
    @cython.final
    cdef inline int _take_deferred(self, Operation call, bint polls) except -1
    @cython.final
    cdef inline bint may_poll(self) except -1
    @cython.final
    cdef void ask_again(self) noexcept
    @cython.locals(child=Operation)
    @cython.final
    cdef int _drop_children(self) except -1
    @cython.locals(position=int)
    @cython.final
    cdef inline int _deferred_from(self, int source) except -2
    @cython.final
    cdef inline int _undefer(self, int position) except -1
    @cython.locals(message=IncomingMessage, index=Py_ssize_t, position=Py_ssize_t)
    @cython.final
    cdef object _take_unexpected(self, Operation call)
    @cython.locals(position=int)
    @cython.final
    cdef set awaited(self)
    @cython.final
    cdef bint can_go_on(self) noexcept
    @cython.final
    cdef bint run_slice(self) except -1
    @cython.final
    cdef int end(self) except -1
    @cython.final
    cdef int stop(self) except -1
    @cython.final
    cdef int _add_child(self, Operation call, Operation child) except -1
    @cython.final
    cdef inline int _turn_to(self, int rank) except -1
    @cython.locals(count=int64_t)
    @cython.final
    cdef inline int _send(self, Operation call, Step step) except -1
    @cython.final
    cdef inline bint _send_now(self, Span memory, Py_ssize_t offset, int64_t count) except -1
    @cython.locals(flags=int, packs=bint)
    cdef object _send_later(self, Operation call, Step step, Buffer memory, int64_t count)
    cdef object _post_all(self, Operation call, Step step)
    @cython.locals(position=Py_ssize_t)
    @cython.final
    cdef inline object _receive(self, Operation call, Step step)
    @cython.locals(step=Step)
    @cython.final
    cdef inline Step _deferred_step(self, int position)
    @cython.locals(element=int, layout=int)
    cdef bint take(self, RawHeader header, Span frame, Py_ssize_t offset,
                   Py_ssize_t nbytes) except -1
    cdef object on_message(self, IncomingMessage message)
    @cython.final
    cdef bint take_message(self, Operation call, IncomingMessage message) except -1
    @cython.locals(frame=Span, offset=Py_ssize_t)
    @cython.final
    cdef bint _take_message(self, int position, IncomingMessage message) except -1
    @cython.final
    cdef bint _take(self, int position, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                    int layout, int64_t count) except -1
    @cython.final
    cdef inline int64_t _shape_in(self, int64_t count) noexcept
    @cython.final
    cdef int post_deferred(self, Operation call) except -1
    @cython.final
    cdef int _post(self, Operation call, Step step) except -1
    @cython.locals(shared=bint, room=Buffer)
    cdef Buffer _room_for(self, Step step)
    @cython.final
    cdef int on_matched(self, Receive receive) except -1
    @cython.final
    cdef object on_received(self, Receive receive)
    @cython.final
    cdef set unfinished(self)
    @cython.final
    cdef set partners(self)


cdef int _consume(IncomingMessage message) except -1
@cython.locals(bit=int64_t)
cdef int64_t _bit(int position) noexcept
@cython.locals(executor=Executor)
cpdef Executor new_executor(CallIdentity identity, ReceiveQueues queues)
