cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf cimport system_clock
from aiompi.leaf.memory cimport Span
from aiompi.leaf.shared cimport Word, address, copy_across
from aiompi.transports.table cimport DirectCopy

cdef int SLOT_COUNT, SMALLEST_SLICE, TRIAL, LONGEST_TIMED, HUGE_PAGE, LONG_COPY


@cython.final
cdef class CopyEnd:
    cdef Word address, turn


@cython.final
cdef class CopySlot:
    cdef int index
    cdef Word claimed, done
    cdef CopyEnd sender, receiver


@cython.final
cdef class CopyChoice:
    cdef double margin
    cdef bint frames
    cdef int interval, position
    cdef list best

    cpdef bint prefers_frames(self) except -1
    cpdef object start_timer(self, Py_ssize_t nbytes)


@cython.final
cdef class CopySlots:
    cdef Span outgoing, incoming
    cdef object pid
    cdef Py_ssize_t slice_size, offered
    cdef int made
    cdef bint enabled
    cdef public list can_copy
    cdef list free
    cdef dict theirs, choices

    @cython.locals(slot=CopySlot)
    cpdef DirectCopy offer(self, Span source)
    cpdef DirectCopy accept(self, int handle, Py_ssize_t nbytes)
    @cython.locals(copy=SlotCopy)
    cdef SlotCopy _begin(self, CopySlot slot, Py_ssize_t nbytes, bint sender)


cdef class SlotCopy(DirectCopy):
    cdef CopySlots slots
    cdef CopySlot slot
    cdef CopyEnd ours, other
    cdef Span span
    cdef CopyChoice choice
    cdef Py_ssize_t nbytes, slice_size
    cdef int64_t turn_at_change
    cdef bint sender, exchange

    @cython.locals(share=Py_ssize_t)
    cdef object setup(self, CopySlots slots, CopySlot slot, Py_ssize_t nbytes, bint sender)
    cpdef object aim(self, Span span)
    cpdef object pause(self)
    cdef object _publish(self, Span span)
    cpdef bint in_flight(self) except -1
    @cython.locals(offset=int64_t, nbytes=int64_t, there=int64_t, length=int64_t)
    cpdef bint step(self) except -1
    cdef int64_t _next_length(self, int64_t target) except -1
    cpdef Py_ssize_t copied(self) except -2
    cpdef bint has_begun(self) except -1
    cpdef bint is_exchange(self) except -1
    cpdef bint is_slow(self) except -1
    cpdef object start_timer(self)
    cpdef object release(self)
