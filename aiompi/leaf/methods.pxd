cdef class Method:
    cdef void *vectorcall
    cdef object compiled, function
