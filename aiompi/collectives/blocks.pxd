cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.collectives.axes cimport Axes, axes_of, place_block, spec_shape
from aiompi.collectives.data cimport copy_in_slices, private_buffer
from aiompi.collectives.items cimport ItemData
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.datatypes.block_specs cimport BufferBlocks
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int AMBIGUOUS, EXACT, FLAT, FORTRAN, INPUT, NO_AXIS, OUTPUT, SCRATCH, STRIDED
cdef object Announcement
cdef FreeList FREE_DATA

@cython.locals(data=BlockData)
cpdef BlockData block_data(Context context, object name)


cdef class BlockData(ItemData):
    cdef BufferBlocks source, target
    cdef list arrived, copies
    cdef Axes axes
    cdef int strided, own_shape, found_layout, found_shape
    cdef Py_ssize_t kept, unchanged
    cdef bint from_row, one_input, snapshot, mismatched

    cdef int release(self) except -1
    cdef int recycle(self) except -1
    @cython.final
    cdef int ready(self, object senders) except -1
    @cython.final
    cdef int send_whole(self, object spec) except -1
    @cython.final
    @cython.locals(index=Py_ssize_t)
    cdef void send_flat(self) noexcept
    @cython.locals(index=Py_ssize_t)
    cdef int send_along(self, Axes axes, int axis, int layout) except -1
    @cython.locals(index=Py_ssize_t, largest=int64_t, axis=int, certain=bint, flat=bint)
    cdef object send_exchanged(self, bint all_ranks)
    cdef int keep_in_place(self, Py_ssize_t index, bint sent) except -1
    @cython.locals(index=Py_ssize_t, total=int64_t)
    cdef int64_t output_size(self) noexcept
    @cython.locals(index=Py_ssize_t)
    cdef object begin(self, Schedule schedule)
    @cython.final
    cdef inline BufferBlocks _blocks(self, int region)
    @cython.final
    cdef inline Py_ssize_t _row(self, int region, Py_ssize_t index) noexcept
    cdef object item(self, int region, Py_ssize_t index)
    cdef Buffer locate(self, Step step)
    cdef Buffer payload(self, Buffer memory)
    cdef Buffer incoming(self, Step step)
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1
    @cython.final
    cdef inline bint _fits(self, Py_ssize_t index, Py_ssize_t nbytes, int element) except -1
    cdef Buffer place(self, Step step, int layout, int64_t shape)
    @cython.final
    cdef inline bint _find_place(self, Py_ssize_t index, int layout, int shape) except -1
    @cython.locals(place=Buffer)
    cdef bint _rearrange(self, Py_ssize_t index, int layout, int shape) except -1
    @cython.locals(strided=int)
    cdef Buffer _place_along(self, Axes axes, Py_ssize_t index, int layout, int shape)
    cdef object local(self, Step step)
    @cython.final
    cdef int _check(self, Py_ssize_t index, Py_ssize_t nbytes, int element) except -1
    @cython.locals(block=Buffer)
    cdef int store(self, int region, Py_ssize_t index, object item) except -1
    @cython.locals(index=Py_ssize_t)
    cdef object end(self)


cdef int _lay_along(BufferBlocks blocks, Py_ssize_t index, Axes axes, int axis,
                    int layout) except -1
@cython.locals(room=Py_ssize_t, index=Py_ssize_t, place=Buffer, block=Buffer)
cdef object _copy_blocks(list copies, Py_ssize_t slice_size)
