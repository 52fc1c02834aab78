cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.axes cimport Axes, in_order, spec_shape
from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport BufferData, buffer_data, is_fortran
from aiompi.collectives.plans.base cimport Plan, bad_argument, is_in_place, name_call, parse
from aiompi.collectives.plans.basic cimport check_op, check_pair, for_reduction
from aiompi.collectives.plans.block_arguments cimport parse_blocks
from aiompi.collectives.schedule cimport Schedule
from aiompi.datatypes.block_specs cimport read_numbers
from aiompi.datatypes.buffers cimport Buffer
from aiompi.ops.reducer cimport OpBase

cdef int REDUCE_SCATTER, BY_INDEX, FIRST, FORTRAN, NO_AXIS, SHAPE_SHIFT
cdef object COUNT_ERROR
cdef int64_t LARGEST, SHAPE_MASK

cdef int _index(Call call) except -1
@cython.locals(total=int64_t, longest=int64_t, size=int64_t, equal=bint, found=Schedule)
cdef Schedule _schedule(Call call, BufferData data, OpBase op, list sizes, int shape)
@cython.locals(edge=int64_t, size=int64_t)
cdef list _edges(list sizes)
@cython.locals(axis=int, axes=Axes)
cdef object _arrange(BufferData data, list sizes, int index, int own)
cdef BufferData _data(Call call, BufferData data, Buffer source, Buffer target, OpBase op)


cdef class ReduceScatterBlock(Plan):
    @cython.locals(source=Buffer, target=Buffer)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object op, object _)


cdef class ReduceScatter(Plan):
    @cython.locals(source=Buffer, target=Buffer, agreed=int64_t)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object recvcounts, object op)


@cython.locals(index=Py_ssize_t, count=int64_t)
cdef list _sizes(Call call, object counts, int64_t item_size)
cdef int64_t _hash(list sizes) except -1
cdef object _ask_for_sizes(Call call, int kind, BufferData data, OpBase op, int shape)
cpdef object _scatter_by(object sizes, BufferData data, OpBase op, int shape, Call call)
