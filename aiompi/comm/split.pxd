cimport cython

from aiompi.comm.constructors cimport call_name, new_context, new_handle, processes_at, subgroup_context
from aiompi.core.context cimport Context

@cython.locals(keyed=list)
cdef object _members_of_colour(Context whole, object group, object colour, list colours_and_keys)
@cython.locals(whole=Context)
cdef Context divide(Context context, object seed, list colours_and_keys)
cpdef list ranks_in(Context context, object group, object what)
cdef object check_groups(list shares)
cpdef object check_sides(Context context, object name, object label, list arguments)
