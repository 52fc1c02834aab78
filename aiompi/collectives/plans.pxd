cimport cython

from aiompi.collectives.data cimport BufferData, Data
from aiompi.collectives.executor cimport Call
from aiompi.collectives.steps cimport Schedule
from aiompi.datatypes.buffers cimport Buffer

cdef int BARRIER, BCAST, ALLREDUCE, NO_OP, NO_ROOT
cdef Data NO_DATA

@cython.locals(schedule=Schedule)
cpdef object run(Call call, int kind, Data data, int root, int op, Py_ssize_t length, Py_ssize_t unit,
                 bint commutative)
cpdef object barrier(Call call, bint as_request)
cpdef object broadcast_buffer(Call call, bint as_request, object spec, object root)
cpdef object allreduce_buffer(Call call, bint as_request, object sendbuf, object recvbuf, object op)
cpdef object check_pair(Call call, Buffer source, Buffer target)
