cimport cython

from aiompi.leaf.function cimport address_of
from aiompi.leaf.memory cimport Span


@cython.final
cdef class RegisteredMemory:
    cdef object endpoint
    cdef readonly Span view
    cdef readonly object address, descriptor, key, base
    cdef object fid
    cdef int posts
    cdef bint closing

    cdef object hold(self)
    cdef object release(self)
    cpdef object close(self)


cdef class OfiOperation:
    cdef Span scratch
    cdef readonly object context

    cdef int post(self) except? -1


cdef class BounceBuffer(OfiOperation):
    cdef Span span
    cdef readonly RegisteredMemory memory
    cdef object start, fid, send, send_data, nbytes, address, immediate

    cdef int post(self) except? -1


cdef class MemoryOperation(OfiOperation):
    cdef object start, done
    cdef tuple held
    cdef readonly bint completes_outside_poll, awaits_peer

    @cython.locals(memory=RegisteredMemory)
    cdef int post(self) except? -1
    @cython.locals(memory=RegisteredMemory)
    cdef object release(self)
    cpdef object finish(self, object failure)
