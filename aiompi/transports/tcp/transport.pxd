cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf cimport stream, system_clock
from aiompi.leaf.memory cimport Span
from aiompi.leaf.stream cimport Stream
from aiompi.transports.sockets cimport SocketConnection, SocketTransport
from aiompi.transports.table cimport Connection, Link

cdef int HEADER_SIZE, WHOLE_FRAME, POLL_CONTROL, POLL_IN
cdef int LENGTH_SIZE, PREFIX_SIZE, READ_BUFFER_SIZE, COPY_LIMIT, WOULD_BLOCK, BURST_START
cdef int RAIL_SHIFT
cdef int64_t IN_BURST
cdef double BURST_GAP, ACK_DELAY
cdef bint CAN_ACKNOWLEDGE


@cython.final
cdef class TcpConnection(SocketConnection):
    cdef public Span read_buffer
    cdef public Stream stream, rail
    cdef public object stripes, on_events
    cdef Span header
    cdef Py_ssize_t start, stop, long_remaining
    cdef readonly Py_ssize_t written
    cdef int series, events
    cdef int64_t last_poll
    cdef double last_write
    cdef bint after_long, peer_combining
    cdef public bint blocked, combining, needs_watch


cdef class TcpTransport(SocketTransport):
    cdef Span write_buffer, landing, ready_descriptors
    cdef readonly object multi_host
    cdef readonly dict by_descriptor
    cdef dict acks_due
    cdef list combining, rails
    cdef double ack_time
    cdef int selector_descriptor
    cdef int64_t polls

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    cpdef object stripes_of(self, TcpConnection vc)
    cpdef bint announce_stripe(self, TcpConnection vc, Span header, int64_t rail,
                               int64_t nbytes) except -1
    @cython.locals(written=Py_ssize_t, count=Py_ssize_t, start=Py_ssize_t, skipped=Py_ssize_t,
                   combine=bint, whole=bint)
    cdef bint _write(self, TcpConnection vc, int64_t length, Span header, Span payload,
                     Py_ssize_t offset, Py_ssize_t nbytes) except -1
    cdef bint _continues_burst(self, TcpConnection vc, Py_ssize_t nbytes) except -1
    cdef object _set_combining(self, TcpConnection vc, bint combining)
    @cython.locals(vc=TcpConnection)
    cdef object _end_bursts(self)
    @cython.locals(vc=TcpConnection)
    cdef object _acknowledge(self)
    cdef object _set_blocked(self, TcpConnection vc, bint blocked)
    @cython.locals(before=int)
    cpdef object set_event(self, TcpConnection vc, int event, bint wanted)
    @cython.locals(vc=TcpConnection)
    cpdef bint poll(self, int what) except -1
    @cython.locals(vc=TcpConnection, count=int, index=int, needs_selector=bint)
    cdef bint _read_ready(self) except -1
    cpdef bint arm(self) except -1
    @cython.locals(worked=bint)
    cdef bint _read(self, TcpConnection vc) except -1
    cpdef Py_ssize_t read_share(self) except -1
    cdef bint _read_stripe(self, TcpConnection vc) except -1
    cdef object _await_stripe(self, TcpConnection vc, length)
    @cython.locals(count=Py_ssize_t, room=Py_ssize_t)
    cdef bint _read_once(self, TcpConnection vc) except -1
    @cython.locals(start=Py_ssize_t, available=Py_ssize_t, nbytes=int64_t)
    cdef object _deliver(self, TcpConnection vc)
