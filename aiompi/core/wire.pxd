cimport cython
from libc.stdint cimport int64_t

from aiompi.core.matching cimport Envelope
from aiompi.core.progress cimport ProgressEngine
from aiompi.counters cimport Counters
from aiompi.leaf.memory cimport Span, Words
from aiompi.transports.table cimport Link, Transport

cdef int _EAGER, _COLLECTIVE, _RMA
cdef Span NOTHING


@cython.final
@cython.no_gc
cdef class RawHeader(Words):
    cdef void set_kind(self, int64_t kind, int64_t layout, int64_t flags, int64_t handle,
                       int64_t source) noexcept
    cdef void set_address(self, int64_t context, int64_t tag, int64_t detail,
                          int64_t count) noexcept
    cdef void set_size(self, int64_t size, int64_t token, int64_t element) noexcept
    cdef void set_eager(self, int64_t context, int64_t tag, int source, int flags, int layout,
                        int element, int64_t detail, int64_t count, int64_t size) noexcept
    cdef void copy(self, RawHeader other) noexcept
    @cython.locals(kind=int)
    cdef int load(self, Span frame) except -1


cdef class Header(Envelope):
    cdef public int kind, layout, flags, handle, token, element
    cdef public int64_t context, size, detail, count

    cdef void decode(self, RawHeader raw) noexcept


@cython.final
cdef class FrameWriter:
    cdef readonly Link link
    cdef readonly object process
    cdef readonly ProgressEngine engine
    cdef Transport transport
    cdef Counters point_to_point, collective, one_sided
    cdef object inbound
    cdef Py_ssize_t slice_size
    cdef RawHeader header
    cdef bint blocked
    cdef object control, partial_owner
    cdef tuple partial

    cdef Counters counters_for(self, int flags)
    cdef bint put(self, Span payload, Py_ssize_t nbytes, object owner) except -1
    @cython.locals(payload=Span)
    cdef object finish_partial(self)
    cdef object copy_partial(self, object owner)
    cdef object send_control(self, int kind, int token, int64_t value, Counters counters)
    @cython.locals(counters=Counters)
    cdef object flush_control(self)
    cdef bint _put_control(self, int kind, int token, int64_t value, int64_t context, int64_t tag,
                           Counters counters) except -1
