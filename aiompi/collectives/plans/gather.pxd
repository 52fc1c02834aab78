cimport cython

from aiompi.collectives.equal_blocks cimport GatherData, ScatterData
from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.alltoall cimport check_own_block, parse_blocks
from aiompi.datatypes.buffers cimport Buffer

@cython.locals(source=Buffer, target=Buffer, data=GatherData)
cpdef object gather_equal(Call call, object sendbuf, object recvbuf, object root)
@cython.locals(source=Buffer, target=Buffer, data=ScatterData)
cpdef object scatter_equal(Call call, object sendbuf, object recvbuf, object root)
