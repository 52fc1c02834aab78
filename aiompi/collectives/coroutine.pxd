cimport cython

from aiompi.collectives.executor cimport Call


@cython.final
cdef class Collective:
    cdef Call call
    cdef object plan, rest
    cdef tuple arguments
    cdef bint as_request
