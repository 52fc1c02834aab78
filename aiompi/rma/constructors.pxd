cimport cython

from aiompi.comm.constructors cimport call_name, new_context
from aiompi.core.context cimport Context
from aiompi.leaf.memory cimport Span, count_of, number_of, order_of
from aiompi.rma.state cimport WindowState

cdef int C_ORDER, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_CREATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED


@cython.locals(span=Span)
cpdef Span span_of(object memory, object call)
cdef object _dtype_code(object memory)


cdef class WinCreation:
    cdef Context parent
    cdef WindowState window
    cdef readonly object name, phases
    cdef object call, memory, disp_unit, info, spacing
    cdef int flavor

    @cython.locals(unit=object, size=object, memory=Span, window=WindowState)
    cpdef list _contribute(self, object seed)
    @cython.locals(window=WindowState, first=list, each=list)
    cpdef object _compare(self, object seed, list contributions)
    cdef object _open_own_memory(self, WindowState window, Span memory, bint has_neighbours)
