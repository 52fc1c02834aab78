cimport cython

from aiompi.datatypes.buffers cimport Buffer, may_be_retyped
from aiompi.datatypes.decoder cimport parse_buffer
from aiompi.ops.reducer cimport OpBase, Reducer

cdef Py_ssize_t SLICE_SIZE


@cython.locals(left=Buffer, right=Buffer, step=Py_ssize_t, at=Py_ssize_t)
cpdef object reduce_local(OpBase op, object inbuf, object inoutbuf)
