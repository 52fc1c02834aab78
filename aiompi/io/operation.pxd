cimport cython
from libc.stdint cimport int64_t

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.core.context cimport Context
from aiompi.core.operation cimport Operation
from aiompi.core.requests cimport request_for
from aiompi.core.status cimport Status


@cython.final
cdef class Wait:
    cdef Operation operation


@cython.locals(wait=Wait)
cpdef Wait wait_for(Operation operation)


cdef class FileOperation(Operation):
    cdef public Context context
    cdef public object path, steps, agreed_error
    cdef public int64_t count
    cdef public bint busy
    cdef bint may_spin, listed
    cdef object outcome
    cdef Operation awaited, _ending

    @cython.final
    cdef object prepare(self, Context context, object name, object path)
    cpdef object start(self, object steps, bint may_spin)
    @cython.final
    cdef dict _waits(self)
    @cython.final
    cdef object _resume(self, bint may_spin)
    @cython.final
    cdef object _resume_after(self, Operation awaited)
    cpdef object child_finished(self, Operation child)
    @cython.locals(awaited=Operation, is_ready=bint)
    cpdef bint ready(self) except -1
    cdef object _fail(self, object error)
    cdef object _end(self, object error)
    cpdef object fill(self, Status status)
    cpdef object value(self)


cdef class FileCall(InlineCoroutine):
    cdef FileOperation operation
    cdef object status
    cdef bint as_request

    @cython.locals(operation=FileOperation)
    cdef object _begin(self)
    @cython.final
    cdef object end_with(self, FileOperation operation)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)


@cython.locals(call=FileCall)
cpdef object awaiting(FileOperation operation, object status)
@cython.locals(call=FileCall)
cpdef object requesting(FileOperation operation)
