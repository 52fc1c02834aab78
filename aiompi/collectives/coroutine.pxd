cimport cython

from aiompi.collectives.executor cimport Call


@cython.final
cdef class CollectiveCoroutine:
    cdef Call call
    cdef str name
    cdef object plan, rest
    cdef tuple arguments
    cdef bint awaited

    cdef object setup(self, Call call, object plan, tuple arguments)
    cdef bint _run_inline(self) except -1
