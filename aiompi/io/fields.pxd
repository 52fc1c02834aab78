from libc.stdint cimport int64_t


cdef class ViewFields:
    cdef public int64_t origin, size, etype_size
    cdef public bint contiguous
    cdef public object datarep


cdef class DiskFields:
    cdef public int descriptor, nowait
    cdef public double quick_until
    cdef public bint atomic
    cdef public object last_call
