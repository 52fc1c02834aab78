cimport cython
from libc.stdint cimport int64_t

from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport Receive
from aiompi.core.send cimport Send
from aiompi.counters cimport Counters
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.window cimport fence
from aiompi.rma.arguments cimport RmaAccess
from aiompi.rma.channel cimport new_buffer
from aiompi.rma.direct cimport DirectTarget
from aiompi.rma.locks cimport TicketLock
from aiompi.rma.op_queue cimport OpQueue, RmaOp, RmaWait

cdef int FINISHED_JOB, IDLE, WORKED, RMA
cdef int ACCUMULATE, BATCH, COMPLETE, FLUSH, GET, GET_ACCUMULATE, GET_KEY, LAYOUT, LOCK, PUT, UNLOCK
cdef int CODE_SHIFT, HAS_LAYOUT, NOTICE_UNIT, WAKE_ME
cdef Py_ssize_t BATCH_LIMIT, RECORD_SIZE, SLICES_IN_CALL, OPERATION_OVERHEAD
cdef Buffer NOTHING


@cython.final
cdef class LockWait(RmaWait):
    cdef TicketLock ticket_lock


cdef class NativeTransfer(RmaWait):
    cdef OriginQueue queue
    cdef object on_success, failure_text

    cpdef object child_finished(self, Operation child)


cdef class OriginQueue(DirectTarget):
    cdef Py_ssize_t size, unit, backlog_bytes, cancelled_writes
    cdef object dtype, backlog, description, task_lock, locking_task
    cdef readonly object active, lock
    cdef readonly bint idle, unconfirmed
    cdef bint accessible, advancing, native_atomics, batch_job_due
    cdef OpQueue op_queue
    cdef list failed
    cdef tuple remote_region
    cdef Buffer batch
    cdef Py_ssize_t batch_size, batch_sends, batch_bytes

    @cython.locals(rma_op=RmaOp)
    cdef RmaOp _new_op(self, object name)
    cdef RmaOp _start(self, RmaOp rma_op, object steps)
    cdef list add_to_backlog(self, RmaOp rma_op, Py_ssize_t nbytes, Py_ssize_t limit)
    cdef int _note_failure(self, RmaOp rma_op) except -1
    cpdef object _retire(self, RmaOp rma_op)
    cdef bint _is_oldest(self, RmaOp rma_op) except -1
    cdef Operation _wait_for_earlier(self, RmaOp rma_op)
    @cython.locals(each=RmaOp)
    cdef object take_error(self)
    cdef int check_present(self, object name) except -1
    cdef bint is_flushed(self, bint remote) noexcept
    @cython.locals(newest=RmaOp)
    cdef int poll_operations(self, bint remote) except -1
    cdef bint _needs_no_op(self) noexcept
    @cython.locals(total=Py_ssize_t, allowed=bint)
    cdef bint _has_room(self, Py_ssize_t nbytes) except -1
    @cython.locals(end=Py_ssize_t)
    cdef int _append(self, int64_t tag, int64_t detail, int64_t count, Buffer data) except -1
    @cython.locals(counters=Counters)
    cpdef object send_batch(self)
    cdef Send _send(self, object name, int64_t tag, int64_t detail, int64_t count, Buffer data)
    cdef Send _send_soon(self, object name, int64_t tag, int64_t detail, int64_t count, Buffer data)
    cdef Receive send_request(self, object name, int64_t tag, int64_t count, Buffer result)
    @cython.locals(has_ticket=bint)
    cdef Operation acquire(self, object name, bint exclusive)
    cpdef Operation flush(self, object name, bint remote)
    cdef int _flush(self, RmaOp rma_op, bint remote) except -1
    cdef Operation _confirm(self, RmaOp rma_op, int kind)
    cdef Operation unlock(self, object name, bint requested)
    cdef bint _release(self, object name, bint requested) except -1
    cdef int signal(self, object name, int kind) except -1
    cdef Operation complete(self)
    cdef RmaOp move(self, object name, RmaAccess access)
    @cython.locals(outcome=int, nbytes=Py_ssize_t, tag=int64_t, offset=int64_t)
    cdef bint move_now(self, object name, RmaAccess access) except -1
    @cython.locals(in_order=bint)
    cdef bint _may_be_direct(self, RmaAccess access, bint is_oldest) noexcept
    cdef bint _may_be_native(self, RmaAccess access) except -1
    @cython.locals(tag=int64_t, changed=Buffer)
    cdef tuple _begin_requests(self, object name, RmaAccess access, bint has_layout)
    @cython.locals(result=Buffer)
    cdef Operation _send_chunk(self, RmaOp rma_op, RmaAccess access, int64_t tag, int64_t offset,
                               Py_ssize_t most)


cdef Py_ssize_t _record_length(Py_ssize_t size) noexcept
