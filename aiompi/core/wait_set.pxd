cimport cython

from aiompi.core.operation cimport Operation


cdef class WaitSet(Operation):
    cdef Py_ssize_t needed
    cdef bint ends_on_loss
    cdef list operations

    @cython.locals(operation=Operation)
    cdef object _watch_all(self, list operations)
    @cython.locals(lost=bint)
    cpdef object child_finished(self, Operation child)
    @cython.locals(operation=Operation)
    cdef object _end(self)
