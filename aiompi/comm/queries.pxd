cimport cython

from aiompi.comm.base cimport CommBase
from aiompi.core.context cimport Context
from aiompi.leaf cimport context_variables, ints, system_clock

cdef int NO_INT, ORDINARY, PROC_NULL, WORLD
cdef object simulated_rank


@cython.final
cdef class Grid:
    cdef readonly object kind, cartesian
    cdef readonly list dims, periods, coords, sources, destinations
    cdef list strides
    cdef long rank
    cdef readonly long size

    @cython.locals(axis=Py_ssize_t, stride=long, dim=long)
    cdef list _coords_of(self, long rank)
    @cython.locals(dim=long, here=long, stride=long)
    cdef long _neighbour(self, Py_ssize_t axis, long steps) except? -2
    @cython.locals(number=long)
    cdef list coords_of(self, object rank)
    @cython.locals(rank=long, axis=Py_ssize_t, dim=long, stride=long, place=long)
    cdef long rank_at(self, object coords) except -1
    @cython.locals(axis=Py_ssize_t, steps=long)
    cdef tuple shift(self, object direction, object disp)
    @cython.locals(axis=Py_ssize_t, dim=long, here=long, stride=long, rank=long, place=long,
                   own=long, ranks=list, before=list)
    cdef tuple slice(self, list remain)


@cython.locals(context=Context)
cdef Context _context_of(CommBase comm)
cdef int _rank(CommBase comm) except -1
cdef int _size(CommBase comm) except -1
cdef Grid _grid(CommBase comm)


cdef class CommQueries(CommBase):
    pass


cdef class GridQueries(CommBase):
    pass
