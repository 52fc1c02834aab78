cimport cython

from aiompi.collectives.executor cimport Call


@cython.final
cdef class Collective:
    cdef Call call
    cdef object name, plan, rest
    cdef tuple arguments

    cdef object setup(self, Call call, object plan, tuple arguments)
