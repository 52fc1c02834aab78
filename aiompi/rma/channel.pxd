cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.progress cimport Completable, ProgressEngine
from aiompi.core.receive cimport MessageHandler, PostedReceive, Receive
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport Control

cdef int EAGER, NOTICE, RMA, FINISHED_JOB, IDLE, QUICK_LOOKS
cdef int BATCH, KIND_MASK, REPLY, SERIAL_SHIFT, WANTS_REPLY
cdef Buffer NOTHING
cdef Span ZEROS


@cython.locals(buffer=Buffer)
cpdef Buffer new_buffer(Py_ssize_t nbytes)
@cython.locals(at=Py_ssize_t)
cpdef object set_to_zero(Span span)
cpdef Buffer zeroed(Py_ssize_t nbytes)
cpdef int64_t reply_tag(int64_t tag) noexcept


cdef class Condition(Completable):
    cdef bint holds(self) except -1
    @cython.locals(_=int)
    cdef bint poll(self, ProgressEngine engine) except -1


cdef class RmaChannel(MessageHandler):
    cdef readonly Context context
    cdef int64_t serial

    cdef object on_request(self, IncomingMessage message)
    @cython.locals(receive=PostedReceive)
    cdef bint admit(self, IncomingMessage message) except -1
    @cython.locals(send=Send, flags=int)
    cpdef Send send(self, object name, int rank, int64_t tag, int64_t detail, int64_t count,
                    Buffer payload, bint urgent)
    @cython.locals(receive=Receive)
    cdef Receive _new_receive(self, object name, int rank, int64_t tag, Buffer buffer)
    cpdef Receive expect(self, object name, int rank, int64_t tag, Buffer buffer)
    cdef Receive take(self, IncomingMessage message, Buffer buffer)
    cdef Send notify(self, object name, int rank, int64_t tag, int64_t detail, int64_t count)
    cpdef int64_t with_serial(self, int64_t tag) noexcept
    cpdef bint is_present(self, int rank) except -1
    @cython.locals(holder=int64_t)
    cdef bint lock_accumulates(self, Control control) except -1
