cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport BufferData, Data
from aiompi.collectives.executor cimport Executor, new_executor
from aiompi.collectives.identity cimport CallIdentity, TagCounter, read_notice, send_notice
from aiompi.collectives.schedule cimport Schedule
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport MessageHandler, Receive, ReceiveQueues
from aiompi.datatypes.buffers cimport Buffer

cdef int FAILED, FINISHED, NOTICE, ANY_SOURCE, KIND_MASK, NUMBER_SHIFT
cdef int64_t NUMBER_MASK
cdef Data NO_DATA
cdef Buffer NOTHING


cdef class CallTable(MessageHandler):
    cdef readonly Context context
    cdef ReceiveQueues queues
    cdef readonly dict by_key
    cdef readonly object late, schedules
    cdef public object broken
    cdef readonly int64_t refusals
    cdef TagCounter default
    cdef object tags, one_job
    cdef dict earlier
    cdef list last_schedules
    cdef Call latest, inline_call, spare_call
    cdef BufferData spare_data
    cdef bint check_scheduled

    @cython.locals(call=Call, counter=TagCounter)
    @cython.final
    cdef Call new_call(self, object name, object tag, bint as_request)
    cpdef object renumber(self, Call call, TagCounter counter, int64_t serial)
    @cython.final
    cdef object remove(self, Call call)
    @cython.locals(data=BufferData)
    @cython.final
    cdef BufferData new_data(self, Buffer source, Buffer target, Py_ssize_t unit)
    @cython.locals(call=Call)
    cdef bint admit(self, IncomingMessage message) except -1
    @cython.locals(counter=TagCounter, number=int64_t, key=int64_t)
    cdef bint _admit_without_call(self, IncomingMessage message) except -1
    @cython.locals(message=IncomingMessage)
    cpdef object fail_unmatchable(self)
    cdef object _fail_if_unmatchable(self, IncomingMessage message)
    cdef object _answer(self, IncomingMessage to, int flags, bytes cause, int64_t detail,
                        int element, int64_t count)
    @cython.final
    cdef object schedule_overdue_check(self)
    @cython.locals(call=Call)
    cpdef object _check_overdue(self)


cdef class Call(Operation):
    cdef readonly CallTable table
    cdef readonly Context context
    cdef readonly CallIdentity identity
    cdef Executor executor
    cdef public object next_round, make_result
    cdef object failure, outcome
    cdef readonly Operation inputs_copied
    cdef readonly bint as_request, running, begun
    cdef bint advancing, consumed, had_job

    @cython.final
    cdef object make_parts(self, CallTable table)
    @cython.final
    cdef object reset(self, object name, bint as_request)
    cpdef object plan(self, object plan, tuple arguments)
    @cython.final
    cdef bint run_inline(self, object plan, tuple arguments) except -1
    @cython.locals(schedule=Schedule)
    cpdef object run(self, int kind, object collective, Data data, int root, int op,
                     Py_ssize_t length, Py_ssize_t unit, bint commutative)
    cpdef object begin(self, int kind, Schedule schedule, Data data, int root, int op,
                       int64_t count)
    cpdef object load(self, Schedule schedule, Data data)
    @cython.locals(paused=bint)
    @cython.final
    cdef object _advance(self)
    @cython.final
    cdef bint _run_rounds(self) except -1
    @cython.final
    cdef object _release_inputs(self)
    @cython.final
    cdef bint take(self, IncomingMessage message) except -1
    @cython.locals(receive=Receive)
    cdef object child_matched(self, Operation child)
    cpdef object child_finished(self, Operation child)
    @cython.final
    cdef object _after_transfer(self, object error)
    @cython.locals(message=IncomingMessage, each=IncomingMessage)
    @cython.final
    cdef object _inspect_unexpected(self)
    @cython.final
    cdef bint inspect(self, IncomingMessage message) except -1
    cdef object _on_notice(self, IncomingMessage notice)
    cdef object _on_failure_notice(self, IncomingMessage notice)
    @cython.final
    cdef object _finish(self, object error)
    cpdef bint failed(self) except -1
    @cython.locals(used=BufferData)
    cpdef object consume(self)
    cpdef object value(self)
    @cython.final
    cdef object collect(self)
