from aiompi.transports.table cimport Connection, Link, Transport


cdef class SocketConnection(Connection):
    cdef public object sock
    cdef public bint initiated, terminating, ended
    cdef public double first_error, last_error


cdef class SocketTransport(Transport):
    cdef public list connections
    cdef public object selector, connection_manager

    cpdef bint select(self) except -1
