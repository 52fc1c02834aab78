cimport cython

from aiompi.collectives.data cimport BufferData, Data
from aiompi.collectives.call cimport Call
from aiompi.collectives.items cimport ObjectData
from aiompi.datatypes.buffers cimport Buffer, may_be_retyped, names_in_place
from aiompi.ops.reducer cimport OpBase, Reducer

cdef int BARRIER, BCAST, ALLREDUCE, NO_OP, NONE, ONE, INPUT, OUTPUT, FORTRAN, SHAPE_MASK
cdef dict KIND
cdef Data NO_DATA
cdef Buffer NOTHING

cpdef object barrier(Call call)
@cython.locals(data=BufferData, top=int)
cpdef object broadcast_buffer(Call call, object spec, object root)
@cython.locals(checked=OpBase)
cpdef OpBase check_op(Call call, object op)
cpdef object check_pair(Call call, Buffer source, Buffer target, Py_ssize_t nbytes)
@cython.locals(data=BufferData, reducer=Reducer)
cpdef BufferData reduction_data(Call call, Buffer source, Buffer target, OpBase op)
@cython.locals(length=Py_ssize_t)
cdef object _reduce(Call call, int kind, object name, Buffer source, Buffer target, OpBase op,
                    int root)
@cython.locals(source=Buffer, target=Buffer)
cdef object _reduce_into(Call call, int kind, object name, object sendbuf, object recvbuf,
                         OpBase op, int root)
cpdef object allreduce_buffer(Call call, object sendbuf, object recvbuf, object op)
@cython.locals(data=ObjectData, top=int, kind=int, code=int, returns=int, inputs=list)
cpdef object reduce_objects(Call call, object name, object value, object op, object root=*)
