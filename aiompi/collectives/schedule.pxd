cimport cython


@cython.final
cdef class Step:
    cdef readonly int action, peer, region, left_region, right_region
    cdef readonly Py_ssize_t start, length, left_start, right_start


@cython.final
cdef class Schedule:
    cdef readonly list steps
    cdef readonly int algorithm
    cdef readonly bint bundled
    cdef public bint heavy, prefers_frames
    cdef readonly Py_ssize_t scratch
    cdef int root
    cdef Py_ssize_t length, unit
    cdef bint commutative
