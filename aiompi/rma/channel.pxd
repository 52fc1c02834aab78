cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.receive cimport MessageHandler, PostedReceive, Receive
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer

cdef int EAGER, NOTICE, RMA


cdef class RmaChannel(MessageHandler):
    cdef public Context context
    cdef object serials

    @cython.locals(receive=PostedReceive)
    cdef bint admit(self, IncomingMessage message) except -1
    @cython.locals(send=Send)
    cpdef Send send(self, object name, int rank, int64_t tag, int64_t detail, int64_t count,
                    Buffer payload, bint urgent)
    @cython.locals(receive=Receive)
    cdef Receive _new_receive(self, object name, int rank, int64_t tag, Buffer buffer)
    cpdef Receive expect(self, object name, int rank, int64_t tag, Buffer buffer)
    cpdef Receive take(self, IncomingMessage message, Buffer buffer)
