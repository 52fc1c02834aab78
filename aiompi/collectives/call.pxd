cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport Data
from aiompi.collectives.executor cimport Executor, new_executor
from aiompi.collectives.identity cimport CallIdentity, TagCounter, read_notice, send_notice
from aiompi.collectives.schedule cimport Schedule
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport MessageHandler, Receive, ReceiveQueues
from aiompi.core.status cimport Status
from aiompi.leaf cimport objects

cdef int RECENT_SCHEDULES, FAILED, FINISHED, NOTICE, ANY_SOURCE, KIND_MASK, NUMBER_SHIFT
cdef int64_t NUMBER_MASK
cdef object DECODING, FunctionType
cdef Data NO_DATA


cdef class CallTable(MessageHandler):
    cdef readonly Context context
    cdef ReceiveQueues queues
    cdef readonly dict by_key
    cdef readonly object late, schedules
    cdef public object broken
    cdef readonly int64_t refusals
    cdef TagCounter default
    cdef object tags, one_job, partners, spare_coroutine
    cdef dict earlier, short_schedules
    cdef list recent_schedules, root_and_others
    cdef Py_ssize_t short_limit
    cdef Call latest, spare_call, older_call
    cdef bint check_due, posting_due

    @cython.locals(call=Call)
    @cython.final
    cdef Call new_call(self, object name, object tag, TagCounter counter)
    @cython.locals(counter=TagCounter)
    cdef Call _tagged_call(self, object name, object tag)
    cdef object _set_aside(self)
    @cython.locals(call=Call)
    @cython.final
    cdef Call _other_call(self, object name)
    cpdef object renumber(self, Call call, TagCounter counter, int64_t serial)
    @cython.final
    cdef inline object remove(self, Call call)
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
    cdef inline int post_soon(self) except -1
    @cython.final
    cdef object _stop_deferring(self)
    @cython.final
    cdef object schedule_overdue_check(self)
    @cython.locals(call=Call)
    cpdef object _check_overdue(self)


cdef class Call(Operation):
    cdef readonly CallTable table
    cdef readonly Context context
    cdef readonly CallIdentity identity
    cdef Executor executor
    cdef object next_round, make_result, failure, outcome
    cdef set told
    cdef readonly tuple prepared
    cdef readonly Operation inputs_copied
    cdef readonly bint running, begun
    cdef bint as_request, advancing, checks_only, consumed, found_waiting, polls

    @cython.final
    cdef object make_parts(self, CallTable table)
    cpdef tuple origin(self)
    cpdef bint ready(self) except -1
    @cython.locals(paused=bint)
    @cython.final
    cdef object _advance(self, bint polls)
    @cython.final
    cdef inline bint _postponed(self) except -1
    @cython.final
    cdef inline bint _run_rounds(self, bint polls) except -1
    cdef object _after_round(self)
    cdef object _add_function(self)
    cdef object _make_outcome(self, Data data)
    @cython.final
    cdef bint complete_inline(self) except -1
    @cython.final
    cdef object stop_deferring(self)
    @cython.final
    cdef bint defers(self, object plan, tuple arguments) except -1
    @cython.locals(schedule=Schedule)
    @cython.final
    cdef int run(self, int kind, int collective, Data data, int root, int op,
                    Py_ssize_t nbytes, Py_ssize_t unit, bint commutative) except -1
    @cython.locals(bits=int, number=int64_t, place=Py_ssize_t, schedule=Schedule)
    @cython.final
    cdef Schedule short_schedule(self, int collective, int root, Py_ssize_t nbytes,
                                 bint commutative, bint varying)
    @cython.final
    cdef object begin(self, int kind, Schedule schedule, Data data, int root, int op,
                      int64_t count)
    cdef object _prepare(self, int kind, Schedule schedule, Data data, int root, int op,
                         int64_t count)
    @cython.final
    cdef object _release_inputs(self)
    cdef bint take(self, IncomingMessage message) except -1
    cdef object child_matched(self, Operation child)
    cpdef object child_finished(self, Operation child)
    @cython.final
    cdef object _after_transfer(self, object error)
    @cython.final
    cdef bint check_overdue(self) except -1
    @cython.locals(message=IncomingMessage, each=IncomingMessage)
    @cython.final
    cdef object _inspect_unexpected(self)
    @cython.final
    cdef bint inspect(self, IncomingMessage message) except -1
    @cython.final
    cdef object _on_notice(self, IncomingMessage notice)
    @cython.final
    cdef object _on_failure_notice(self, IncomingMessage notice)
    @cython.final
    cdef inline int _finish(self, object error) except -1
    cpdef bint failed(self) except -1
    cpdef object consume(self)
    @cython.final
    cdef inline int _consume(self) except -1
    @cython.final
    cdef inline void _keep(self) noexcept
    cpdef object value(self)
    cpdef object object_result(self, Status status)
    @cython.final
    cdef object collect(self)
