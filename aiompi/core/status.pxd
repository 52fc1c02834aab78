cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.dataloop cimport DatatypeHandle

cdef int ANY_SOURCE, ANY_TAG, UNDEFINED


cdef class Status:
    cdef public int source, error
    cdef public int64_t tag, count
    cdef public bint cancelled

    cpdef object _reset(self, bint cancelled)


cpdef Status check_status(object status)
@cython.locals(handle=DatatypeHandle)
cdef int64_t _size_of(object datatype) except -1
