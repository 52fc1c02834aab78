cimport cython
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from aiompi.leaf.memory cimport Span

cdef extern from "encoding.h":
    void store_number(char* to, uint64_t number, int width)
    uint64_t load_number(const char* origin, int width, Py_ssize_t room)
    int64_t as_int64(object value, int64_t otherwise)
    Py_ssize_t bit_length(object value) except -1
    object interned(object value)
    bint may_recur(object value)
    int string_width(object text) except -1



@cython.final
cdef class Output:
    cdef object owner
    cdef char* data
    cdef Py_ssize_t capacity
    cdef readonly Py_ssize_t length

    cdef inline int put(self, int code, int64_t number, int width) except -1:
        if self.capacity - self.length < 9:
            self.grow(9)
        cdef char* to = self.data + self.length
        self.length += 1 + width
        to[0] = <char>code
        store_number(to + 1, number, width)
        return 0

    cdef inline int put_float(self, int code, double number) except -1:
        cdef int64_t bits
        memcpy(&bits, &number, 8)
        return self.put(code, bits, 8)

    cdef int grow(self, Py_ssize_t nbytes) except -1
    cdef int copy(self, const char* origin, Py_ssize_t nbytes) except -1
    cpdef int put_span(self, Span span) except -1
    cpdef int put_string(self, object string) except -1
    cpdef int put_big_int(self, object value, Py_ssize_t nbytes) except -1
    cpdef int move_to(self, Span span) except -1
    cpdef void clear(self) noexcept


@cython.final
cdef class Input:
    cdef object owner
    cdef const char* data
    cdef readonly Py_ssize_t remaining

    cdef inline const char* advance(self, Py_ssize_t nbytes) except NULL:
        if <size_t>nbytes > <size_t>self.remaining:
            self.refuse()
        self.data += nbytes
        self.remaining -= nbytes
        return self.data - nbytes

    cdef inline uint64_t unsigned(self, int width) except? 0xFFFFFFFFFFFFFFFFULL:
        cdef Py_ssize_t room = self.remaining
        cdef const char* origin = self.data
        if width > room:
            return self.refuse()
        self.data, self.remaining = origin + width, room - width
        return load_number(origin, width, room)

    cdef inline int64_t signed(self, int width) except? -1:
        return <int64_t>(self.unsigned(width) << (64 - 8 * width)) >> (64 - 8 * width)

    cdef inline double take_float(self) except? -1:
        cdef uint64_t bits = self.unsigned(8)
        cdef double number
        memcpy(&number, &bits, 8)
        return number

    cdef inline int peek(self, int width) noexcept:
        return <int>load_number(self.data, width, self.remaining) if width <= self.remaining else -1

    cdef int refuse(self) except -1
    cpdef void open(self, Span span) noexcept
    cpdef void close(self) noexcept
    cpdef object take_bytes(self, Py_ssize_t nbytes)
    cpdef object take_bytearray(self, Py_ssize_t nbytes)
    cpdef object take_big_int(self, Py_ssize_t nbytes)
    cpdef object take_utf8(self, Py_ssize_t nbytes)
    cpdef object take_text(self, Py_ssize_t nbytes, int width)


cdef struct MemoSlot:
    PyObject* key
    Py_ssize_t number  # its complement, while the object is unfinished


@cython.final
cdef class Memo:
    cdef MemoSlot* slots
    cdef size_t mask
    cdef Py_ssize_t count, numbered
    cdef MemoSlot first_slots[32]

    cdef inline MemoSlot* slot_of(self, PyObject* key) noexcept:
        cdef size_t index = <size_t>key >> 4 & self.mask, step = 0
        while self.slots[index].key != key and self.slots[index].key != NULL:
            step += 1
            index = (index + step) & self.mask
        return &self.slots[index]

    cdef inline Py_ssize_t visit(self, object value, bint finished) except -3:
        cdef MemoSlot* slot = self.slot_of(<PyObject*>value)
        if slot.key != NULL:
            return slot.number if slot.number >= 0 else -2
        Py_INCREF(value)
        slot.key, slot.number = <PyObject*>value, self.numbered if finished else ~self.numbered
        self.numbered += 1
        self.count += 1
        if <size_t>(2 * self.count) > self.mask:
            self.grow()
        return -1

    cdef int grow(self) except -1
    cpdef int forbid(self, object value) except -1
    cpdef void finish(self, object value) noexcept
    cpdef void clear(self) noexcept


cpdef Span span_of_text(str text)


cdef inline int first_byte(Span span) noexcept:
    return <unsigned char>span.data[0] if span.nbytes else -1
