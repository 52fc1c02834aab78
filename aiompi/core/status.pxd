from libc.stdint cimport int64_t

cdef int ANY_SOURCE, ANY_TAG


cdef class Status:
    cdef public int source, error
    cdef public int64_t tag, count
    cdef public bint cancelled

    cpdef object _reset(self, bint cancelled)
