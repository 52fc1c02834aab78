cimport cython

from aiompi.leaf.memory cimport Span

cdef Py_ssize_t MIN_INNER_COUNT


@cython.final
@cython.no_gc
cdef class CopyState:
    cdef Span memory, packed
    cdef bint unpacking

    cdef object copy_blocks(self, Py_ssize_t origin, Py_ssize_t stride, Py_ssize_t at,
                            Py_ssize_t step, Py_ssize_t count, Py_ssize_t width, bint reverse)


cdef class Dataloop:
    cdef readonly Py_ssize_t size, low, high, depth
    cdef readonly bint contiguous
    cdef public bint overlapping, interleaved

    cdef object copy_range(self, CopyState copy, Py_ssize_t origin, Py_ssize_t start,
                           Py_ssize_t stop, Py_ssize_t at)
    cdef object copy_repeats(self, CopyState copy, Py_ssize_t origin, Py_ssize_t count,
                             Py_ssize_t stride, Py_ssize_t at, Py_ssize_t step)


cdef class ContiguousLoop(Dataloop):
    cdef readonly bint reverse

    cdef object copy_range(self, CopyState copy, Py_ssize_t origin, Py_ssize_t start,
                           Py_ssize_t stop, Py_ssize_t at)
    cdef object copy_repeats(self, CopyState copy, Py_ssize_t origin, Py_ssize_t count,
                             Py_ssize_t stride, Py_ssize_t at, Py_ssize_t step)


cdef class VectorLoop(Dataloop):
    cdef readonly Py_ssize_t count, stride, first
    cdef readonly Dataloop body

    @cython.locals(body=Dataloop, size=Py_ssize_t, index=Py_ssize_t, end=Py_ssize_t,
                   whole=Py_ssize_t, rest=Py_ssize_t)
    cdef object copy_range(self, CopyState copy, Py_ssize_t origin, Py_ssize_t start,
                           Py_ssize_t stop, Py_ssize_t at)
    @cython.locals(body=Dataloop, size=Py_ssize_t, index=Py_ssize_t)
    cdef object copy_repeats(self, CopyState copy, Py_ssize_t origin, Py_ssize_t count,
                             Py_ssize_t stride, Py_ssize_t at, Py_ssize_t step)


cdef class StructLoop(Dataloop):
    cdef readonly list offsets, rows, starts

    @cython.locals(row=Dataloop, index=Py_ssize_t, skipped=Py_ssize_t, offset=Py_ssize_t)
    cdef object copy_range(self, CopyState copy, Py_ssize_t origin, Py_ssize_t start,
                           Py_ssize_t stop, Py_ssize_t at)
    @cython.locals(row=Dataloop, index=Py_ssize_t, offset=Py_ssize_t)
    cdef object copy_repeats(self, CopyState copy, Py_ssize_t origin, Py_ssize_t count,
                             Py_ssize_t stride, Py_ssize_t at, Py_ssize_t step)


@cython.final
cdef class ItemLayout:
    cdef readonly Dataloop dataloop
    cdef readonly Py_ssize_t extent
    cdef readonly int element
    cdef readonly bint dense
    cdef Py_ssize_t recent_count
    cdef Dataloop recent
