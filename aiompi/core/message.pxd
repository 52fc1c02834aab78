cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.core.credits cimport Budget
from aiompi.core.operation cimport Operation
from aiompi.core.wire cimport FrameWriter, Header, RawHeader
from aiompi.leaf cimport objects
from aiompi.leaf.memory cimport Span

cdef int CREDIT, EAGER, FIN, GRANT, NOTICE, SYNCHRONOUS
cdef FreeList FREE_MESSAGES, FREE_SPANS
cdef Span NOTHING


@cython.final
cdef class Inbound:
    cdef readonly FrameWriter writer
    cdef object submit
    cdef Budget budget
    cdef dict aborted_scopes, backlogs, unanswered
    cdef RawHeader header
    cdef bint heard
    cdef int64_t credit
    cdef public int64_t window

    @cython.locals(amount=int64_t)
    cdef bint grant_credit(self) except -1


cdef class Receiver(Operation):
    cdef object advance(self)


cdef class IncomingMessage(Header):
    cdef readonly Inbound inbound
    cdef public Span target
    cdef public Receiver receiver
    cdef object loss
    cdef Span frame
    cdef Py_ssize_t frame_offset, charge
    cdef bint whole, borrowed
    cdef object __weakref__

    cdef object arrive(self, Inbound inbound, Span frame, Py_ssize_t frame_offset)
    cpdef object pull(self, Span buffer)
    cdef object on_unexpected(self)
    cdef object refund(self)
    @cython.final
    cdef bint is_unanswered(self) noexcept
    cdef object answer(self, int value)
    cdef bint is_aborted(self) except -1
    cdef object count_received(self)
    cdef object recycle(self)
    @cython.final
    @cython.locals(target=Span)
    cdef object release_target(self)


@cython.locals(span=Span)
cpdef Span private_span(Py_ssize_t nbytes)
cpdef object recycle_span(Span span)
@cython.locals(message=IncomingMessage)
cpdef IncomingMessage new_message()
