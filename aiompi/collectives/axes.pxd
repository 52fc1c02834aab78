cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.block_specs cimport BufferBlocks
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport length_along, ndim_of

cdef int AMBIGUOUS, CONFIRM, EXACT, FIRST, FLAT, LAST, LOOSE, NO_AXIS, NO_MATCH, STRIDED
cdef int FORTRAN, SHAPE_MASK, UNTYPED

cdef Py_ssize_t _length(object array, int index, Py_ssize_t length, int axis) except -1
@cython.locals(code=int64_t, axis=int)
cdef int _code(object array, int index, Py_ssize_t length, int first, int end) except -1
@cython.locals(start=int)
cdef bint _is_nearly(object array, int index, Py_ssize_t length, int first, int end,
                     int code) except -1
@cython.locals(listed=bint)
cpdef int spec_shape(object spec, Buffer buffer) except -1
cpdef Buffer in_order(Buffer buffer, int layout)
cpdef Buffer place_block(Buffer buffer, int own, int layout, int shape)
cpdef bint has_shape(Buffer buffer, int own, int shape) except -1


@cython.final
cdef class Axes:
    cdef object array
    cdef int ndim, layout, slowest, axis
    cdef Py_ssize_t first_row, last_row
    cdef bint stacked, one_dimensional, along_first, along_last, certain

    @cython.locals(axis=int, long_axes=int, length=Py_ssize_t)
    cdef int setup(self, Buffer buffer, Py_ssize_t divisor, bint stacked) except -1
    cdef Py_ssize_t row(self, int axis) noexcept
    cdef bint is_possible(self, int axis) noexcept
    cdef bint is_strided(self, int axis) noexcept
    cdef tuple block_shape(self, int axis, Py_ssize_t count)
    @cython.locals(length=Py_ssize_t, dropped=int)
    cdef int code(self, int axis, Py_ssize_t count) except -1
    @cython.locals(length=Py_ssize_t, index=int, first=int, end=int, outermost=int)
    cdef int match(self, int axis, Py_ssize_t count, int code) except -1
    @cython.locals(match=int)
    cdef int axis_for(self, Py_ssize_t count, int code) except -2
    cdef int guess(self) noexcept
    cdef int run_axis(self) noexcept
    @cython.locals(other=bint, doubt=int)
    cdef int flags(self, int axis, bint certain) noexcept
    @cython.locals(layout=int)
    cdef int for_scatter(self, Py_ssize_t count, int own) except -1
    @cython.locals(best=int, turn=int, ours=int, theirs=int, match=int, rating=int)
    cdef bint pair_with(self, Axes target, Py_ssize_t count) except -1
    cdef Buffer block(self, int element, int axis, Py_ssize_t start, Py_ssize_t count, int layout)
    cdef Buffer end_to_end(self, Buffer buffer, int axis, Py_ssize_t number, int layout)


@cython.locals(axes=Axes)
cpdef Axes equal_axes(Buffer buffer, Py_ssize_t number)
@cython.locals(axes=Axes, divisor=Py_ssize_t, index=Py_ssize_t)
cpdef Axes axes_of(BufferBlocks blocks)
cdef Py_ssize_t _gcd(Py_ssize_t one, Py_ssize_t other) noexcept
