cimport cython

from aiompi.collectives.coroutine cimport CollectiveCoroutine
from aiompi.collectives.call cimport CallTable
from aiompi.core.context cimport Context
from aiompi.leaf cimport threads


cdef class CommBase:
    cdef public Context _context
    cdef public int _role

    cdef Context _here(self)
    @cython.locals(context=Context)
    cdef Context _elsewhere(self)
    @cython.locals(table=CallTable, coroutine=CollectiveCoroutine)
    cdef object _call(self, object name, object tag, bint as_request, object plan, tuple arguments)
