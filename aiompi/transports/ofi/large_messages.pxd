cimport cython

from aiompi.leaf.memory cimport Span
from aiompi.transports.ofi.messages cimport MessageConnection, MessageTransport
from aiompi.transports.ofi.operations cimport MemoryOperation, RegisteredMemory
from aiompi.transports.table cimport DirectCopy


@cython.final
cdef class TaggedReceiveSlots:
    cdef Py_ssize_t free
    cdef object waiting

    cdef bint take(self, IncomingCopy copy) except -1
    cdef object release(self)


cdef class OfiRail:
    cdef int number
    cdef readonly MessageTransport transport
    cdef readonly MessageConnection vc
    cdef readonly object endpoint
    cdef TaggedReceiveSlots tagged_slots


@cython.locals(rail=OfiRail)
cdef list _register(list rails, Span span, access)
@cython.locals(memory=RegisteredMemory)
cdef object _close(list memories)


cdef class LargeMessages:
    cdef MessageTransport transport
    cdef MessageConnection vc
    cdef OutgoingCopy eager_sender
    cdef object endpoint, versions, tag_bits, stripes
    cdef readonly Py_ssize_t striped
    cdef readonly tuple eager_chunk
    cdef readonly bint reads, eager, crossed
    cdef dict outgoing, incoming, sources
    cdef list free_handles, first_rail

    cdef list begin(self, Py_ssize_t nbytes)
    cdef object send_control(self, kind, handle, second, third, fourth)
    cdef object _announce_eager_chunk(self, OutgoingCopy copy, nbytes)


cdef class OutgoingCopy(DirectCopy):
    cdef LargeMessages transfers
    cdef list rails
    cdef dict memories, sending
    cdef object version
    cdef bint paused

    @cython.locals(memory=RegisteredMemory)
    cdef object switch_to(self, Span span, version)
    cpdef object aim(self, Span span)
    cpdef object pause(self)
    cpdef bint in_flight(self) except -1
    cpdef object on_moved(self, version)
    @cython.locals(rail=OfiRail)
    cpdef object on_fetch(self, number, offset, nbytes, tag)
    @cython.locals(memory=RegisteredMemory)
    cdef MemoryOperation chunk(self, OfiRail rail, offset, nbytes, tag)
    cdef object _close_unused(self)
    cpdef object release(self)


cdef class IncomingCopy(DirectCopy):
    cdef LargeMessages transfers
    cdef list rails, memories
    cdef Py_ssize_t nbytes, requested, landed, chunks
    cdef bint running, failed, moving
    cdef tuple eager_chunk
    cdef object on_end

    cpdef object aim(self, Span span)
    cpdef object pause(self)
    @cython.locals(rail=OfiRail)
    cpdef bint in_flight(self) except -1
    cpdef Py_ssize_t copied(self) except -2
    @cython.locals(nbytes=Py_ssize_t, width=Py_ssize_t, rail=OfiRail)
    cpdef object advance(self)
    @cython.locals(memory=RegisteredMemory)
    cdef object _request(self, OfiRail rail, Py_ssize_t offset, Py_ssize_t nbytes, tag)
    cpdef object _on_landed(self, OfiRail rail, Py_ssize_t nbytes, failure)
    cdef object _close_memory(self)
    cpdef object release(self)
