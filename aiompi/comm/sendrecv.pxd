cimport cython

from aiompi.comm cimport point_to_point
from aiompi.comm.base cimport CommBase
from aiompi.comm.point_to_point cimport CommCall
from aiompi.core.context cimport Context
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport Receive
from aiompi.core.send cimport Send
from aiompi.core.status cimport Status, check_status
from aiompi.datatypes.decoder cimport recycle_buffer

cdef int NONBLOCKING, OBJECT, PROC_NULL


cdef class SendrecvOperation(Operation):
    cdef Context context
    cdef Send send
    cdef Receive receive
    cdef Operation copying

    @cython.locals(replacing=bint)
    cdef object start(self, Context context, Send send, Receive receive)
    cdef object _post(self)
    cpdef object child_finished(self, Operation child)
    cdef object _check(self)
    cdef object _put_back(self)
    cpdef object consume(self)
    cpdef object fill(self, Status status)
    cpdef object value(self)
    cpdef object object_result(self, Status status)


@cython.locals(status=Status, as_object=bint, both=SendrecvOperation)
cdef object run_sendrecv(CommCall call)


cdef class CommSendrecv(CommBase):
    pass
