"""Byte streams on pointers. ``encoding.py`` documents them. Every access is checked for bounds."""

cimport cython
from cpython.bytearray cimport (
    PyByteArray_AS_STRING, PyByteArray_FromStringAndSize, PyByteArray_Resize
)
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport Py_XDECREF

cdef extern from "Python.h":
    object PyUnicode_New(Py_ssize_t length, Py_UCS4 largest)
    object PyUnicode_DecodeUTF8(const char* data, Py_ssize_t nbytes, const char* errors)
    void* PyUnicode_DATA(object text)
    int PyUnicode_KIND(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)

cdef extern from "encoding.h":
    int store_big_int(char* to, object value, Py_ssize_t nbytes) except -1
    object load_big_int(const char* origin, Py_ssize_t nbytes)
    uint32_t character_bits(const char* data, Py_ssize_t nbytes, int width)
    bint copy_ascii(char* to, const char* origin, Py_ssize_t nbytes)
    void prefer_huge_pages(char* data, size_t nbytes)

cdef enum:
    FIRST_CAPACITY = 4096
    KEPT_CAPACITY = 16384
    FIRST_SLOTS = 32

NEW, UNFINISHED = -1, -2


@cython.final
@cython.no_gc
cdef class Output:
    cdef int grow(self, Py_ssize_t nbytes) except -1:
        cdef Py_ssize_t capacity = max(2 * self.capacity, self.length + nbytes + FIRST_CAPACITY)
        if self.owner is None:
            self.owner = PyByteArray_FromStringAndSize(NULL, capacity)
        else:
            PyByteArray_Resize(self.owner, capacity)
        self.data, self.capacity = PyByteArray_AS_STRING(self.owner), capacity
        return 0

    cdef int copy(self, const char* origin, Py_ssize_t nbytes) except -1:
        if self.capacity - self.length <= nbytes:
            self.grow(nbytes)
        memcpy(self.data + self.length, origin, nbytes)
        self.length += nbytes
        return 0

    cpdef int put_span(self, Span span) except -1:
        return self.copy(span.data, span.nbytes)

    cpdef int put_string(self, object string) except -1:
        if type(string) is bytes:
            return self.copy(PyBytes_AS_STRING(string), PyBytes_GET_SIZE(string))
        if type(string) is bytearray:
            return self.copy(PyByteArray_AS_STRING(string), len(<bytearray>string))
        cdef int width = string_width(<str?>string)
        return self.copy(<char*>PyUnicode_DATA(string), PyUnicode_GET_LENGTH(string) * (width or 1))

    cpdef int put_big_int(self, object value, Py_ssize_t nbytes) except -1:
        if self.capacity - self.length <= nbytes:
            self.grow(nbytes)
        store_big_int(self.data + self.length, value, nbytes)
        self.length += nbytes
        return 0

    cpdef int move_to(self, Span span) except -1:
        if self.capacity <= KEPT_CAPACITY:
            span.owner = PyBytes_FromStringAndSize(self.data, self.length)
            span.data = PyBytes_AS_STRING(span.owner)
        else:
            span.owner, span.data = self.owner, self.data
        span.nbytes, span.readonly = self.length, True
        self.clear()
        return 0

    cpdef void clear(self) noexcept:
        self.length = 0
        if self.capacity > KEPT_CAPACITY:
            self.capacity = 0
            self.owner = None


@cython.final
@cython.no_gc
cdef class Input:
    cdef int refuse(self) except -1:
        raise ValueError("it ends in the middle of a value")

    cpdef void open(self, Span span) noexcept:
        self.owner = span if span.owner is None else span.owner
        self.data, self.remaining = span.data, span.nbytes

    cpdef void close(self) noexcept:
        self.remaining = 0
        self.owner = None

    cpdef object take_bytes(self, Py_ssize_t nbytes):
        return PyBytes_FromStringAndSize(self.advance(nbytes), nbytes)

    cpdef object take_bytearray(self, Py_ssize_t nbytes):
        return PyByteArray_FromStringAndSize(<char*>self.advance(nbytes), nbytes)

    cpdef object take_big_int(self, Py_ssize_t nbytes):
        return load_big_int(self.advance(nbytes), nbytes)

    cpdef object take_utf8(self, Py_ssize_t nbytes):
        cdef const char* origin = self.advance(nbytes)
        if nbytes > 1:  # CPython has the shorter ones ready
            text = PyUnicode_New(nbytes, 0x7F)
            if copy_ascii(<char*>PyUnicode_DATA(text), origin, nbytes):
                return text
        return PyUnicode_DecodeUTF8(origin, nbytes, "surrogatepass")

    cpdef object take_text(self, Py_ssize_t nbytes, int width):
        cdef const char* origin = self.advance(nbytes)
        text = new_text(nbytes, width)
        cdef char* data = <char*>PyUnicode_DATA(text)
        memcpy(data, origin, nbytes)
        check_width(character_bits(data, nbytes, width), width)
        return text


cdef object new_text(Py_ssize_t nbytes, int width):
    if width not in (0, 1, 2, 4) or (width > 1 and nbytes & (width - 1)):
        raise ValueError(f"a string of {nbytes} bytes can't have width {width}")
    largest = 0x7F if width == 0 else 0xFF if width == 1 else 0xFFFF if width == 2 else 0x10FFFF
    return PyUnicode_New(nbytes >> (width >> 1), <Py_UCS4>largest)


cdef int check_width(uint32_t bits, int width) except -1:
    """CPython relies on each string being stored in the least width that fits."""
    cdef int least = 0 if bits < 0x80 else 1 if bits < 0x100 else 2 if bits < 0x10000 else 4
    if width != least or bits >> 21:
        raise ValueError(f"a string's characters do not have width {width}")
    return 0


@cython.final
cdef class StringBuilder:
    cdef object string
    cdef char* data
    cdef Py_ssize_t remaining
    cdef int width
    cdef uint32_t bits

    def __cinit__(self, Py_ssize_t nbytes, width):
        if width is None:
            self.string = PyBytes_FromStringAndSize(NULL, nbytes)
            self.data, self.width = PyBytes_AS_STRING(self.string), -1
        else:
            self.string = new_text(nbytes, width)
            self.data, self.width = <char*>PyUnicode_DATA(self.string), width
        self.remaining = nbytes
        prefer_huge_pages(self.data, nbytes)

    def write(self, memory):
        cdef Span piece = Span(memory)
        if piece.nbytes > self.remaining or (self.width > 1 and piece.nbytes % self.width):
            raise ValueError(f"{piece.nbytes} bytes do not fit the string")
        memcpy(self.data, piece.data, piece.nbytes)
        if self.width >= 0:
            self.bits |= character_bits(self.data, piece.nbytes, self.width)
        self.data += piece.nbytes
        self.remaining -= piece.nbytes

    def finish(self):
        if self.remaining:
            raise ValueError(f"the string lacks {self.remaining} bytes")
        if self.width >= 0:
            check_width(self.bits, self.width)
        return self.string


cpdef Span span_of_text(str text):
    cdef int width = string_width(text)
    cdef Span span = Span.__new__(Span)
    span.owner, span.data, span.readonly = text, <char*>PyUnicode_DATA(text), True
    span.nbytes = len(text) * (width or 1)
    return span


@cython.final
cdef class Memo:
    """A hash table of addresses, at most half full."""

    def __cinit__(self):
        self.slots, self.mask = self.first_slots, FIRST_SLOTS - 1

    def __dealloc__(self):
        self.clear()

    cdef int grow(self) except -1:
        cdef size_t index, size = self.mask + 1
        cdef MemoSlot* old = self.slots
        cdef MemoSlot* slots = <MemoSlot*>PyMem_Calloc(4 * size, sizeof(MemoSlot))
        if slots == NULL:
            raise MemoryError
        self.slots, self.mask = slots, 4 * size - 1
        for index in range(size):
            if old[index].key != NULL:
                self.slot_of(old[index].key)[0] = old[index]
                old[index].key = NULL
        if old != self.first_slots:
            PyMem_Free(old)
        return 0

    cpdef int forbid(self, object value) except -1:
        if self.visit(value, False) == -1:
            self.numbered -= 1
        return 0

    cpdef void finish(self, object value) noexcept:
        cdef MemoSlot* slot = self.slot_of(<PyObject*>value)
        if slot.key != NULL and slot.number < 0:
            slot.number = ~slot.number

    cpdef void clear(self) noexcept:
        cdef MemoSlot* slot = self.slots
        self.numbered = 0
        while self.count:
            if slot.key != NULL:
                self.count -= 1
                Py_XDECREF(slot.key)
                slot.key = NULL
            slot += 1
        if self.slots != self.first_slots:
            PyMem_Free(self.slots)
            self.slots, self.mask = self.first_slots, FIRST_SLOTS - 1
