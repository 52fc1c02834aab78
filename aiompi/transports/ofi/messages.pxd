cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport Connection, Link, Transport

cdef int HEADER_SIZE, POLL_CONTROL, FRAME, PART, NOTE, SEQUENCE_SHIFT, SOURCE_SHIFT
cdef int KIND_MASK, SEQUENCE_MASK, MOST_PARCELS, NO_ROOM, ERROR_WAITS, RELEASED
cdef int ENTRY_SIZE, CONTEXT_SIZE


cdef class Channel(Connection):
    cdef public int64_t number, ticket, their_number, their_ticket, next_out, next_in
    cdef public Py_ssize_t message_size, inject_size, parcels, assembled, posted
    cdef public bint immediate, blocked, broken, ended
    cdef public object address, endpoint_name, inject, deferred
    cdef public tuple inject_arguments
    cdef public dict early
    cdef public Span assembly


cdef class MessageTransport(Transport):
    cdef public object endpoint, pool, postponed, read_queue
    cdef public dict channels, pending, stalled
    cdef public list spare_parcels
    cdef public bint starved, active, asleep
    cdef tuple read_arguments
    cdef Span arrivals, header, staging, entries, variables
    cdef int64_t arrivals_address, first_context, buffer_count, buffer_size
    cdef bint multiple, collecting

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(room=Py_ssize_t, lead=Py_ssize_t)
    cdef bint _send_frame(self, Channel vc, Span header, Span payload, Py_ssize_t offset,
                          Py_ssize_t nbytes) except -1
    cpdef object send_note(self, Channel vc, bytes note)
    @cython.locals(stamp=int64_t, ticket=int64_t, start=Py_ssize_t, total=Py_ssize_t, message=Span)
    cdef object _emit(self, Channel vc, int kind, Span header, Py_ssize_t lead, Span body,
                      Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object submit(self, Channel vc, object work)
    cdef object _stir(self)
    cdef bint _post(self, Channel vc, object work) except -1
    cpdef bint poll(self, int what) except -1
    @cython.locals(vc=Channel)
    cdef bint _retry(self) except -1
    cdef object _unblock(self, Channel vc)
    cpdef bint collect(self) except -1
    @cython.locals(count=Py_ssize_t, index=Py_ssize_t, at=Py_ssize_t, entries=Span)
    cdef bint _read_batch(self, bint quietly) except -1
    @cython.locals(index=int64_t, start=int64_t)
    cdef object _complete(self, int64_t context, int64_t flags, int64_t nbytes, int64_t address,
                          int64_t data, object failure)
    @cython.locals(vc=Channel)
    cdef object _finish(self, object context, object failure)
    @cython.locals(vc=Channel, prefix=Py_ssize_t, ticket=int64_t, sequence=int64_t, body=Span,
                   arrivals=Span)
    cdef object _arrive(self, Py_ssize_t start, Py_ssize_t nbytes, int64_t stamp)
    cdef object _take(self, Channel vc, int kind, Span body, Py_ssize_t start, Py_ssize_t nbytes)
