cimport cython

from aiompi.collectives.coroutine cimport coroutine_for
from aiompi.collectives.call cimport CallTable
from aiompi.collectives.plans.base cimport plan_for
from aiompi.core.context cimport Context
from aiompi.leaf cimport threads


cdef class CommBase:
    cdef public Context _context
    cdef public int _role

    cdef Context _here(self)
    @cython.locals(context=Context)
    cdef Context _elsewhere(self)
    @cython.locals(table=CallTable)
    @cython.final
    cdef object _call(self, object name, int kind, object tag, bint as_request, object first,
                      object second, object third, object fourth)


cpdef Context collective_context(Context context, object name, object tag)
