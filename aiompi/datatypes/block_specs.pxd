cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.buffers cimport Buffer, items_of, layout_of, overlapping, place
from aiompi.datatypes.dataloop cimport Dataloop, DatatypeHandle, ItemLayout
from aiompi.datatypes.decoder cimport committed_datatype, decode_into, decode_spec, parse_buffer
from aiompi.leaf cimport blocking, ints, tables
from aiompi.leaf.memory cimport Span, ndim_of, shape_code

cdef int DISPLACEMENT, COUNT, START, SIZE, ELEMENT, LAYOUT, SHAPE, COLUMNS, FORTRAN, UNTYPED
cdef int UNCHECKED, INT32, INT64
cdef int64_t KEPT_TABLE, LARGEST
cdef object COUNT_ERROR, DISP_ERROR, ndarray
cdef Buffer NOTHING
cdef DatatypeHandle BYTE

cpdef Buffer decode_equal(Buffer memory, object spec, Py_ssize_t number, bint writable)
@cython.locals(buffer=Buffer)
cpdef Buffer parse_equal(object spec, object number, bint writable)
cdef bint _is_listed(object spec) noexcept
cdef bint _is_sequence(object given) except -1
cpdef list read_numbers(object given, Py_ssize_t number, str what, object error_class)
@cython.locals(index=Py_ssize_t)
cdef bint _are_counts(list items, Py_ssize_t number) except -1
cdef DatatypeHandle _datatype(object given)


@cython.final
cdef class BufferBlocks:
    cdef Buffer memory, buffer, whole
    cdef Span table, numbers
    cdef list separate
    cdef Py_ssize_t number
    cdef bint has_axes, equal

    cdef int clear(self) except -1
    cdef inline int64_t displacement(self, Py_ssize_t index) noexcept
    cdef inline int64_t count(self, Py_ssize_t index) noexcept
    cdef inline int64_t start(self, Py_ssize_t index) noexcept
    cdef inline int64_t size(self, Py_ssize_t index) noexcept
    cdef inline int element(self, Py_ssize_t index) noexcept
    cdef inline int layout(self, Py_ssize_t index) noexcept
    cdef inline int shape(self, Py_ssize_t index) noexcept
    cdef inline void describe(self, Py_ssize_t index, int layout, int64_t shape) noexcept
    @cython.locals(own=Buffer)
    cdef inline Buffer memory_of(self, Py_ssize_t index)
    cdef Buffer block(self, Py_ssize_t index)
    cdef int set_block(self, Py_ssize_t index, Buffer block) except -1
    cdef inline void set_row(self, Py_ssize_t index, int64_t start, int64_t size, int element) noexcept
    cdef inline int _resize(self, Py_ssize_t number) except -1
    @cython.locals(column=int)
    cdef int insert_empty(self) except -1
    @cython.locals(size=Py_ssize_t, index=Py_ssize_t)
    cdef int split(self, Buffer buffer, Py_ssize_t number) except -1
    cdef int read_equal(self, object spec, Py_ssize_t number, bint writable) except -1
    @cython.locals(length=Py_ssize_t, counts=object, displacements=object, datatype=DatatypeHandle)
    cdef int read_vector(self, object spec, Py_ssize_t number, bint writable) except -1
    @cython.locals(counts=object, displacements=object)
    cdef int read_mixed(self, object spec, Py_ssize_t number, bint writable) except -1
    @cython.locals(index=Py_ssize_t)
    cdef void _fill(self, int column, int64_t first, int64_t step) noexcept
    @cython.locals(index=Py_ssize_t, count=int64_t)
    cdef void _share_out(self, int64_t items) noexcept
    @cython.locals(index=Py_ssize_t, displacement=int64_t)
    cdef inline void _lay_end_to_end(self) noexcept
    @cython.locals(index=Py_ssize_t)
    cdef object _read_column(self, int column, object given)
    @cython.locals(index=Py_ssize_t, width=int, value=int64_t)
    cdef bint _read_array(self, int column, object array) except -1
    @cython.locals(whole=Buffer, own=DatatypeHandle)
    cdef DatatypeHandle _hold(self, object source, bint writable, bint typed)
    cdef DatatypeHandle _hold_rare(self, object source, bint writable)
    cdef int64_t _count_items(self, object source, DatatypeHandle datatype, bint writable) except -1
    @cython.locals(index=Py_ssize_t, step=int64_t, room=int64_t, end=int64_t, start=int64_t,
                   size=int64_t, in_order=bint, count=int64_t, datatype=object)
    cdef int _place_blocks(self, object source, bint writable, DatatypeHandle unit,
                           object datatypes) except -1
    cdef object _place_apart(self, Py_ssize_t index, int64_t start, int64_t step,
                             DatatypeHandle datatype, object source, bint writable)
    cdef Buffer _with_gaps(self, int64_t start, int64_t count, ItemLayout item_layout, bint writable)
    @cython.locals(index=Py_ssize_t, item_layout=ItemLayout)
    cdef object _check_apart(self, ItemLayout unit, object datatypes)
    @cython.locals(index=Py_ssize_t, end=int64_t)
    cdef bint _items_are_apart(self, ItemLayout item_layout) except -1


cdef int64_t _product(int64_t number, int64_t extent, int64_t limit) noexcept
cdef bint _is_own_type(DatatypeHandle datatype, DatatypeHandle own_type) except -1
@cython.locals(block=Buffer)
cdef Buffer _rare_block(object memory, Py_ssize_t index, object displacement, object step,
                        object count, DatatypeHandle datatype)
