cimport cython

from aiompi.core.operation cimport Operation
from aiompi.core.progress cimport ProgressEngine

cdef int FINISHED_JOB, WORKED, STEPS_PER_POLL


cdef class OpQueue:
    cdef ProgressEngine engine
    cdef object generators
    cdef Operation awaited
    cdef bint scheduled

    cdef int add(self, object steps) except -1
    cpdef int run(self) except -1
    cdef bint _must_wait(self, Operation operation) except -1


cdef class RmaOp(Operation):
    cdef readonly OpQueue op_queue
    cdef readonly dict children
    cdef object failure, request
    cdef bint begun, issued
    cdef readonly bint reported
    cdef readonly bint stopped
    cdef public bint requested

    @cython.locals(in_turn=bint, first=object)
    cdef int start(self, object steps) except -1
    cdef object _next_step(self, object steps)
    cpdef object add_child(self, Operation child)
    cpdef object child_finished(self, Operation child)
    cpdef object stop(self, object error)
    cdef int _settle(self) except -1
    cpdef object consume(self)


cdef class RmaWait(Operation):
    pass
