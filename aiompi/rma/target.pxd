cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport PostedReceive
from aiompi.counters cimport Counters
from aiompi.datatypes.buffers cimport Buffer, items_of
from aiompi.datatypes.dataloop cimport ItemLayout
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport Control, address_of, fence
from aiompi.rma.accumulate cimport AccumulateOp
from aiompi.rma.channel cimport Condition, RmaChannel, new_buffer, reply_tag, zeroed
from aiompi.rma.exposed cimport ExposedMemory
from aiompi.rma.locks cimport TicketLock
from aiompi.rma.op_queue cimport OpQueue

cdef int EAGER, ACCUMULATE, BATCH, COMPLETE, FLUSH, GET, GET_ACCUMULATE, GET_KEY, LAYOUT, LOCK
cdef int OPEN, OPEN_ADDRESS, POST, PUT, UNLOCK, CODE_MASK, CODE_SHIFT, HAS_LAYOUT, KIND_MASK, WANTS_REPLY
cdef int64_t BATCH_LIMIT, LARGEST, LONGEST, NOTICE_UNIT, RECORD_SIZE, UPDATE_LIMIT, WAKE_ME
cdef Buffer NOTHING


@cython.final
@cython.no_gc
cdef class RmaRequest:
    cdef int64_t tag, offset, size
    cdef int kind
    cdef readonly int64_t length
    cdef readonly AccumulateOp update


@cython.locals(kind=int, code=int, update=AccumulateOp, expected=int64_t, request=RmaRequest)
cpdef RmaRequest parse(int64_t tag, int64_t detail, int64_t count, int64_t size)


@cython.final
cdef class TargetQueue(OpQueue):
    cdef readonly int origin
    cdef ItemLayout layout
    cdef Buffer layout_buffer
    cdef object layout_error, pending_error
    cdef bint overlapping
    cdef Py_ssize_t batch_position


cdef class TargetHandler(RmaChannel):
    cdef readonly ExposedMemory exposed
    cdef ExposedMemory retained
    cdef Control control
    cdef Span used
    cdef dict queues, regions
    cdef readonly dict ticket_locks
    cdef readonly set departed
    cdef set watched, watchers, unused
    cdef int posts, completes, reported_to
    cdef public int native_transfers
    cdef public object rma_ops, on_unused_by_all

    cdef object open(self, Span memory, Span control, bint listed)
    cdef object close(self, bint orderly)
    cdef int notice_word(self, int rank, int kind) noexcept
    cpdef bint has_notice(self, int rank, int kind) except -1
    @cython.locals(at=Py_ssize_t)
    cpdef int use_notice(self, int rank, int kind) except -1
    cpdef object ask_for_message(self, int rank, int kind, bint wanted)
    @cython.locals(queue=TargetQueue)
    cpdef Operation unserved(self, int origin)
    @cython.locals(queue=TargetQueue, at_once=bint)
    cdef object on_request(self, IncomingMessage message)
    cdef bint _serve(self, TargetQueue queue, int64_t tag, int64_t detail, int64_t count, Span data,
                     Py_ssize_t at, Py_ssize_t size) except -1
    @cython.locals(counters=Counters, at=Py_ssize_t, left=Py_ssize_t, size=Py_ssize_t)
    cdef bint _serve_batch(self, TargetQueue queue, Span data, Py_ssize_t start,
                           Py_ssize_t nbytes) except -1
    cdef int _fail(self, TargetQueue queue, int64_t tag, object error) except -1
    cdef int _reply(self, int origin, int64_t tag, Buffer data) except -1
    cdef ExposedMemory _exposed(self)
    @cython.locals(writes=bint)
    cdef Buffer _target_buffer(self, TargetQueue queue, RmaRequest request)
    @cython.locals(result=Buffer)
    cdef bint _accumulate(self, TargetQueue queue, RmaRequest request, Span data,
                          Py_ssize_t at) except -1
    cdef object _set_layout(self, TargetQueue queue, RmaRequest request, bytes description)
    @cython.locals(own=TicketLock)
    cdef object _synchronize(self, TargetQueue queue, RmaRequest request)
    cdef object _on_notice(self, int origin, int kind, bint counted)
    @cython.locals(waiting=PostedReceive)
    cdef object _end_waits(self, int origin, int notice, bint arrived)


cdef class Notices(Condition):
    cdef TargetHandler handler
    cdef int kind
    cdef list ranks

    cdef bint poll_for(self, int kind, list ranks) except -1
    cdef bint holds(self) except -1
