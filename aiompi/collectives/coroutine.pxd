cimport cython

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.base cimport Plan
from aiompi.core.requests cimport request_for
from aiompi.leaf cimport objects


cdef class CollectiveCoroutine(InlineCoroutine):
    cdef Call call
    cdef Plan plan
    cdef object first, second, third, fourth

    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef object _begin(self)


@cython.locals(coroutine=CollectiveCoroutine)
cpdef CollectiveCoroutine coroutine_for(Call call, Plan plan)
