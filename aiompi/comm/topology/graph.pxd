cimport cython

from aiompi.comm.topology.cartesian cimport plain_ints

cdef int MOST_PLAIN

cdef list _listed(object values, object what)
cdef list _ranks(int size, object values, object what)
cdef object _counted(object values, object count, object what, object of)
cdef list _amounts(object values, object count, object what, object of)
@cython.locals(least=object, total=object)
cpdef tuple checked_graph(object index, object edges, Py_ssize_t size)


@cython.final
cdef class Graph:
    cdef readonly object kind, cartesian
    cdef readonly list index, edges, sources, destinations

    cpdef list neighbours(self, Py_ssize_t rank)


@cython.final
cdef class DistributedGraph:
    cdef readonly object kind, cartesian, weights
    cdef readonly list sources, destinations


@cython.locals(items=list)
cpdef list checked_neighbours(object ranks, Py_ssize_t size, object what)
cpdef object checked_weights(object weights, object count, object what)
@cython.locals(total=object, starts=list)
cpdef tuple checked_edges(object sources, object degrees, object destinations, int size)
