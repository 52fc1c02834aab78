cimport cython

from aiompi.core.futures cimport RequestFuture
from aiompi.core.operation cimport Operation
from aiompi.core.status cimport Status


cdef class Request(RequestFuture):
    cdef Operation _pending(self)
    cdef object _report(self, Status status)
    cdef object _describe(self, Status status)


@cython.locals(request=Request)
cpdef Request request_for(Operation operation)
cpdef list check_requests(object requests, object statuses)
@cython.locals(request=Request)
cdef list poll(list requests)
@cython.locals(request=Request, last=Operation)
cdef bint all_ready(list requests) except -1
@cython.locals(request=Request)
cdef bint all_finished(list requests) except -1
@cython.locals(request=Request)
cdef object complete(list requests)
@cython.locals(request=Request)
cdef list active_operations(list requests)
cdef list grown(object statuses, Py_ssize_t count)
@cython.locals(request=Request)
cdef object describe_each(list requests, object statuses)
@cython.locals(request=Request)
cdef list report_each(list requests, object statuses)
@cython.locals(request=Request)
cdef tuple report_first(list requests, object indices, Status status)
