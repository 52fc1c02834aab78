cimport cython
from libc.stdint cimport int64_t

from aiompi.comm.base cimport CommBase
from aiompi.comm.point_to_point cimport send_buffered
from aiompi.core cimport requests as core_requests
from aiompi.core.operation cimport Completed, Operation
from aiompi.core.requests cimport Request, RequestCall, check_requests
from aiompi.datatypes.buffers cimport Buffer

cdef int BUFFERED, RECEIVE
cdef int64_t last_startall


cdef class PersistentCall:
    cdef CommBase comm
    cdef object name

    cdef Operation start(self)
    cdef int on_free(self, Operation operation) except -1
    cdef int ready_range(self, str name, Operation operation, object low, object high) except -1
    cdef int ready_list(self, Operation operation, object partitions) except -1
    cdef bint has_arrived(self, Operation operation, object partition) except -1


cdef class PersistentMessage(PersistentCall):
    cdef Buffer buffer
    cdef int mode, rank, peer
    cdef int64_t tag

    cdef Operation start(self)


cdef class Prequest(Request):
    cdef PersistentCall _call
    cdef int64_t _startall

    @cython.final
    cdef inline int _check_startable(self) except -1
    @cython.final
    cdef object _refuse_start(self)
    @cython.final
    cdef int _start(self) except -1
    @cython.final
    cdef Operation _started(self)
    @cython.final
    cdef PersistentCall _known_call(self, str name)


cdef PersistentCall call_of(Prequest request)
@cython.locals(request=Prequest)
cdef object start_one(RequestCall call, object given, object unused)
@cython.locals(request=Prequest)
cdef object start_all(RequestCall call, object given, object unused)
@cython.locals(request=Prequest)
cdef object ready_one(RequestCall call, object given, object partition)
@cython.locals(request=Prequest)
cdef object ready_between(RequestCall call, object given, object bounds)
@cython.locals(request=Prequest)
cdef object ready_listed(RequestCall call, object given, object partitions)
cdef int yield_if_due(RequestCall call, Prequest request) except -1


cdef class CommPersistent(CommBase):
    pass
