cimport cython

from aiompi.leaf.memory cimport Span

cdef Py_ssize_t FEW


@cython.final
@cython.no_gc
cdef class Move:
    cdef Span memory, packed
    cdef bint unpacking

    cdef object blocks(self, Py_ssize_t origin, Py_ssize_t stride, Py_ssize_t at, Py_ssize_t step,
                       Py_ssize_t count, Py_ssize_t width, bint reverse)


cdef class Pattern:
    cdef readonly Py_ssize_t size, low, high, depth
    cdef readonly bint solid
    cdef public bint overlapping, interleaved

    cdef object part(self, Move move, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop,
                     Py_ssize_t at)
    cdef object many(self, Move move, Py_ssize_t origin, Py_ssize_t count, Py_ssize_t stride,
                     Py_ssize_t at, Py_ssize_t step)


cdef class Run(Pattern):
    cdef readonly bint reverse

    cdef object part(self, Move move, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop,
                     Py_ssize_t at)
    cdef object many(self, Move move, Py_ssize_t origin, Py_ssize_t count, Py_ssize_t stride,
                     Py_ssize_t at, Py_ssize_t step)


cdef class Loop(Pattern):
    cdef readonly Py_ssize_t count, stride, first
    cdef readonly Pattern body

    @cython.locals(body=Pattern, size=Py_ssize_t, index=Py_ssize_t, end=Py_ssize_t,
                   whole=Py_ssize_t, rest=Py_ssize_t)
    cdef object part(self, Move move, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop,
                     Py_ssize_t at)
    @cython.locals(body=Pattern, size=Py_ssize_t, index=Py_ssize_t)
    cdef object many(self, Move move, Py_ssize_t origin, Py_ssize_t count, Py_ssize_t stride,
                     Py_ssize_t at, Py_ssize_t step)


cdef class Sequence(Pattern):
    cdef readonly list offsets, rows, starts

    @cython.locals(row=Pattern, index=Py_ssize_t, skipped=Py_ssize_t, offset=Py_ssize_t)
    cdef object part(self, Move move, Py_ssize_t origin, Py_ssize_t start, Py_ssize_t stop,
                     Py_ssize_t at)
    @cython.locals(row=Pattern, index=Py_ssize_t, offset=Py_ssize_t)
    cdef object many(self, Move move, Py_ssize_t origin, Py_ssize_t count, Py_ssize_t stride,
                     Py_ssize_t at, Py_ssize_t step)


@cython.final
cdef class Tile:
    cdef readonly Pattern pattern
    cdef readonly Py_ssize_t extent
    cdef readonly int element
    cdef readonly bint dense
    cdef Py_ssize_t recent_count
    cdef Pattern recent
