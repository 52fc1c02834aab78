cimport cython

from aiompi.comm.base cimport CommBase
from aiompi.core.context cimport Context
from aiompi.leaf cimport system_clock

cdef int ORDINARY, WORLD
cdef object get_simulated_rank

@cython.locals(context=Context)
cdef Context _context_of(CommBase comm)
cdef int _rank(CommBase comm) except -1
cdef int _size(CommBase comm) except -1
cdef object _grid(CommBase comm)


cdef class CommQueries(CommBase):
    pass


cdef class GridQueries(CommBase):
    pass
