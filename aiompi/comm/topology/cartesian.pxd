cimport cython

from aiompi.leaf cimport ints

cdef int NO_INT, PROC_NULL


@cython.final
cdef class Grid:
    cdef readonly object kind, cartesian
    cdef readonly list dims, periods, coords, sources, destinations
    cdef list strides
    cdef long rank, size

    @cython.locals(axis=Py_ssize_t, stride=long, dim=long)
    cdef list _coords_of(self, long rank)
    @cython.locals(dim=long, here=long, stride=long)
    cdef long _neighbour(self, Py_ssize_t axis, long steps) except? -2
    @cython.locals(number=long)
    cpdef list coords_of(self, object rank)
    @cython.locals(rank=long, axis=Py_ssize_t, dim=long, stride=long, place=long)
    cpdef long rank_at(self, object coords) except -1
    @cython.locals(axis=Py_ssize_t, steps=long)
    cpdef tuple shift(self, object direction, object disp)
