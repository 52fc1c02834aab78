cimport cython
from libc.stdint cimport int64_t

from aiompi.core.progress cimport ProgressEngine
from aiompi.core.operation cimport Operation
from aiompi.core.wire cimport HeaderWriter
from aiompi.counters cimport Counters
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span
from aiompi.transports.table cimport Connection, DirectCopy, Link, Transport

cdef int COLLECTIVE, DATA, EAGER, NOTICE, RTS, RMA, SMALL, SYNCHRONOUS, MESSAGE_OVERHEAD
cdef int FRAMES_PER_FLUSH, LAST_TOKEN, PAID_OFFER
cdef Buffer NOTHING


cdef class Send(Operation):
    cdef readonly Outbox outbox
    cdef public Buffer payload
    cdef public int64_t context, detail, count
    cdef public int flags
    cdef readonly int token
    cdef readonly Py_ssize_t nbytes
    cdef Py_ssize_t position
    cdef public bint left, delivered, buffered, withdrawing
    cdef readonly bint live
    cdef bint retried, prompt, prefers_frames, free_offer, consumed
    cdef public DirectCopy copy
    cdef PayloadCopy detachment

    cpdef object prepare(self, int64_t context, Buffer payload, int flags)
    cdef object end(self, object error)
    cdef bint settle(self) except -1
    cpdef object consume(self)
    cpdef object child_finished(self, Operation child)


@cython.final
cdef class PayloadCopy(Operation):
    cdef Send send
    cdef Buffer private, original
    cdef Py_ssize_t position

    cdef object begin(self, Send send)


cdef class Outbox(Link):
    cdef ProgressEngine engine
    cdef public Transport transport
    cdef public list counters
    cdef public int64_t credit
    cdef public bint blocked, farewell_due
    cdef readonly bint said_farewell
    cdef public int farewell_value
    cdef public object gone_error, backlog
    cdef int64_t free_offers, free_collective_offers
    cdef Py_ssize_t slice_size, small_limit, eager_limit
    cdef HeaderWriter header
    cdef int64_t next_token
    cdef object control, envelopes, streams
    cdef dict offered
    cdef tuple unfinished
    cdef bint flush_due
    cdef Send spare_send

    cdef Counters counters_for(self, int flags)
    cdef Send new_send(self)
    cdef object submit(self, Send send)
    cdef bint send_now(self, int64_t context, int64_t tag, int source, int flags, Buffer payload,
                      int64_t detail, int64_t count) except -1
    cdef object send_control(self, int kind, int token, int64_t value, Counters counters)
    cpdef object opened(self)
    cpdef object writable(self)
    cpdef object flush(self)
    cpdef object flush_soon(self)
    @cython.locals(send=Send, more=bint)
    cdef bint _flush_some(self) except -1
    cdef bint _flush_backlog(self) except -1
    cdef bint _put(self, Span payload, Py_ssize_t nbytes, Send ends) except -1
    @cython.locals(send=Send, payload=Span)
    cdef object _put_unfinished(self)
    cdef object own_unfinished(self, Send send)
    @cython.locals(counters=Counters)
    cdef object _put_control(self)
    cdef bint _put_signal(self, int kind, int token, int64_t value, int64_t context, int64_t tag,
                          Counters counters) except -1
    @cython.locals(eager=bint)
    cdef bint _put_envelope(self, Send send) except -1
    @cython.locals(behind=bint)
    cdef bint _must_wait(self, Send send) except -1
    cpdef bint can_offer(self, int flags) except -1
    cdef bint _has_free_offer(self, int flags) noexcept
    cdef void _add_free_offers(self, int flags, int count) noexcept
    @cython.locals(eager=bint)
    cpdef bint put_from_backlog(self, Send send, bint overtakes) except -1
    cdef bint _write_envelope(self, Send send, bint eager) except -1
    cdef bint _is_eager(self, Py_ssize_t size, int flags) noexcept
    cdef object _account(self, int flags, Py_ssize_t size, bint eager)
    @cython.locals(paid=bint)
    cdef bint _put_offer(self, Send send) except -1
    cdef Py_ssize_t _put_data(self, Send send) except -1
    @cython.locals(send=Send)
    cdef Send take_offered(self, int token)
    cdef object on_credit(self, int64_t amount)
    @cython.locals(send=Send)
    cdef object on_pull(self, int token)
    cdef object on_share(self, int token)
    @cython.locals(send=Send)
    cdef object on_cancel_reply(self, int token, bint dropped)
    @cython.locals(send=Send)
    cdef object on_taken(self, int token, bint copied)
    cdef object count_single_copy(self, Send send)
    cdef object _drop_copy(self, Send send)
    cdef object forget(self, Send send, object error)
    @cython.locals(send=Send)
    cpdef list live_sends(self)
    @cython.locals(send=Send)
    cpdef bint is_flushed(self) except -1
