cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.leaf.window cimport Control
from aiompi.rma.channel cimport Condition, RmaChannel

cdef int64_t EXCLUSIVE, WAITING, BY_OWNER, SLEEPS, CHOOSING
cdef int TICKET_SHIFT, PER_RANK, TICKETS, WAKE


cdef class TicketLock(Condition):
    cdef RmaChannel channel
    cdef Context context
    cdef int owner
    cdef Control control
    cdef dict waiters, watches

    @cython.locals(flags=int64_t, ticket=int64_t)
    cdef object enqueue(self, int rank, bint exclusive)
    @cython.locals(other=int)
    cdef bint try_grant(self, int rank) except -1
    cdef bint holds(self) except -1
    cdef object wait(self, int rank, object callback)
    cpdef object release(self, int rank)
    @cython.locals(rank=int)
    cdef object _wake_sleepers(self)
    @cython.locals(rank=int)
    cdef list _requests(self)
    cdef object _remove(self, int rank)
    cpdef object grant(self, bint changed)
