cimport cython


@cython.final
cdef class Step:
    cdef readonly int action, peer
    cdef int region, left_region, right_region
    cdef readonly Py_ssize_t length
    cdef Py_ssize_t start, left_start, right_start
    cdef Step reduction
    cdef int conflicts

    cpdef tuple blocks(self)
    @cython.locals(count=int)
    cdef int reads(self, Step other) except -1
    cdef bint _shares(self, int region, Py_ssize_t start, Step other) noexcept


@cython.final
cdef class Schedule:
    cdef readonly list steps
    cdef int algorithm
    cdef public long long number
    cdef bint bundled
    cdef public bint heavy, prefers_frames, any_counts
    cdef Py_ssize_t scratch, output

    cdef object _add(self, Step step)
    @cython.locals(step=Step, received=Step, index=Py_ssize_t, receives=int, first=Py_ssize_t)
    cpdef object find_reductions(self)


@cython.locals(step=Step, first=Step, index=Py_ssize_t)
cdef bint _is_only_reduced(Step received, list steps, Py_ssize_t after) except -1
@cython.locals(step=Step, worst=int, received=bint)
cdef int _conflicts(Step reduction, list steps) except -1
