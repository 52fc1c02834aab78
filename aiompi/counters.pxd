cimport cython


@cython.final
cdef class Counters:
    cdef public long long sends, bytes, headers, data_buffers, single_copy_sends, single_copy_bytes
    cdef public long long header_retries, buffer_retries, receives, received_bytes
    cdef public dict at_reset
