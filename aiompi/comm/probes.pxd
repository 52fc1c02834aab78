cimport cython
from libc.stdint cimport int64_t

from aiompi._util.call_site cimport caller_site
from aiompi.comm cimport point_to_point
from aiompi.comm.base cimport CommBase
from aiompi.comm.point_to_point cimport CommCall
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.receive cimport InlineReceive, PostedReceive
from aiompi.core.status cimport Status, check_status
from aiompi.datatypes.decoder cimport recycle_buffer

cdef int CLAIMS, NONBLOCKING, OBJECT, PROC_NULL
cdef tuple MRECV_NAMES
cdef CommBase NO_COMM


cdef class MessageBase:
    pass


cdef class Message(MessageBase):
    cdef CommBase _comm
    cdef IncomingMessage _message
    cdef Message _original
    cdef object _name, _site
    cdef int _rank, _source
    cdef int64_t _tag
    cdef bint _no_proc
    cdef object __weakref__

    @cython.final
    cdef Message _holder(self)
    cdef object _copy(self, Message other)
    cdef object _equals(self, Message other)
    cdef CommCall _call(self, str name, int mode, object spec, object status)


@cython.locals(message=IncomingMessage)
cdef bint look(Context context, object name, int source, int64_t tag, Status status) except -1
@cython.locals(checked=Status)
cdef object probe_now(CommBase comm, object source, object tag, object status, bint claims)
@cython.locals(message=IncomingMessage)
cdef object found_in_frame(CommBase comm, InlineReceive polled, object name, int rank, int source,
                           int64_t tag, Status status)
@cython.locals(status=Status, arrived=bint, in_ring=bint, name=object, later=object)
cdef object run_probe(CommCall call)
@cython.locals(probe=PostedReceive, message=IncomingMessage)
cdef Message claim(CommBase comm, Context context, object name, int source, int64_t tag)
cdef CommCall mprobe_on(object comm, str name, object source, object tag, object status)
@cython.locals(handle=Message)
cdef Message handle_on(CommBase comm, IncomingMessage message, object name, int rank, int source,
                       int64_t tag)
@cython.locals(status=Status, handle=Message, source=int, blocking=bint)
cdef object run_mrecv(CommCall call)


cdef class CommProbes(CommBase):
    pass
