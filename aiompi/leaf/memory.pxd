from libc.stdint cimport int64_t


cdef class Span:
    cdef object owner
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint readonly

    cdef char* at(self, Py_ssize_t offset, Py_ssize_t nbytes) except NULL
    cdef char* writable_at(self, Py_ssize_t offset, Py_ssize_t nbytes) except NULL
    cpdef void hold(self, object owner)
    cpdef int hold_numbers(self, object array) except -2
    cpdef void allocate(self, Py_ssize_t nbytes)
    cpdef void narrow(self, Span source, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object view(self, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef bytes read(self, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    cpdef int64_t word(self, Py_ssize_t offset) except? -1
    cpdef int set_word(self, Py_ssize_t offset, int64_t value) except -1
    cpdef bint overlaps(self, Span other)
    cpdef bint combine(self, Py_ssize_t offset, Span left, Py_ssize_t left_offset, Span right,
                       Py_ssize_t right_offset, Py_ssize_t nbytes, int kernel) except -1
