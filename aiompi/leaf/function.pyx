"""Calls C function pointers directly. ``function.py`` documents it."""

from cpython.long cimport PyLong_AsUnsignedLongLongMask
from libc.stdint cimport uint64_t

cdef extern from *:
    """
    #define W uint64_t
    static Py_ssize_t call_words(size_t f, const W *a) {
        return ((Py_ssize_t (*)(W, W, W, W, W, W, W, W, W))f)(
            a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8]);
    }
    #undef W
    """
    # On every 64-bit ABI of Linux, a function ignores arguments after its own.
    Py_ssize_t call_words(size_t address, const uint64_t* words)


cpdef size_t address_of(Span memory) noexcept:
    return <size_t>memory.data


cdef class word_function:
    cdef size_t address
    cdef Py_ssize_t count
    cdef bint returns_int

    def __cinit__(self, size_t address, Py_ssize_t count, bint returns_int):
        if not 1 <= count <= 9:
            raise ValueError(f"can't call a function of {count} arguments")
        self.address, self.count, self.returns_int = address, count, returns_int

    def __call__(self, *arguments):
        cdef uint64_t[9] words = [0, 0, 0, 0, 0, 0, 0, 0, 0]
        cdef Py_ssize_t index, result
        if len(arguments) != self.count:
            raise TypeError(f"this function takes {self.count} arguments ({len(arguments)} given)")
        for index in range(self.count):
            words[index] = PyLong_AsUnsignedLongLongMask(arguments[index])
        result = call_words(self.address, words)
        return <int>result if self.returns_int else result
