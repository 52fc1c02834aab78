"""`Span` on pointers. ``memory.py`` documents the methods. Every access is checked for bounds."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo, PyBuffer_IsContiguous
from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_FromStringAndSize
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from libc.string cimport memcpy, memmove

cnp.import_array()

cdef extern from "reduce.h":
    int reduce_small(int kernel, char* out, const char* left, const char* right, size_t nbytes)

cdef extern from "strided.h":
    void copy_blocks(char*, Py_ssize_t, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t)
    void copy_blocks_reversed(char*, Py_ssize_t, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t)
    Py_ssize_t last_block(Py_ssize_t first, Py_ssize_t stride, Py_ssize_t count)

cdef char nothing = 0


@cython.no_gc
cdef class Span:
    def __cinit__(self):
        self.data = &nothing

    def __init__(self, owner=None):
        if owner is not None:
            self.hold(owner)

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, self.readonly, flags)

    cdef int refuse(self, Py_ssize_t offset, Py_ssize_t nbytes) except -1:
        if offset < 0 or nbytes < 0 or nbytes > self.nbytes - offset:
            raise IndexError(f"{nbytes} bytes at {offset} are outside a span of {self.nbytes}")
        raise TypeError("cannot modify read-only memory")

    cpdef void release(self) noexcept:
        self.data = &nothing
        self.nbytes = 0
        self.owner = None

    cpdef object hold(self, object owner):
        cdef Py_buffer* view
        if type(owner) is bytes:
            self.data = PyBytes_AS_STRING(owner)
            self.nbytes = PyBytes_GET_SIZE(owner)
            self.readonly = True
        else:
            # The memoryview holds the export, so that a bytearray can't be resized under us.
            owner = PyMemoryView_FromObject(owner)
            view = PyMemoryView_GET_BUFFER(owner)
            if view.len and not PyBuffer_IsContiguous(view, b"C"):
                raise TypeError("a span needs C-contiguous memory")
            self.data = <char*>view.buf if view.len else &nothing
            self.nbytes = view.len
            self.readonly = view.readonly
        self.owner = owner

    cpdef int hold_numbers(self, object array) except -2:
        cdef cnp.ndarray numbers = <cnp.ndarray?>array
        cdef int number = cnp.PyArray_TYPE(numbers)
        if not (cnp.PyArray_NDIM(numbers) <= 1 and cnp.PyTypeNum_ISNUMBER(number)
                and cnp.PyArray_IS_C_CONTIGUOUS(numbers) and cnp.PyArray_ISNOTSWAPPED(numbers)):
            return -1
        self.owner = array
        self.nbytes = cnp.PyArray_ITEMSIZE(numbers)
        if cnp.PyArray_NDIM(numbers):
            self.nbytes *= cnp.PyArray_DIM(numbers, 0)
        self.data = cnp.PyArray_BYTES(numbers) if self.nbytes else &nothing
        self.readonly = not cnp.PyArray_ISWRITEABLE(numbers)
        return number

    cpdef int hold_block(self, object array) except -2:
        cdef cnp.ndarray numbers = <cnp.ndarray?>array
        cdef int number = cnp.PyArray_TYPE(numbers)
        if not (cnp.PyTypeNum_ISNUMBER(number) and cnp.PyArray_IS_C_CONTIGUOUS(numbers)
                and cnp.PyArray_ISNOTSWAPPED(numbers)):
            return -1
        Span.hold_extent(self, array)
        return number

    cpdef Py_ssize_t hold_extent(self, object array) except -1:
        cdef cnp.ndarray items = <cnp.ndarray?>array
        cdef Py_ssize_t below = 0, above = cnp.PyArray_ITEMSIZE(items), stride
        cdef int axis
        if cnp.PyArray_SIZE(items) == 0:
            above = 0
        for axis in range(cnp.PyArray_NDIM(items) if above else 0):
            stride = cnp.PyArray_STRIDE(items, axis)
            if stride < 0:
                below -= stride * (cnp.PyArray_DIM(items, axis) - 1)
            else:
                above += stride * (cnp.PyArray_DIM(items, axis) - 1)
        self.owner = array
        self.nbytes = below + above
        self.data = cnp.PyArray_BYTES(items) - below if above else &nothing
        self.readonly = not cnp.PyArray_ISWRITEABLE(items)
        return below

    cpdef object allocate(self, Py_ssize_t nbytes):
        cdef cnp.npy_intp length = nbytes
        if 0 <= nbytes < 1 << 20:
            self.owner = PyByteArray_FromStringAndSize(NULL, nbytes)
            self.data = PyByteArray_AS_STRING(self.owner)
        else:
            # numpy asks for huge pages, which spares most page faults.
            self.owner = cnp.PyArray_EMPTY(1, &length, cnp.NPY_UINT8, 0)
            self.data = cnp.PyArray_BYTES(self.owner)
        self.nbytes = nbytes
        self.readonly = False

    cpdef void freeze(self) noexcept:
        self.readonly = True

    cpdef object narrow(self, Span source, Py_ssize_t offset, Py_ssize_t nbytes):
        self.data = source.at(offset, nbytes)
        self.owner = source if isinstance(source, Words) else source.owner
        self.nbytes = nbytes
        self.readonly = source.readonly

    cpdef object view(self, Py_ssize_t offset, Py_ssize_t nbytes):
        # A span of its own keeps the view valid when this one moves on to other memory.
        cdef Span part = Span.__new__(Span)
        Span.narrow(part, self, offset, nbytes)
        return PyMemoryView_FromObject(part)

    cpdef bytes read(self, Py_ssize_t offset, Py_ssize_t nbytes):
        return PyBytes_FromStringAndSize(self.at(offset, nbytes), nbytes)

    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1:
        memmove(self.writable_at(offset, nbytes), source.at(source_offset, nbytes), nbytes)
        return 0

    cpdef int write_blocks(self, Py_ssize_t offset, Py_ssize_t stride, Span source,
                           Py_ssize_t source_offset, Py_ssize_t source_stride, Py_ssize_t count,
                           Py_ssize_t width, bint reverse) except -1:
        if count <= 0:
            return 0
        cdef char* to = self.writable_at(offset, width)
        cdef char* origin = source.at(source_offset, width)
        self.at(last_block(offset, stride, count), width)
        source.at(last_block(source_offset, source_stride, count), width)
        if reverse:
            copy_blocks_reversed(to, stride, origin, source_stride, count, width)
        else:
            copy_blocks(to, stride, origin, source_stride, count, width)
        return 0

    cpdef int64_t word(self, Py_ssize_t offset) except? -1:
        cdef int64_t value
        memcpy(&value, self.at(offset, 8), 8)
        return value

    cpdef int set_word(self, Py_ssize_t offset, int64_t value) except -1:
        memcpy(self.writable_at(offset, 8), &value, 8)
        return 0

    cpdef bint overlaps(self, Span other):
        return (self.nbytes > 0 and other.nbytes > 0
                and <size_t>self.data < <size_t>other.data + other.nbytes
                and <size_t>other.data < <size_t>self.data + self.nbytes)

    cpdef bint combine(self, Py_ssize_t offset, Span left, Py_ssize_t left_offset, Span right,
                       Py_ssize_t right_offset, Py_ssize_t nbytes, int kernel) except -1:
        return reduce_small(kernel, self.writable_at(offset, nbytes),
                            left.at(left_offset, nbytes), right.at(right_offset, nbytes), nbytes)


cdef class Words(Span):
    def __cinit__(self):
        self.data = <char*>&self.w0
        self.nbytes = 7 * sizeof(int64_t)


# In the order of the cases in reduce.h.
KERNELS = [
    ("add", "i", 4), ("add", "i", 8), ("add", "f", 4), ("add", "f", 8),
    ("maximum", "i", 4), ("maximum", "i", 8), ("maximum", "f", 4), ("maximum", "f", 8),
    ("minimum", "i", 4), ("minimum", "i", 8), ("minimum", "f", 4), ("minimum", "f", 8),
]


def find_kernel(ufunc_name, kind, itemsize):
    key = (ufunc_name, kind, itemsize)
    return KERNELS.index(key) if key in KERNELS else -1
