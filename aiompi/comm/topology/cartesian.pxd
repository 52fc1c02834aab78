cimport cython

from aiompi.leaf cimport ints

cpdef list plain_ints(object values, int least, int limit)
cpdef list flags_of(object values, Py_ssize_t count, object what)
@cython.locals(count=object, lengths=list)
cpdef list checked_dims(object dims, int size)
