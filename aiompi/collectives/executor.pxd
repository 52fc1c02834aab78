cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport Data
from aiompi.collectives.identity cimport CallIdentity
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport Receive, ReceiveQueues
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int JOIN, RECEIVE, SEND, COLLECTIVE, EAGER, STEPS_PER_RUN, SHAPE_SHIFT
cdef int64_t SHAPE_MASK
cdef Data NO_DATA
cdef list NO_STEPS


@cython.final
cdef class Transfers:
    cdef Context context
    cdef ReceiveQueues queues
    cdef CallIdentity identity
    cdef list children
    cdef Step deferred
    cdef Buffer deferred_buffer
    cdef object told
    cdef int outstanding
    cdef bint found_waiting

    @cython.locals(flags=int, detail=int64_t, count=int64_t, send=Send)
    cdef object send(self, Operation call, Step step, Data data, bint prefers_frames)
    cdef object receive(self, Operation call, Step step, Data data, bint polling)
    cdef object post_deferred(self, Operation call)
    @cython.locals(fits=bint)
    cdef bint can_take(self, Operation call, IncomingMessage message) except -1
    cdef object take(self, IncomingMessage message, Data data)
    @cython.locals(layout=int, shape=int64_t)
    cdef Buffer place(self, Step step, Buffer buffer, IncomingMessage message, Data data)
    cdef object on_received(self, Receive receive, Data data)
    @cython.locals(receive=Receive)
    cdef object recycle(self)


cdef object _store(Step step, Span payload, Data data)


@cython.final
cdef class Executor:
    cdef Transfers transfers
    cdef Data data
    cdef list steps
    cdef object slices
    cdef Py_ssize_t next_step
    cdef bint prefers_frames, stopped

    cdef void reset(self) noexcept
    cdef object load(self, Schedule schedule, Data data)
    @cython.locals(step=Step)
    cdef bint run(self, Operation call, bint polling) except -1
    @cython.locals(step=Step)
    cdef bint wait_is_over(self) except -1
    cdef object end(self)


@cython.locals(transfers=Transfers, executor=Executor)
cpdef Executor new_executor(CallIdentity identity, ReceiveQueues queues)
