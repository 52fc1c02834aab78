cimport cython

from aiompi.collectives.blocks cimport BlockData
from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport Data
from aiompi.collectives.plans.base cimport Plan


cpdef object start_staged(Call call, Plan plan, tuple arguments)
cpdef object _begin(Call call, tuple prepared)
@cython.locals(blocks=BlockData)
cdef list _needed(object staging, Data data, bint keeps)
@cython.locals(blocks=BlockData)
cdef list _written(object staging, Data data)
