cimport cython

from aiompi.collectives.call cimport CallTable
from aiompi.comm.base cimport CommBase
from aiompi.comm.constructors cimport new_handle
from aiompi.core.context cimport Context
from aiompi.core.operation cimport Operation, WaitSet
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.requests cimport Request, request_for
from aiompi.leaf cimport blocking, ints, objects
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport fence
from aiompi.rma.accumulate cimport AccumulateOp
from aiompi.rma.arguments cimport RmaAccess
from aiompi.rma.locks cimport TicketLock
from aiompi.rma.op_queue cimport RmaOp
from aiompi.rma.origin cimport OriginQueue
from aiompi.rma.target cimport Notices, TargetHandler

cdef int PROC_NULL, STARTS_PER_POLL, LONG_ACCESS
cdef Py_ssize_t ROW, SIZE, UNIT
cdef Span NO_MEMORY


@cython.final
cdef class WindowState:
    cdef readonly Context context
    cdef readonly CommBase comm
    cdef readonly TargetHandler handler
    cdef readonly Span memory
    cdef readonly int flavor
    cdef readonly bint freed
    cdef readonly list queues
    cdef readonly dict hints, mapped
    cdef public object name, errhandler, file, pooled
    cdef list native_elements
    cdef Span rows
    cdef public bint native_atomics
    cdef ProgressEngine engine
    cdef Operation finished
    cdef Notices notices
    cdef RmaAccess access
    cdef Request last_request
    cdef list targets, started, posted
    cdef dict ranks, waits
    cdef size_t starts, syncs
    cdef int locks
    cdef bint fenced, unfenced, locked_all

    cpdef Py_ssize_t size_of(self, int rank) except -1
    cpdef Py_ssize_t unit_of(self, int rank) except -1
    cpdef object open(self, Span memory, Span control)
    @cython.locals(queue=OriginQueue, ticket_lock=TicketLock)
    cpdef object close(self, bint orderly)
    cpdef object _retire(self)
    cpdef object check_no_rank_died(self, object name)
    @cython.locals(queue=OriginQueue)
    cpdef OriginQueue queue(self, int rank)
    @cython.locals(queue=OriginQueue)
    cdef OriginQueue _new_queue(self, int rank)
    @cython.locals(number=int)
    cdef OriginQueue queue_of(self, object name, object role, object rank)
    cdef OriginQueue target_of(self, object name, object rank)
    cdef int check_target(self, OriginQueue queue, RmaAccess access) except -1
    cdef int _check_update(self, OriginQueue queue, RmaAccess access, AccumulateOp update) except -1
    cdef object start(self, object name, OriginQueue queue, RmaAccess access)
    @cython.locals(request=Request)
    cdef object completed(self)
    @cython.locals(request=Request)
    cdef object _pending(self, OriginQueue queue, RmaOp rma_op, Py_ssize_t nbytes)
    cdef bint must_yield(self) except -1
    cdef object yield_if_due(self)
    @cython.locals(rma_op=Operation, polled=bint)
    cdef Operation poll_for(self, list rma_ops)
    cdef object _check_native_atomics(self, RmaAccess access, OriginQueue queue)
    @cython.locals(requested=bint)
    cdef Operation release_lock(self, object name, OriginQueue queue)
    @cython.locals(queue=OriginQueue)
    cpdef object flush(self, object name, list queues, bint remote)
    cdef object finish(self, object name, list rma_ops, list queues)


@cython.locals(table=CallTable)
cdef object _break_cycles(Context context)
@cython.locals(queue=OriginQueue)
cdef int _end_flush(object name, list queues) except -1
