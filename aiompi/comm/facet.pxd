cimport cython

from aiompi.collectives.coroutine cimport Collective
from aiompi.collectives.executor cimport Call, Executor
from aiompi.core.context cimport Context

cdef object get_ident


cdef class Facet:
    cdef public Context _context
    cdef public int _role

    @cython.locals(context=Context)
    cpdef Context _live(self)
    @cython.locals(call=Call)
    cpdef object _collective(self, object name, object tag, bint as_request, object plan,
                             tuple arguments)
