cimport cython
from libc.stdint cimport int64_t

from aiompi.core.credits cimport Budget
from aiompi.core.engine cimport Engine
from aiompi.core.operation cimport Operation
from aiompi.core.sending cimport Outbox
from aiompi.core.wire cimport Header
from aiompi.leaf.memory cimport Span

cdef int EAGER, PULL, SHARE, TAKEN, MESSAGE_OVERHEAD, SHARED_COPY_SIZE
cdef Span NOTHING


cdef class Inbox(Outbox):
    cdef Budget budget
    cdef public dict arriving


cdef class Receiver(Operation):
    cdef void advance(self)


@cython.final
cdef class Message(Header):
    cdef Inbox inbox
    cdef public Span target
    cdef public Receiver receiver
    cdef public object copy
    cdef object loss
    cdef Span frame, old_target
    cdef Py_ssize_t frame_offset, landed, charge, to_salvage, salvaged
    cdef bint whole, borrowed
    cdef Operation reclaimer

    cdef void arrive(self, Inbox inbox, Span frame, Py_ssize_t frame_offset)
    cpdef void pull(self, Span buffer)
    cdef void _start_transfer(self, Span target)
    cdef void _reply(self, int kind, int value)
    cdef void refund(self)
    cdef void add_landed(self, Py_ssize_t nbytes)
    cdef void _check_whole(self)
