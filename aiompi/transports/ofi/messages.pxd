cimport cython
from libc.stdint cimport int64_t

from aiompi.leaf.memory cimport Span
from aiompi.transports.ofi.operations cimport BounceBuffer, MemoryOperation, OfiOperation
from aiompi.transports.table cimport Connection, Link, Transport

cdef int HEADER_SIZE, POLL_CONTROL, FRAME, PART, CONTROL, SEQUENCE_SHIFT, SOURCE_SHIFT
cdef int KIND_MASK, SEQUENCE_MASK, MAX_SEND_BUFFERS, NO_ROOM, ERROR_AVAILABLE, RELEASED
cdef int ENTRY_SIZE, CONTEXT_SIZE, CONTROL_AND_FRAME, CONTROL_SIZE


cdef class MessageConnection(Connection):
    cdef public int64_t number, token, their_number, their_token, next_out, next_in
    cdef public Py_ssize_t message_size, inject_size, send_buffers, assembled, posted
    cdef public bint immediate, blocked, broken, ended
    cdef public object address, endpoint_name, inject, deferred
    cdef bytes held_control
    cdef OfiOperation held_operation
    cdef public dict out_of_order
    cdef public Span assembly


cdef class MessageTransport(Transport):
    cdef public object endpoint, pool, postponed, read_queue
    cdef public dict connections, pending, stalled, striping
    cdef public list free_send_buffers
    cdef public bint needs_repost, active, asleep
    cdef tuple read_arguments
    cdef Span received, header, staging, entries
    cdef object fid, staging_address
    cdef int64_t received_address, first_context, buffer_count, buffer_size
    cdef bint multiple, collecting

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    @cython.locals(room=Py_ssize_t, header_size=Py_ssize_t)
    cdef bint _send_frame(self, MessageConnection vc, Span header, Span payload, Py_ssize_t offset,
                          Py_ssize_t nbytes) except -1
    cpdef object send_control(self, MessageConnection vc, bytes control)
    cdef object hold_control(self, MessageConnection vc, bytes control, OfiOperation operation)
    cdef object _submit_held_operation(self, MessageConnection vc)
    cdef object _send_held_control(self, MessageConnection vc)
    @cython.locals(metadata=int64_t, token=int64_t, start=Py_ssize_t, total=Py_ssize_t, message=Span,
                   send_buffer=BounceBuffer)
    cdef object _send_message(self, MessageConnection vc, int kind, Span header, Py_ssize_t header_size, Span body,
                      Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object submit(self, MessageConnection vc, OfiOperation operation)
    cdef object _mark_active(self)
    cdef bint _post(self, MessageConnection vc, OfiOperation operation) except -1
    cpdef bint poll(self, int what) except -1
    @cython.locals(vc=MessageConnection)
    cdef bint _retry(self) except -1
    cdef object _unblock(self, MessageConnection vc)
    cpdef bint collect(self) except -1
    @cython.locals(count=Py_ssize_t, index=Py_ssize_t, at=Py_ssize_t, entries=Span)
    cdef bint _read_batch(self, bint outside_poll) except -1
    @cython.locals(index=int64_t, start=int64_t)
    cdef object _complete(self, int64_t context, int64_t flags, int64_t nbytes, int64_t address,
                          int64_t data, object failure)
    @cython.locals(vc=MessageConnection, transfer=MemoryOperation)
    cdef object _finish(self, object context, object failure)
    @cython.locals(vc=MessageConnection, prefix=Py_ssize_t, token=int64_t, sequence=int64_t, body=Span,
                   received=Span)
    cdef object _on_message(self, Py_ssize_t start, Py_ssize_t nbytes, int64_t metadata)
    cdef object _dispatch(self, MessageConnection vc, int kind, Span body, Py_ssize_t start, Py_ssize_t nbytes)
