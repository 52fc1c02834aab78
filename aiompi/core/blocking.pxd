cimport cython

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.core.operation cimport Waiter
from aiompi.core cimport progress
from aiompi.leaf cimport lock


@cython.locals(call=InlineCoroutine, mode=int)
cpdef object block_on(object awaitable)
@cython.locals(waiter=Waiter, cancels=bint)
cdef object _finish(object steps)
