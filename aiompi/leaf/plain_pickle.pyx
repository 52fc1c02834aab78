"""Pickle protocol 5 for plain data. ``plain_pickle.py`` documents it."""

cdef extern from "plain_pickle.h":
    object plain_dumps(object value)
    object plain_loads(const unsigned char *data, Py_ssize_t size)


cpdef object dumps(object value):
    return plain_dumps(value)


cpdef object loads(Span data):
    if data is None:
        raise TypeError("loads needs a Span")
    return plain_loads(<unsigned char *>data.data, data.nbytes)
