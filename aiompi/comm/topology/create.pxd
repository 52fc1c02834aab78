cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call
from aiompi.collectives.items cimport object_data
from aiompi.collectives.plans.block_arguments cimport run_items
from aiompi.collectives.plans.constructors cimport Constructor
from aiompi.comm.constructors cimport checked_hints, new_context, new_handle, processes_at, start
from aiompi.comm.queries cimport Grid
from aiompi.comm.topology.cartesian cimport checked_dims, flags_of
from aiompi.comm.topology.graph cimport (DistributedGraph, Graph, checked_edges, checked_graph,
                                         checked_neighbours, checked_weights)
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id, digest_of

cdef int ALLTOALLV, LIST, NO_EDGES, NO_WEIGHTS, PROC_NULL, WEIGHTS
cdef int64_t SUM_MASK


cdef class TopologyConstructor(Constructor):
    cdef object handle_class, reorder, hints
    cdef tuple given

    cdef object check_reorder(self)
    cdef object first_ranks(self, Py_ssize_t count, object topology)


cdef object _start(TopologyConstructor constructor, Context context, object name, tuple given,
                   object reorder, object tag, object kind)


cdef class CreateCart(TopologyConstructor):
    cdef Grid grid

    cdef object check(self)
    cdef object share(self, Call call)
    cdef object describe(self)
    cdef object build(self, object objects)


cdef class Sub(TopologyConstructor):
    cdef Grid grid
    cdef list remain

    cdef object check(self)
    cdef object share(self, Call call)
    cdef object describe(self)
    cdef object build(self, object objects)


cdef class CreateGraph(TopologyConstructor):
    cdef list index, edges

    cdef object check(self)
    cdef object share(self, Call call)
    cdef object describe(self)
    cdef object build(self, object objects)


cdef int weighting(object weights, Py_ssize_t edges) noexcept
cdef bint is_weighted(object name, list votes) except -1


cdef class CreateAdjacent(TopologyConstructor):
    cdef list sources, destinations
    cdef object inward, outward
    cdef int vote

    cdef object check(self)
    @cython.locals(balance=int64_t, end=int, origin=int, rank=int)
    cdef object share(self, Call call)
    @cython.locals(total=int64_t, rank=Py_ssize_t)
    cdef bint integers_match(self) except -1
    cdef object describe(self)
    cdef object raise_mismatch(self, list descriptions)
    @cython.locals(size=Py_ssize_t, weights=object)
    cdef object build(self, object objects)


cdef class CreateDistGraph(TopologyConstructor):
    cdef list starts, ends, weights, own_part

    cdef object check(self)
    @cython.locals(by_rank=list, place=Py_ssize_t, origin=object, end=object, edge=tuple)
    cdef object share(self, Call call)
    @cython.locals(part=list, place=Py_ssize_t, rank=object)
    cdef object build(self, object objects)
