cimport cython

from aiompi.core.context cimport Context
from aiompi.core.operation cimport Operation
from aiompi.core.peer cimport Peer
from aiompi.core.requests cimport Request
from aiompi.counters cimport Counters
from aiompi.datatypes.buffers cimport Buffer, may_be_retyped
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport Control, fence
from aiompi.rma.accumulate cimport AccumulateOp

cdef Py_ssize_t SMALL, BYTES_PER_CLOCK_READ, CALL_COST


cdef class RmaTarget:
    cdef public Peer peer
    cdef public Span memory
    cdef public Control control
    cdef public Counters counters
    cdef public Py_ssize_t unit, size
    cdef public bint accessible, idle

    cdef object _count(self, Py_ssize_t sent, Py_ssize_t received)


cdef class DirectAccess:
    cdef public Context context
    cdef public list targets, dtypes
    cdef public Operation finished
    cdef public bint freed, fenced, unfenced, virtual, plain_updates
    cdef object cached_op, cached_datatype, cached_dense_type
    cdef AccumulateOp cached_update
    cdef Py_ssize_t bytes_since_clock_read

    @cython.locals(index=Py_ssize_t, target=RmaTarget)
    cdef RmaTarget direct_target(self, object rank)
    @cython.locals(count=Py_ssize_t)
    cdef Py_ssize_t offset_in(self, RmaTarget target, object spec, Buffer buffer) except -2
    @cython.locals(target=RmaTarget, offset=Py_ssize_t)
    cdef bint copy(self, Buffer buffer, object rank, object spec, bint is_put) except -1
    @cython.locals(target=RmaTarget, offset=Py_ssize_t, update=AccumulateOp, sent=Py_ssize_t)
    cdef bint accumulate(self, Buffer origin, Buffer result, object rank, object spec,
                      object op) except -1
    @cython.locals(target=RmaTarget, offset=Py_ssize_t, size=Py_ssize_t)
    cdef bint swap(self, Buffer origin, Buffer compare, Buffer result, object rank,
                   object displacement) except -1
    cdef bint record(self, RmaTarget target, Py_ssize_t sent, Py_ssize_t received) except -1
    cdef AccumulateOp update_for(self, object op, object datatype)
    @cython.locals(target=RmaTarget)
    cdef bint flush(self, object rank) except -1
    cdef bint may_continue(self) except -1
    cdef bint must_yield(self, Buffer buffer) except -1
    @cython.locals(request=Request)
    cdef Request _completed_request(self)


cdef bint is_plain(Buffer buffer) noexcept
cdef bint are_alike(Buffer one, Buffer other) except -1
