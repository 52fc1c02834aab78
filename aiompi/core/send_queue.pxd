cimport cython
from libc.stdint cimport int64_t

from aiompi.core.rendezvous cimport RendezvousSender
from aiompi.core.send cimport Send
from aiompi.core.wire cimport FrameWriter
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int CTS, EAGER, NOTICE, RMA, SYNCHRONOUS, MESSAGE_OVERHEAD, FRAMES_PER_FLUSH, LAST_TOKEN


@cython.final
cdef class SendQueue:
    cdef FrameWriter writer
    cdef RendezvousSender rendezvous
    cdef readonly int64_t credit
    cdef Py_ssize_t eager_limit
    cdef int64_t next_token
    cdef object connect, queued, backlog, error_for
    cdef Send refused
    cdef bint has_queued, flush_due, close_due, close_as_failed
    cdef readonly bint close_sent

    cpdef object submit(self, Send send)
    @cython.locals(packed=Span)
    cdef bint send_now(self, int64_t context, int64_t tag, int source, int flags, Buffer payload,
                       int64_t detail, int64_t count) except -1
    @cython.locals(fits=bint)
    cdef inline bint can_send_now(self, Py_ssize_t size, int flags) noexcept
    cdef bint send_eager(self, int64_t context, int64_t tag, int source, int flags, int layout,
                         int element, int64_t detail, int64_t count, Span payload,
                         Py_ssize_t offset, Py_ssize_t size) except -1
    cdef bint lacks_credit_for(self, Py_ssize_t size) noexcept
    @cython.locals(affordable=bint, answerable=bint)
    cdef bint _is_eager(self, Py_ssize_t size, int flags) noexcept
    @cython.locals(eager=bint)
    cdef bint _put_or_defer(self, Send send) except -1
    @cython.locals(behind=bint)
    cdef bint _must_wait(self, Send send) except -1
    cpdef bint can_send_envelope(self, int flags) except -1
    @cython.locals(eager=bint)
    cpdef bint put_from_backlog(self, Send send, bint overtakes) except -1
    @cython.locals(taken=bint)
    cdef bint _put_envelope(self, Send send, bint eager) except -1
    cdef bint _put_eager(self, Send send) except -1
    @cython.locals(free=bint, paid=bint)
    cdef bint _put_rts(self, Send send) except -1
    cdef inline void _account(self, int flags, Py_ssize_t size, bint eager) noexcept
    cpdef object flush(self)
    cpdef object flush_soon(self)
    @cython.locals(send=Send, more=bint)
    cdef bint _flush_some(self) except -1
    cdef bint _flush_backlog(self) except -1
    @cython.locals(send=Send)
    cdef object finish_partial(self)
    cdef object on_credit(self, int64_t amount)
    cdef object on_reply(self, int kind, int token, int64_t value)
    @cython.locals(send=Send)
    cpdef bint is_flushed(self) except -1
    @cython.locals(send=Send)
    cdef object fail(self, object error_for)
