cimport cython

from aiompi.collectives.equal_blocks cimport ExchangeData
from aiompi.collectives.call cimport Call
from aiompi.datatypes.buffers cimport Buffer

@cython.locals(source=Buffer, target=Buffer, data=ExchangeData)
cpdef object allgather_equal(Call call, object sendbuf, object recvbuf)
@cython.locals(source=Buffer, target=Buffer, data=ExchangeData)
cpdef object alltoall_equal(Call call, object sendbuf, object recvbuf)
