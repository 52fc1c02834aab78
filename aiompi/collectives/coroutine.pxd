cimport cython

from aiompi._util.coroutine cimport CallCoroutine
from aiompi.collectives.call cimport Call
from aiompi.core.requests cimport request_for


cdef class CollectiveCoroutine(CallCoroutine):
    cdef Call call
    cdef object plan
    cdef tuple arguments

    cdef object setup(self, Call call, object plan, tuple arguments)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    @cython.final
    cdef bint _run_inline(self) except -1
    @cython.final
    cdef object _result(self)
