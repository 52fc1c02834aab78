cimport cython

from aiompi.leaf.memory cimport Span
from aiompi.transports.sockets cimport SocketConnection, SocketTransport
from aiompi.transports.table cimport Connection, Link

cdef int HEADER_SIZE, WHOLE_FRAME, POLL_CONTROL, POLL_IN
cdef int LENGTH_SIZE, PREFIX_SIZE, READ_BUFFER_SIZE, COPY_LIMIT


@cython.final
cdef class TcpConnection(SocketConnection):
    cdef public Span read_buffer
    cdef Span header
    cdef Py_ssize_t start, stop, long_remaining, written
    cdef bint after_long
    cdef public bint blocked


cdef class TcpTransport(SocketTransport):
    cdef Span write_buffer
    cdef object multi_host

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(written=Py_ssize_t)
    cdef bint _write(self, TcpConnection vc, Span header, Span payload, Py_ssize_t offset,
                     Py_ssize_t nbytes) except -1
    cdef object _set_blocked(self, TcpConnection vc, bint blocked)
    @cython.locals(vc=TcpConnection)
    cpdef bint poll(self, int what) except -1
    @cython.locals(count=Py_ssize_t)
    cdef bint _read(self, TcpConnection vc) except -1
    cdef object _deliver(self, TcpConnection vc)
