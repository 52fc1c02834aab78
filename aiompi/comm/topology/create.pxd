from aiompi.collectives.call cimport Call
from aiompi.collectives.items cimport object_data
from aiompi.collectives.plans.block_arguments cimport run_items
from aiompi.comm.constructors cimport call_name, new_context, new_handle, processes_at
from aiompi.core.context cimport Context

cdef Context first_ranks(Context context, object seed, object count, object topology)
cdef object weighting(object weights, Py_ssize_t edges)
cdef bint is_weighted(object name, list votes) except -1
cpdef object construct_by_alltoall(Call call, object kind, object share, object build)
