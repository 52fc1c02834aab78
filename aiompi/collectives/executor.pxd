cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.data cimport Data
from aiompi.collectives.steps cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.core.message cimport Message
from aiompi.core.operation cimport Operation
from aiompi.core.receiving cimport Gatekeeper, Mailbox, Receive
from aiompi.core.sending cimport Send
from aiompi.datatypes.buffers cimport Buffer

cdef int JOIN, RECEIVE, SEND, COLLECTIVE, FAILED, FINISHED, NOTICE, UNTYPED, STEPS_PER_ADVANCE
cdef int NUMBER_SHIFT, SHAPE_SHIFT
cdef int64_t COUNT_MASK, NUMBER_MASK, SHAPE_MASK
cdef Data NO_DATA


@cython.final
cdef class Series:
    cdef int64_t key, next_number, last_detail, last_count
    cdef int last_element


cdef class Executor(Gatekeeper):
    cdef Context context
    cdef Mailbox mailbox
    cdef dict by_tag, by_key, active
    cdef public dict schedules
    cdef Series default
    cdef bint watching

    @cython.locals(call=Call, series=Series)
    cdef bint admit(self, Message message) except -1
    cdef object _answer_finished(self, Series series, int64_t number, Message message)
    cdef Send notice(self, int rank, int64_t call_id, int flags, bytes cause, int element)
    @cython.locals(call=Call)
    cpdef object _look(self)


cdef class Call(Operation):
    cdef public Executor executor
    cdef public Context context
    cdef Series series
    cdef object user_tag, slices, told, failure, outcome
    cdef int64_t number, detail, count
    cdef int element, outstanding
    cdef Py_ssize_t next_step
    cdef Data data
    cdef public list steps
    cdef list children
    cdef public bint exact_element, running
    cdef bint advancing, ending, seen, consumed
    cdef public Operation prepared

    @cython.locals(series=Series)
    cdef object enrol(self, Executor executor, object name, object tag)
    @cython.locals(message=Message)
    cpdef object begin(self, Schedule schedule, Data data, int64_t detail, int64_t count)
    cdef bint inspect(self, Message message) except -1
    cdef bint _agrees(self, Message message) except -1
    cdef object advance(self)
    @cython.locals(step=Step)
    cdef bint _run_steps(self) except -1
    cdef object _adopt(self, Operation child)
    @cython.locals(send=Send)
    cdef object _send(self, Step step)
    @cython.locals(receive=Receive)
    cdef object _receive(self, Step step)
    cpdef object child_finished(self, Operation child)
    @cython.locals(step=Step)
    cdef bint _is_joining(self) except -1
    cdef object _on_received(self, Receive receive)
    cdef object _finish(self, object error)
    cpdef bint failed(self) except -1
    cpdef object consume(self)
    cpdef object value(self)
