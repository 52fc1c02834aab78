cimport cython

from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport Connection, Link, Transport

cdef int HEADER_SIZE


cdef class SelfTransport(Transport):
    cdef object frames
    cdef Py_ssize_t room
    cdef Connection vc
    cdef bint refused, terminating

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(frame=Span)
    cpdef bint poll(self, int what) except -1
    cpdef bint arm(self) except -1
