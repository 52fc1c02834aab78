"""`Span` on pointers. ``memory.py`` documents the methods. Every access is checked for bounds."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport (PyBUF_FULL_RO, PyBuffer_FillInfo, PyBuffer_IsContiguous,
                             PyBuffer_Release, PyObject_CheckBuffer, PyObject_GetBuffer)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.memoryview cimport PyMemoryView_FromObject, PyMemoryView_GET_BUFFER
from cpython.number cimport PyNumber_Index
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

cnp.import_array()

cdef extern from "reduce.h":
    int reduce(int kernel, char* out, const char* left, const char* right, size_t nbytes)
    void widen_halves(bint bfloat, char* to, const char* source, size_t count)
    void narrow_halves(bint bfloat, char* to, const char* source, size_t count)
    int kernel_number(int operation, int kind, int itemsize, bint index_signed, int index_size)

cdef extern from "strided.h":
    void copy_bytes(char*, const char*, size_t)
    void copy_blocks(char*, Py_ssize_t, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t)
    void copy_blocks_reversed(char*, Py_ssize_t, const char*, Py_ssize_t, Py_ssize_t, Py_ssize_t)
    Py_ssize_t copy_runs(char*, size_t, char*, size_t, const char*, Py_ssize_t, bint)
    Py_ssize_t last_block(Py_ssize_t first, Py_ssize_t stride, Py_ssize_t count)

cdef extern from *:
    """
    #define is_numpy_scalar(value) PyArray_IsScalar(value, Generic)
    #define is_numpy_integer(value) \
        (PyArray_IsScalar(value, Integer) && !PyArray_IsScalar(value, Timedelta))
    """
    bint is_numpy_scalar(object value)
    bint is_numpy_integer(object value)

cdef enum:
    _NOT_AN_ARRAY, _C_ORDER, _FORTRAN_ORDER, _STRIDED
    _RAW_BYTES = 24

NOT_AN_ARRAY, C_ORDER, FORTRAN_ORDER, STRIDED = range(4)
RAW_BYTES = _RAW_BYTES

cdef char nothing = 0
cdef list dropped_owners = None
cdef signed char[256] number_of_format = [-1] * 256
for code, number in zip(b"Bc?bhHiIlLqQfd", [_RAW_BYTES, _RAW_BYTES, 0, 1, *range(3, 13)]):
    number_of_format[code] = number


@cython.final
@cython.no_gc
cdef class Export:
    """Holds an object's buffer, so that it can't be resized. It costs less than a memoryview."""

    cdef Py_buffer view

    def __dealloc__(self):
        PyBuffer_Release(&self.view)


def collect_dropped_owners(list owners):
    global dropped_owners
    dropped_owners = owners


cdef inline void note_drop(Span span) noexcept:
    if dropped_owners is not None and span.owner is not None:
        owner = span.owner
        if type(owner) is Export and (<Export>owner).view.obj is not None:
            owner = (<Export>owner).view.obj
        dropped_owners.append(owner)


@cython.no_gc
cdef class Span:
    def __cinit__(self):
        self.data = &nothing

    def __dealloc__(self):
        note_drop(self)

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
        note_drop(self)
        self.data = &nothing
        self.nbytes = 0
        self.owner = None

    cpdef object hold(self, object owner):
        cdef Py_buffer* view
        note_drop(self)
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

    cpdef int hold_numbers(self, object source) except -2:
        if not cnp.PyArray_Check(source):
            return -1
        cdef int axis, number = cnp.PyArray_TYPE(<cnp.ndarray>source)
        if not (cnp.PyTypeNum_ISNUMBER(number) and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>source)
                and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>source)):
            return -1
        cdef Py_ssize_t nbytes = cnp.PyArray_ITEMSIZE(<cnp.ndarray>source)
        for axis in range(cnp.PyArray_NDIM(<cnp.ndarray>source)):
            nbytes *= cnp.PyArray_DIM(<cnp.ndarray>source, axis)
        self.owner = source
        self.nbytes = nbytes
        self.data = cnp.PyArray_BYTES(<cnp.ndarray>source) if nbytes else &nothing
        self.readonly = not cnp.PyArray_ISWRITEABLE(<cnp.ndarray>source)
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

    cpdef int hold_buffer(self, object source) except -2:
        cdef Py_buffer* view
        if source is None or type(source) is bytes:
            Span.hold(self, b"" if source is None else source)
            return _RAW_BYTES
        if not PyObject_CheckBuffer(source) or is_numpy_scalar(source):
            return -1
        try:
            if type(source) is memoryview:  # an export would make the caller's release() fail
                owner = PyMemoryView_FromObject(source)
                view = PyMemoryView_GET_BUFFER(owner)
            else:
                owner = Export.__new__(Export)
                view = &(<Export>owner).view
                PyObject_GetBuffer(source, view, PyBUF_FULL_RO)
        except (TypeError, ValueError, BufferError):
            return -1
        cdef const char* code = view.format
        if code == NULL:
            code = b"B"
        cdef int number = number_of_format[<unsigned char>code[0]]
        if number < 0 or code[1] or view.ndim != 1 or not PyBuffer_IsContiguous(view, b"C"):
            return -1
        self.data = <char*>view.buf if view.len else &nothing
        self.nbytes = view.len
        self.readonly = view.readonly
        self.owner = owner
        return number

    cpdef object allocate(self, Py_ssize_t nbytes):
        cdef cnp.npy_intp length = nbytes
        note_drop(self)
        if 0 <= nbytes < 1 << 20:
            # One allocation. Only this span and its parts ever see the object, so they may write.
            self.owner = PyBytes_FromStringAndSize(NULL, nbytes)
            self.data = PyBytes_AS_STRING(self.owner)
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
        note_drop(self)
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
        cdef char* to = self.writable_at(offset, nbytes)
        cdef const char* origin = source.at(source_offset, nbytes)
        if to != origin:
            copy_bytes(to, origin, nbytes)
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

    cpdef Py_ssize_t copy_runs(self, Py_ssize_t origin, Span packed, Py_ssize_t base, Span table,
                               Py_ssize_t first, Py_ssize_t stop, bint unpack) except -1:
        if first >= stop:
            return stop
        cdef const char* rows = table.at(16 * first, 16 * (stop - first + 1))
        cdef Py_ssize_t start = Span.word(table, 16 * first + 8)
        cdef Py_ssize_t nbytes = Span.word(table, 16 * stop + 8) - start
        cdef char* stream = packed.at(base + start, nbytes)
        (self if unpack else packed).writable_at(0, 1)
        cdef Py_ssize_t done = copy_runs(self.at(origin, 0), self.nbytes - origin, stream, nbytes,
                                         rows, stop - first, unpack)
        if done < 0:
            raise IndexError(f"a run is outside a span of {self.nbytes} or of {packed.nbytes}")
        return first + done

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
        cdef char* out = self.writable_at(offset, nbytes)
        cdef const char* first = left.at(left_offset, nbytes)
        cdef const char* second = right.at(right_offset, nbytes)
        cdef bytes first_copy = None, second_copy = None
        if kernel < 0:
            return False
        if partly_overlap(out, first, nbytes):
            first = first_copy = PyBytes_FromStringAndSize(first, nbytes)
        if partly_overlap(out, second, nbytes):
            second = second_copy = PyBytes_FromStringAndSize(second, nbytes)
        return reduce(kernel, out, first, second, nbytes)

    cpdef int convert(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                      Py_ssize_t count, bint bfloat, bint widen) except -1:
        source.at(source_offset, count)  # so the products below can't overflow
        if widen:
            widen_halves(bfloat, self.writable_at(offset, 4 * count),
                         source.at(source_offset, 2 * count), count)
        else:
            narrow_halves(bfloat, self.writable_at(offset, 2 * count),
                          source.at(source_offset, 4 * count), count)
        return 0


cdef inline bint partly_overlap(const char* one, const char* other, size_t nbytes) noexcept:
    return one != other and <size_t>one < <size_t>other + nbytes and (
        <size_t>other < <size_t>one + nbytes)


cdef class Words(Span):
    def __cinit__(self):
        self.data = <char*>&self.w0
        self.nbytes = 7 * sizeof(int64_t)


# In the order of the operations in reduce.h.
OPERATIONS = """add multiply maximum minimum logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor maxloc minloc""".split()


def find_kernel(name, kind, itemsize, index=None):
    if name not in OPERATIONS or itemsize > 32 or (index is not None and index.kind not in "iu"):
        return -1
    return kernel_number(OPERATIONS.index(name), ord(kind), itemsize,
                         index is not None and index.kind == "i",
                         0 if index is None else index.itemsize)


cpdef int order_of(object source) noexcept:
    if not cnp.PyArray_Check(source):
        return _NOT_AN_ARRAY
    if cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>source):
        return _C_ORDER
    return _FORTRAN_ORDER if cnp.PyArray_IS_F_CONTIGUOUS(<cnp.ndarray>source) else _STRIDED


cpdef int number_of(object array) except -2:
    cdef int number = cnp.PyArray_TYPE(<cnp.ndarray?>array)
    if cnp.PyTypeNum_ISNUMBER(number) and cnp.PyArray_ISNOTSWAPPED(<cnp.ndarray>array):
        return number
    return -1


cpdef object dtype_of(object array):
    return <object>cnp.PyArray_DESCR(<cnp.ndarray?>array)


cpdef int ndim_of(object array) except -1:
    return cnp.PyArray_NDIM(<cnp.ndarray?>array)


cpdef Py_ssize_t length_along(object array, int axis) except -1:
    if not 0 <= axis < ndim_of(array):
        raise IndexError(axis)
    return cnp.PyArray_DIM(<cnp.ndarray>array, axis)


cpdef Py_ssize_t stride_along(object array, int axis) except? -1:
    if not 0 <= axis < ndim_of(array):
        raise IndexError(axis)
    return cnp.PyArray_STRIDE(<cnp.ndarray>array, axis)


cpdef int64_t shape_code(object array) except? -1:
    # This is CPython's hash of a tuple (xxHash), so a compiled and an uncompiled rank agree.
    cdef uint64_t code = 2870177450012600261ULL
    cdef int axis, ndim = ndim_of(array)
    if ndim <= 1:
        return 0
    for axis in range(ndim):
        code += <uint64_t>cnp.PyArray_DIM(<cnp.ndarray>array, axis) * 14029467366897019727ULL
        code = (code << 31 | code >> 33) * 11400714785074694791ULL
    code += <uint64_t>ndim ^ 2870177450012600261ULL ^ 3527539ULL
    return <int64_t>(code | 1)


cpdef Py_ssize_t count_of(object value) except -2:
    cdef int overflow = 0
    if type(value) is not int:
        if not is_numpy_integer(value):
            return -1
        value = PyNumber_Index(value)
    cdef long long number = PyLong_AsLongLongAndOverflow(value, &overflow)
    return number if 0 <= number < 1LL << 62 else -1
