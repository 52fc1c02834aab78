cimport cython

from aiompi.collectives.equal_blocks cimport ExchangeData
from aiompi.collectives.call cimport Call
from aiompi.datatypes.buffers cimport Buffer

cdef dict KIND

@cython.locals(buffer=Buffer, size=Py_ssize_t)
cpdef Buffer parse_blocks(Call call, object spec, bint writable)
cpdef object check_own_block(Call call, Py_ssize_t sent, int element, Py_ssize_t expected,
                             int wanted)
@cython.locals(source=Buffer, target=Buffer, data=ExchangeData)
cpdef object allgather_equal(Call call, object sendbuf, object recvbuf)
@cython.locals(source=Buffer, target=Buffer, data=ExchangeData)
cpdef object alltoall_equal(Call call, object sendbuf, object recvbuf)
