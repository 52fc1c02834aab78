cimport cython

from aiompi.collectives.axes cimport spec_shape
from aiompi.collectives.blocks cimport block_data
from aiompi.collectives.call cimport Call
from aiompi.collectives.equal_blocks cimport exchange_data
from aiompi.collectives.items cimport object_data
from aiompi.collectives.plans.base cimport Plan, is_in_place, one_for_each, parse
from aiompi.collectives.plans.block_arguments cimport (check_own_block, parse_blocks, read_blocks,
                                                       read_single, run_items)
from aiompi.collectives.schedule cimport Schedule
from aiompi.datatypes.buffers cimport Buffer

cdef int LIST, NO_OP


@cython.final
cdef class Partners:
    cdef object sources, destinations
    cdef Schedule schedule


@cython.locals(typed=Partners, partners=object)
cdef Partners _partners(Call call)


cdef class Exchange(Plan):
    cdef bint gathers

    cdef object run(self, Call call, object sendbuf, object recvbuf, object _, object __)


cdef class Allgather(Exchange):
    @cython.locals(source=Buffer, target=Buffer)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object _, object __)


cdef class Allgatherv(Exchange):
    cdef object run(self, Call call, object sendbuf, object recvbuf, object _, object __)


cdef class Alltoall(Exchange):
    @cython.locals(source=Buffer, target=Buffer)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object _, object __)


cdef class Alltoallv(Exchange):
    cdef object run(self, Call call, object sendbuf, object recvbuf, object _, object __)


cdef class ObjectExchange(Plan):
    cdef bint gathers, with_neighbours

    @cython.locals(inputs=list)
    cdef object run(self, Call call, object value, object _, object __, object ___)
    @cython.locals(inputs=list)
    cdef object _with_partners(self, Call call, object value)
