cimport cython

from aiompi.leaf.memory cimport Span
from aiompi.leaf.shared cimport Ring, Word
from aiompi.transports.shm.direct cimport CopySlots
from aiompi.transports.sockets cimport SocketConnection, SocketTransport
from aiompi.transports.table cimport Connection, DirectCopy, Link

cdef int POLL_CONTROL, POLL_IN, POLL_OUT, FRAMES_PER_POLL


@cython.final
cdef class ShmDirection:
    cdef public Span slots
    cdef readonly Span data
    cdef Ring ring
    cdef Word reader_asleep, writer_asleep


@cython.final
cdef class ShmConnection(SocketConnection):
    cdef public ShmDirection outgoing, incoming
    cdef public CopySlots slots
    cdef SocketTransport transport
    cdef Py_ssize_t refused

    cdef object wake(self, Word asleep)


cdef class ShmTransport(SocketTransport):
    cdef object place, ring_size
    cdef Span header

    @cython.locals(pair=ShmConnection)
    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(vc=ShmConnection, worked=bint)
    cpdef bint poll(self, int what) except -1
    @cython.locals(pair=ShmConnection, nbytes=Py_ssize_t)
    cpdef Py_ssize_t peek(self, Connection vc, Span header, int tries) except -2
    @cython.locals(pair=ShmConnection)
    cpdef bint pop(self, Connection vc) except -1
    @cython.final
    cdef bint _unblocked(self, ShmConnection vc) except -1
    @cython.locals(frames=int, room=Py_ssize_t, nbytes=Py_ssize_t, enough=bint, made_room=bint)
    @cython.final
    cdef bint _drain(self, ShmConnection vc) except -1
    @cython.locals(vc=ShmConnection)
    cpdef bint arm(self) except -1
    @cython.locals(vc=ShmConnection)
    cpdef object disarm(self)
    cpdef DirectCopy offer_copy(self, Connection vc, Span source)
    cpdef DirectCopy accept_copy(self, Connection vc, int handle, Py_ssize_t nbytes)


cdef CopySlots _slots_of(ShmConnection vc)
