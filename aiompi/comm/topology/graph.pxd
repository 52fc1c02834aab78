cimport cython

@cython.locals(items=list)
cpdef list checked_neighbours(object ranks, Py_ssize_t size, object what)
cpdef object checked_weights(object weights, object count, object what)
