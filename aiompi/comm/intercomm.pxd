from aiompi.comm.constructors cimport call_name, new_context, new_handle, processes_at, subgroup_context
from aiompi.core.context cimport Context

cpdef list to_runs(object processes)
cpdef list from_runs(list runs)
