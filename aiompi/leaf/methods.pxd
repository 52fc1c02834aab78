from cpython.object cimport PyObject

cdef extern from "Python.h":
    ctypedef PyObject *(*vectorcallfunc)(PyObject *, PyObject **, size_t, PyObject *) noexcept


cdef class Method:
    cdef vectorcallfunc vectorcall, target
    cdef object method, make_function, function, wrap_coroutine
