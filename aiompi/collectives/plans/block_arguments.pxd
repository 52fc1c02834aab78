cimport cython

from aiompi.collectives.call cimport Call
from aiompi.collectives.items cimport ItemData
from aiompi.collectives.plans.base cimport Plan, name_call, parse
from aiompi.collectives.schedule cimport Schedule
from aiompi.datatypes.block_specs cimport BufferBlocks, decode_equal, parse_equal
from aiompi.datatypes.buffers cimport Buffer

cdef int NO_OP

cpdef Buffer parse_blocks(Call call, Buffer memory, object spec, Py_ssize_t number, bint writable)
cpdef int read_single(Call call, BufferBlocks blocks, object spec, bint writable) except -1
cpdef int read_blocks(Call call, Plan plan, BufferBlocks blocks, object spec, Py_ssize_t number,
                      bint writable) except -1
cpdef int check_own_block(Call call, Py_ssize_t sent, int element, Py_ssize_t expected,
                         int wanted) except -1
cpdef object run_items(Call call, int kind, Schedule schedule, ItemData data, int root,
                      object destinations)
@cython.locals(data=ItemData)
cpdef object _send_announced(Call call)
cdef object run_first(Call call, object next_round)
cpdef object _run_before(object first, object later, Call call)
