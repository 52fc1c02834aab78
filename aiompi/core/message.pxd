cimport cython
from libc.stdint cimport int64_t

from aiompi.core.credits cimport Budget
from aiompi.core.progress cimport ProgressEngine
from aiompi.core.operation cimport Operation
from aiompi.core.send cimport Outbox
from aiompi.core.wire cimport Header
from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport DirectCopy

cdef int EAGER, NOTICE, CTS, SHARE, FIN, MESSAGE_OVERHEAD, SHARED_COPY_SIZE
cdef Span NOTHING


cdef class Inbox(Outbox):
    cdef Budget budget
    cdef public dict arriving
    cdef IncomingMessage spare_message


cdef class Receiver(Operation):
    cdef object advance(self)


@cython.final
cdef class IncomingMessage(Header):
    cdef readonly Inbox inbox, inbound
    cdef public Span target
    cdef public Receiver receiver
    cdef public DirectCopy copy
    cdef object loss
    cdef Span frame, old_target
    cdef Py_ssize_t frame_offset, landed, charge, to_salvage, salvaged
    cdef bint whole, borrowed, starved
    cdef Operation reclaimer
    cdef object __weakref__

    cdef object arrive(self, Inbox inbox, Span frame, Py_ssize_t frame_offset)
    cpdef object pull(self, Span buffer)
    cdef object _turn_away(self)
    cdef object _start_transfer(self, Span target)
    cdef object _aim(self, Span target)
    cdef object _end_copy(self, Py_ssize_t landed)
    cdef object _reply(self, int kind, int value)
    cdef object pull_within_budget(self)
    cpdef bint use_budget(self) except -1
    cdef object refund(self)
    cdef object count_received(self)
    cdef object add_landed(self, Py_ssize_t nbytes)
    cdef object _check_whole(self)
    cdef object _tell_receiver(self)
