cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.leaf.window cimport Control
from aiompi.rma.channel cimport Condition, RmaChannel

cdef int64_t EXCLUSIVE, WAITING, BY_OWNER, SLEEPS, CHOOSING
cdef int TICKET_SHIFT, SLOTS, TICKETS, WAKE


cdef class TicketLock(Condition):
    cdef RmaChannel channel
    cdef Context context
    cdef int owner
    cdef Control control
    cdef dict waiters, watches

    @cython.locals(ours=int64_t, other=int)
    cdef bint try_uncontended(self, bint exclusive) except -1
    @cython.locals(flags=int64_t, ticket=int64_t)
    cdef int enqueue(self, int rank, bint exclusive) except -1
    @cython.locals(other=int)
    cdef bint try_grant(self, int rank) except -1
    cdef bint holds(self) except -1
    cdef object wait(self, int rank, object callback)
    cpdef int release(self, int rank) except -1
    @cython.locals(rank=int)
    cdef int _wake_sleepers(self) except -1
    @cython.locals(rank=int)
    cdef list _requests(self)
    cdef int _remove(self, int rank) except -1
    cpdef object grant(self, bint changed)
