cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.buffers cimport Buffer, items_of, layout_of, may_be_retyped, overlapping
from aiompi.datatypes.dataloop cimport Dataloop, DatatypeHandle
from aiompi.leaf.memory cimport count_of
from aiompi.rma.accumulate cimport AccumulateOp, find_accumulate, find_swap
from aiompi.rma.channel cimport new_buffer

cdef int64_t SMALL, LARGEST
cdef int UNCHECKED, WIDTH_MASK
cdef Buffer NOTHING


@cython.final
@cython.no_gc
cdef class RmaAccess:
    cdef readonly Buffer source, result
    cdef Buffer first, second
    cdef readonly AccumulateOp update
    cdef readonly DatatypeHandle datatype
    cdef readonly Dataloop dataloop
    cdef object large_displacement
    cdef readonly Py_ssize_t size, items, capacity, offset, low, high
    cdef public Py_ssize_t position

    cdef void clear(self) noexcept
    cdef int check_copy(self, Buffer origin, object target, bint is_put) except -1
    @cython.locals(update=AccumulateOp, whole=bint)
    cdef int check_accumulate(self, Buffer origin, Buffer result, object target, object op) except -1
    cdef int check_fetch(self, Buffer origin, Buffer result, object displacement, object op) except -1
    @cython.locals(size=Py_ssize_t)
    cdef int check_swap(self, Buffer origin, Buffer compare, Buffer result, object displacement) except -1
    @cython.locals(datatype=DatatypeHandle, items=Py_ssize_t, displacement=object)
    cdef int _decode_target(self, object target, Buffer like) except -1
    cdef int _take_source(self, Buffer origin) except -1
    cdef int _take_result(self, Buffer buffer, object what) except -1
    cdef int _check_label(self, Buffer buffer, object op) except -1
    @cython.locals(offset=Py_ssize_t, end=Py_ssize_t, start=object)
    cdef int locate(self, int rank, Py_ssize_t unit, Py_ssize_t limit) except -1
    cdef object _displacement(self)
    cdef object keep_datatype(self)
    @cython.locals(left=Py_ssize_t, unit=Py_ssize_t)
    cpdef Py_ssize_t next_length(self, Py_ssize_t most) except -1
    @cython.locals(length=Py_ssize_t)
    cpdef Buffer operand(self, Py_ssize_t nbytes)


cdef void _let_go(Buffer buffer) noexcept
cdef Buffer _in_native_order(Buffer buffer)
cdef int _check_fit(object what, Py_ssize_t size, int element, object into, Py_ssize_t capacity,
                    int expected) except -1
cdef int _check_displacement(object displacement) except -1
@cython.locals(basic=bint)
cdef int _check_one(object what, Buffer buffer, Buffer result) except -1
