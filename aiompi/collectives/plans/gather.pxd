cimport cython

from aiompi.collectives.axes cimport axes_of, has_shape, spec_shape
from aiompi.collectives.blocks cimport BlockData, block_data
from aiompi.collectives.call cimport Call
from aiompi.collectives.equal_blocks cimport ScatterData, gather_data, scatter_data
from aiompi.collectives.items cimport ItemData, object_data
from aiompi.collectives.plans.base cimport Plan, find_root, is_in_place, one_for_each, parse
from aiompi.collectives.plans.block_arguments cimport (check_own_block, parse_blocks, read_blocks,
                                                       read_single, run_items)
from aiompi.datatypes.block_specs cimport BufferBlocks
from aiompi.datatypes.buffers cimport Buffer

cdef int GATHERV, SCATTERV, CONFIRM, LIST, NONE, NO_OP, ONE
cdef Buffer NOTHING

cdef object _members(Call call, int top)
cdef object _gather(Call call, int kind, ItemData data, int top)
cdef object _scatter(Call call, int kind, ItemData data, int top)
cdef object _read_at_root(Call call, Plan plan, BufferBlocks blocks, object spec, bint writable)


cdef class Gatherv(Plan):
    @cython.locals(in_place=bint)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object root, object _)


cdef class Gather(Gatherv):
    @cython.locals(source=Buffer, target=Buffer)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object root, object _)


cdef class Scatterv(Plan):
    @cython.locals(in_place=bint)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object root, object _)


cdef class Scatter(Scatterv):
    @cython.locals(target=Buffer)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object root, object _)


cdef class ObjectGather(Plan):
    cdef object run(self, Call call, object value, object root, object _, object __)


cdef class ObjectScatter(Plan):
    @cython.locals(inputs=list)
    cdef object run(self, Call call, object values, object root, object _, object __)


cdef object _load(Call call, BlockData data, object sources, object destinations)
@cython.locals(equal=ScatterData, data=BlockData)
cpdef object _reply_if_asked(Call call)
cdef object _reply(Call call, int root, Buffer target, int own, int layout, int shape)
cdef BlockData _blocks_again(Plan plan, Call call, object sendbuf)
cpdef object _await_replies(BlockData again, Call call)
@cython.locals(axis=int)
cpdef object _send_again(BlockData data, list others, object replies, Call call)
