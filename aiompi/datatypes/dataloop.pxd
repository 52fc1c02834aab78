cimport cython

from aiompi.leaf.memory cimport Span

cdef Py_ssize_t MIN_INNER_COUNT, PASS_SIZE, SMALL_NUMBER
cdef Dataloop _EMPTY


cdef class Dataloop:
    cdef readonly Py_ssize_t size, low, high, depth
    cdef readonly bint contiguous
    cdef public bint overlapping, interleaved

    cdef void set_bounds(self, Py_ssize_t size, Py_ssize_t low, Py_ssize_t high,
                         Py_ssize_t depth) noexcept
    cdef int copy_range(self, Span memory, Py_ssize_t origin, Span packed, Py_ssize_t at,
                        Py_ssize_t start, Py_ssize_t stop, bint unpack) except -1
    cdef int copy_repeats(self, Span memory, Py_ssize_t origin, Py_ssize_t stride, Span packed,
                          Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint unpack) except -1
    cdef Py_ssize_t reach_inside(self, Dataloop loop, Py_ssize_t stride) except -1
    cdef bint nests(self, Dataloop top) except -1


cdef class ContiguousLoop(Dataloop):
    cdef readonly bint reverse

    cdef int copy_range(self, Span memory, Py_ssize_t origin, Span packed, Py_ssize_t at,
                        Py_ssize_t start, Py_ssize_t stop, bint unpack) except -1
    cdef int copy_repeats(self, Span memory, Py_ssize_t origin, Py_ssize_t stride, Span packed,
                          Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint unpack) except -1


cdef class VectorLoop(Dataloop):
    cdef readonly Py_ssize_t count, stride, first
    cdef readonly Dataloop body

    cdef int setup(self, Py_ssize_t low, Py_ssize_t count, Py_ssize_t stride,
                   Dataloop body) except -1
    cdef int copy_range(self, Span memory, Py_ssize_t origin, Span packed, Py_ssize_t at,
                        Py_ssize_t start, Py_ssize_t stop, bint unpack) except -1
    cdef int copy_repeats(self, Span memory, Py_ssize_t origin, Py_ssize_t stride, Span packed,
                          Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint unpack) except -1
    @cython.locals(inside=bint, reach=Py_ssize_t)
    cdef Py_ssize_t reach_inside(self, Dataloop loop, Py_ssize_t stride) except -1
    cdef bint nests(self, Dataloop top) except -1


cdef class StructLoop(Dataloop):
    cdef readonly list offsets, rows
    cdef Span table

    @cython.locals(low=Py_ssize_t, high=Py_ssize_t)
    cdef Py_ssize_t row_at(self, Py_ssize_t position) except -1
    @cython.locals(row=Dataloop, offset=Py_ssize_t)
    cdef int copy_range(self, Span memory, Py_ssize_t origin, Span packed, Py_ssize_t at,
                        Py_ssize_t start, Py_ssize_t stop, bint unpack) except -1
    @cython.locals(row=Dataloop, offset=Py_ssize_t)
    cdef int copy_repeats(self, Span memory, Py_ssize_t origin, Py_ssize_t stride, Span packed,
                          Py_ssize_t at, Py_ssize_t step, Py_ssize_t count, bint unpack) except -1


@cython.final
cdef class ItemLayout:
    cdef readonly Dataloop dataloop
    cdef readonly Py_ssize_t size, extent
    cdef readonly int element
    cdef readonly bint dense


cdef class DatatypeHandle:
    cdef public ItemLayout _item_layout
    cdef public Py_ssize_t _size
    cdef public int _element, _operand


@cython.locals(vector=VectorLoop, run=ContiguousLoop)
cpdef Dataloop repeated(Dataloop body, Py_ssize_t count, Py_ssize_t stride)
cdef Py_ssize_t _abs(Py_ssize_t number) noexcept
