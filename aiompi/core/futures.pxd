from aiompi.core.operation cimport Completed, Operation
from aiompi._util.call_site cimport caller_site
from aiompi.core.status cimport Status
from aiompi.leaf cimport lock


cdef class RequestFuture:
    cdef public Operation _operation
    cdef public bint _active, _observed
    cdef readonly list _callbacks
    cdef public object _cancel_message
    cdef object __weakref__

    cdef object _hold(self, Operation operation)
    cdef object _begin(self, Operation operation)
    cdef object _take(self, Status status)
