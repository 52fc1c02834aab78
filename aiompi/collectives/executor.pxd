cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call_table cimport CollectiveCall, CallTable
from aiompi.collectives.data cimport BufferData, Data
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport Receive
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int JOIN, RECEIVE, SEND, COLLECTIVE, EAGER, STEPS_PER_ADVANCE
cdef int ALGORITHM_SHIFT, OP_SHIFT, ROOT_SHIFT, SHAPE_SHIFT
cdef int64_t NO_ROOT, SHAPE_MASK
cdef Data NO_DATA
cdef Buffer NOTHING
cdef list NO_STEPS


cdef class Executor(CallTable):
    cdef public object schedules
    cdef list recent
    cdef object one_job
    cdef Call spare, inline_call
    cdef BufferData spare_data

    @cython.locals(call=Call)
    cdef bint admit(self, IncomingMessage message) except -1
    @cython.locals(call=Call)
    cdef Call new_call(self, object name, object tag, bint as_request)
    @cython.locals(data=BufferData)
    cdef BufferData new_data(self, Buffer source, Buffer target, Py_ssize_t unit)


cdef class Call(CollectiveCall):
    cdef public Executor executor
    cdef public object sequel, conclusion, function
    cdef public bint as_request
    cdef object slices, outcome
    cdef int outstanding
    cdef Py_ssize_t next_step
    cdef Data data
    cdef Step unposted
    cdef Buffer landing
    cdef list steps
    cdef public list children
    cdef bint advancing, ending, consumed, had_job, streams
    cdef public bint begun
    cdef public Operation prepared

    cdef object reset(self, bint as_request)
    cpdef object plan(self, object plan, tuple arguments)
    cdef bint run_inline(self, object plan, tuple arguments) except -1
    @cython.locals(schedule=Schedule)
    cpdef object run(self, int kind, object collective, Data data, int root, int op,
                     Py_ssize_t length, Py_ssize_t unit, bint commutative)
    @cython.locals(place=int64_t)
    cpdef object begin(self, int kind, Schedule schedule, Data data, int root, int op,
                       int64_t count)
    cdef object _add_function(self)
    cpdef object load(self, Schedule schedule, Data data)
    @cython.locals(receive=Receive)
    cdef object child_matched(self, Operation child)
    @cython.locals(layout=int, shape=int64_t)
    cdef Buffer _place(self, Step step, Buffer buffer, IncomingMessage message)
    cdef object advance(self)
    @cython.locals(step=Step, data=Data)
    cdef bint _run_steps(self) except -1
    cdef object _end(self)
    @cython.locals(receive=Receive)
    cdef object _dismiss_children(self)
    @cython.locals(flags=int, count=int64_t)
    cdef object _send(self, Step step)
    @cython.locals(alone=bint)
    cdef object _receive(self, Step step)
    cdef object _post(self)
    @cython.locals(fits=bint)
    cdef bint take(self, IncomingMessage message) except -1
    cdef object _go_on(self)
    cpdef object child_finished(self, Operation child)
    @cython.locals(step=Step)
    cdef bint _is_joining(self) except -1
    cdef object _on_received(self, Receive receive)
    cdef object _take_whole(self, Step step, Span payload)
    cdef object _finish(self, object error)
    cpdef bint failed(self) except -1
    @cython.locals(used=BufferData)
    cpdef object consume(self)
    cdef object _conclude(self, Data data)
    cpdef object value(self)
    cdef object collect(self)
