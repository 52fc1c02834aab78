cimport cython
from libc.stdint cimport int64_t

from aiompi.core.matching cimport Envelope
from aiompi.leaf.memory cimport Span, Words


@cython.final
@cython.no_gc
cdef class HeaderWriter(Words):
    cdef void start(self, int64_t kind, int64_t layout, int64_t flags, int64_t handle,
                    int64_t source) noexcept
    cdef void address(self, int64_t context, int64_t tag, int64_t detail, int64_t count) noexcept
    cdef void measure(self, int64_t size, int64_t token, int64_t element) noexcept


cdef class Header(Envelope):
    cdef public int kind, layout, flags, handle, token, element
    cdef public int64_t context, size, detail, count

    cdef object decode(self, Span frame, Words words)
