cimport cython

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.core.futures cimport RequestFuture
from aiompi.core.operation cimport Completed, Operation
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.status cimport Status, check_status
from aiompi.leaf cimport objects, threads

cdef int NONE_DONE, NONE_ACTIVE, POLL_IN, UNDEFINED


cdef class Request(RequestFuture):
    @cython.final
    cdef Operation _pending(self)
    @cython.final
    cdef bint _test(self) except -1
    @cython.final
    cdef object _report(self, Status status)
    @cython.final
    cdef object _describe(self, Status status)


cdef class RequestCall
ctypedef object (*RequestStep)(RequestCall, object, object)


cdef class RequestCall(InlineCoroutine):
    cdef RequestStep run
    cdef object requests, statuses
    cdef bint with_objects

    cdef object _begin(self)


cdef RequestCall last_call

@cython.locals(call=RequestCall)
cdef RequestCall request_call(str name, RequestStep run, object requests, object statuses,
                              bint with_objects)
@cython.locals(request=Request)
cpdef Request request_for(Operation operation)
@cython.locals(usual=bint)
cpdef tuple check_requests(object requests, object statuses)

cdef object poll_once(Operation operation)
@cython.locals(request=Request)
cdef tuple polled(object requests, object statuses)
@cython.locals(request=Request, pending=bint)
cdef bint all_finished(tuple requests) except -1
@cython.locals(request=Request, index=Py_ssize_t, otherwise=Py_ssize_t)
cdef Py_ssize_t first_done(tuple requests) except -9
@cython.locals(request=Request, index=Py_ssize_t, any_active=bint)
cdef list all_done(tuple requests)
cdef tuple chosen(tuple requests, list indices)
@cython.locals(request=Request)
cdef ProgressEngine engine_of(tuple requests)
@cython.locals(request=Request)
cdef list active_operations(tuple requests)

@cython.locals(request=Request, timed=bint, engine=ProgressEngine)
cdef bint all_ready(tuple requests) except -1
cdef Py_ssize_t first_ready(tuple requests, bint read_on) except -9
@cython.locals(request=Request)
cdef object await_one(RequestCall call, object given, object unused)
@cython.locals(request=Request)
cdef object wait_one(RequestCall call, object given, object status)
cdef object wait_all(RequestCall call, object given, object statuses)
cdef object wait_any(RequestCall call, object given, object status)
cdef object wait_some(RequestCall call, object given, object statuses)

cdef list grown(object statuses, Py_ssize_t count)
@cython.locals(request=Request, index=Py_ssize_t)
cdef object describe_each(tuple requests, object statuses)
@cython.locals(request=Request, index=Py_ssize_t, values=list)
cdef object report_all(tuple requests, object statuses, bint with_objects)
cdef Py_ssize_t shown_index(Py_ssize_t index) noexcept
@cython.locals(request=Request)
cdef object report_at(tuple requests, Py_ssize_t index, Status status)
cdef object report_any(tuple requests, Py_ssize_t index, Status status, bint with_objects)
@cython.locals(values=object)
cdef object report_some(tuple requests, object statuses, bint with_objects)
cdef object take_result(Request request)
