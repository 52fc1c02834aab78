from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport Data
from aiompi.collectives.items cimport object_data
from aiompi.collectives.schedule cimport Schedule

cdef int ALLGATHERV, ALLREDUCE, BARRIER, LIST, NO_OP, ONE
cdef dict KIND
cdef Data NO_DATA

cdef object _run(Call call, str kind, Schedule schedule, Data data, object seed, object build)
cpdef object construct(Call call, str kind, object share, object build)
cpdef object construct_alone(Call call, str kind, object share, object build)
cpdef object construct_agreed(Call call, str kind, object share, object build)
