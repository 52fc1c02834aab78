cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call, CallTable
from aiompi.collectives.data cimport Data, buffer_data, private_buffer
from aiompi.collectives.identity cimport TagCounter
from aiompi.collectives.plans.base cimport plan_for
from aiompi.collectives.schedule cimport Schedule
from aiompi.comm.persistent cimport PersistentCall
from aiompi.core.operation cimport Operation


cdef class PersistentCollective(PersistentCall):
    cdef CallTable table
    cdef TagCounter counter
    cdef Call last
    cdef Schedule schedule
    cdef Data data
    cdef tuple arguments
    cdef object user_tag, freed, next_round
    cdef int kind, root, op
    cdef int64_t count
    cdef bint exact_element, repeatable, is_prepared

    @cython.final
    cdef tuple _prepare(self, Call call)
    @cython.final
    cdef int compare(self, Call call) except -1
    @cython.final
    cdef object _barrier_steps(self, Call call)
    @cython.locals(call=Call)
    @cython.final
    cdef inline Call _new_call(self)
    cdef Operation start(self)
    @cython.locals(last=Call, succeeded=bint)
    @cython.final
    cdef inline int _drop_last(self) except -1


cdef class DeviceCollective(PersistentCollective):
    cdef Operation start(self)
