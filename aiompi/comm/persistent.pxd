cimport cython
from libc.stdint cimport int64_t

from aiompi.comm.base cimport CommBase
from aiompi.comm.point_to_point cimport send_buffered
from aiompi.core cimport requests as core_requests
from aiompi.core.operation cimport Operation
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.requests cimport Request, RequestCall, check_requests
from aiompi.datatypes.buffers cimport Buffer

cdef int BUFFERED, RECEIVE
cdef int64_t last_startall


@cython.final
cdef class PersistentCall:
    cdef CommBase comm
    cdef object name
    cdef Buffer buffer
    cdef int mode, rank, peer
    cdef int64_t tag

    cdef Operation start(self)


cdef class Prequest(Request):
    cdef PersistentCall _call
    cdef int64_t _startall

    cdef PersistentCall _check_startable(self)
    cdef ProgressEngine _start(self)


cdef PersistentCall call_of(Prequest request)
@cython.locals(request=Prequest)
cdef object start_one(RequestCall call, object given, object unused)
@cython.locals(request=Prequest, engine=ProgressEngine)
cdef object start_all(RequestCall call, object given, object unused)


cdef class CommPersistent(CommBase):
    pass
