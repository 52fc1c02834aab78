cimport cython
from libc.stdint cimport int64_t

from aiompi.core.progress cimport ProgressEngine, Completable
from aiompi.core.status cimport Status
from aiompi.leaf cimport lock
from aiompi.leaf.loops cimport running_loop


cdef class Operation(Completable):
    cdef public ProgressEngine engine
    cdef public object name, error, site
    cdef public int rank, peer_rank
    cdef public int64_t tag
    cdef public bint cancelled
    cdef public Operation parent
    cdef readonly object watcher
    cdef readonly list later_watchers

    cdef object setup(self, ProgressEngine engine, object name, int rank, int peer_rank, int64_t tag)
    cpdef object finish(self, object error)
    cdef object _tell_watchers(self)
    @cython.locals(waiter=Waiter, whole=Operation)
    cdef object _tell(self, object watcher)
    cdef object child_matched(self, Operation child)
    cpdef object child_finished(self, Operation child)
    cpdef object watch(self, object watcher)
    cpdef object unwatch(self, object watcher)
    cpdef object consume(self)
    cpdef object fill(self, Status status)
    cpdef object value(self)
    cpdef object check(self, Status status)
    cpdef object result(self, Status status)
    cpdef object object_result(self, Status status)
    cpdef bint failed(self) except -1
    cdef object recycle(self)
    cpdef bint ready(self) except -1


@cython.final
cdef class Completed(Operation):
    pass


@cython.final
cdef class Waiter:
    cdef Operation operation
    cdef bint cancels, suspended, woken
    cdef long long started
    cdef object context
    cdef public object callback, _loop
    cdef public bint _asyncio_future_blocking

    cdef object setup(self, Operation operation, bint cancels)
    cpdef object wake_by(self, object callback)
    cdef object notify(self)
    cdef object _resume(self)


@cython.locals(waiter=Waiter)
cpdef Waiter waiter_for(Operation operation, bint cancels)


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
