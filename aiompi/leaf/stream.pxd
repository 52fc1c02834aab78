from aiompi.leaf.memory cimport Span


cdef class Stream:
    cdef public int descriptor
    cdef public bint buffered

    cpdef Py_ssize_t write(self, Span head, Py_ssize_t start, Py_ssize_t stop, Span body,
                           Py_ssize_t offset, Py_ssize_t nbytes) except? -1
    cpdef Py_ssize_t read(self, Span target, Py_ssize_t offset, Py_ssize_t nbytes) except? -1


cpdef int find_ready(int selector, Span found) except -2
