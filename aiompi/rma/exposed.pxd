cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.datatypes.buffers cimport Buffer, over
from aiompi.datatypes.dataloop cimport Dataloop
from aiompi.leaf.memory cimport Span
from aiompi.leaf.window cimport Control, address_of

cdef int REGIONS, REGION_COUNT


@cython.locals(index=int, word=int)
cpdef bint is_listed(Control control, int64_t low, int64_t high) except -1


@cython.final
cdef class ExposedMemory:
    cdef Context context
    cdef Control control
    cdef readonly bint dynamic
    cdef readonly list starts, spans
    cdef dict entries
    cdef list free_entries
    cdef int unused_entries

    @cython.locals(word=int)
    cdef object _add_entry(self, Span span)
    cdef list _remove_entry(self, Span span)
    @cython.locals(first=int, rank=int, counts=bint)
    cdef list _copying(self, list among)
    cpdef object _release(self, Span span, object word, list ranks)
    cdef object close(self)
    cdef object _withdraw(self, Span span)
    @cython.locals(index=Py_ssize_t, start=int64_t, span=Span)
    cdef Py_ssize_t find(self, int64_t low, int64_t high) except -2
    @cython.locals(low=int64_t, high=int64_t, buffer=Buffer)
    cdef Buffer buffer_at(self, int64_t offset, int64_t nbytes, Dataloop dataloop)
