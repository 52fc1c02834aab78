cimport cython
from libc.stdint cimport int64_t

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.comm.base cimport CommBase
from aiompi.core.context cimport Context
from aiompi.core.message cimport recycle_span
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport InlineReceive, Receive
from aiompi.core.requests cimport Request, request_for
from aiompi.core.status cimport Status, check_status
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport recycle_buffer
from aiompi.leaf cimport objects

cdef int SYNCHRONOUS, OBJECT, NONBLOCKING, BUFFERED

cdef class CommCall
ctypedef object (*CommStep)(CommCall)


cdef class CommCall(InlineCoroutine):
    cdef CommStep run
    cdef CommBase comm
    cdef int mode
    cdef object sendbuf, dest, sendtag, recvbuf, source, recvtag, status

    @cython.final
    cdef CommCall sending(self, object data, object dest, object tag)
    @cython.final
    cdef CommCall receiving(self, object spec, object source, object tag, object status)
    cdef object _begin(self)
    @cython.final
    cdef object result_of(self, Operation operation, Status status)
    @cython.final
    cdef Request request_of(self, Operation operation)
    @cython.final
    cdef object receive(self, Context context, Buffer buffer, int source, int64_t tag,
                        Status status)
    @cython.final
    @cython.locals(found=Status)
    cdef object received(self, Context context, object name, int source, int64_t tag,
                         Status status)


cdef CommCall last_call
cdef Status last_status

@cython.locals(call=CommCall)
cdef CommCall comm_call(CommBase comm, str name, CommStep run, int mode)
@cython.locals(fits=bint)
cpdef Operation send_buffered(Context context, object name, Buffer payload, int dest, int64_t tag)
cdef object run_send(CommCall call)
@cython.locals(status=Status)
cdef object run_receive(CommCall call)


cdef class CommPointToPoint(CommBase):
    pass


cdef Receive receive_object(CommBase comm, int source, int64_t tag)
