cimport cython

cdef Py_ssize_t MOST_FREE


@cython.final
cdef class FreeList:
    cdef list items
    cdef Py_ssize_t count

    cdef object take(self)
    cdef object put(self, object item)
