/* Big-endian numbers, and strings as CPython stores them. encoding.py defines a string's width. */

#pragma once

#include <stdint.h>
#include <string.h>
#include <sys/mman.h>

#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
#define BIG_ENDIAN64(word) __builtin_bswap64(word)
#else
#define BIG_ENDIAN64(word) (word)
#endif

/* Writes 8 bytes, of which the first `width` (0 to 8) are the number. */
static inline void store_number(char *to, uint64_t number, int width) {
    uint64_t word = BIG_ENDIAN64(number << ((64 - 8 * width) & 63));
    memcpy(to, &word, 8);
}

/* Reads `width` (1 to 8) bytes, of the `room` that may be read. */
static inline uint64_t load_number(const char *from, int width, Py_ssize_t room) {
    uint64_t word = 0;
    if (width == 1 || room < 8) {
        while (width--) word = word << 8 | (uint8_t)*from++;
        return word;
    }
    memcpy(&word, from, 8);
    return BIG_ENDIAN64(word) >> (64 - 8 * width);
}

static inline int64_t as_int64(PyObject *value, int64_t otherwise) {
#if PY_VERSION_HEX < 0x030C0000
    if (Py_SIZE(value) == 1) return ((PyLongObject *)value)->ob_digit[0];
#endif
    int overflow;
    int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
    return overflow ? otherwise : number;
}

static inline int store_big_int(char *to, PyObject *value, Py_ssize_t nbytes) {
#if PY_VERSION_HEX < 0x030D0000
    return _PyLong_AsByteArray((PyLongObject *)value, (unsigned char *)to, nbytes, 0, 1);
#else
    return PyLong_AsNativeBytes(value, to, nbytes, Py_ASNATIVEBYTES_BIG_ENDIAN) < 0 ? -1 : 0;
#endif
}

static inline PyObject *load_big_int(const char *from, Py_ssize_t nbytes) {
#if PY_VERSION_HEX < 0x030D0000
    return _PyLong_FromByteArray((const unsigned char *)from, nbytes, 0, 1);
#else
    return PyLong_FromNativeBytes(from, nbytes, Py_ASNATIVEBYTES_BIG_ENDIAN);
#endif
}

static inline Py_ssize_t bit_length(PyObject *value) {
    return _PyLong_NumBits(value);
}

static inline PyObject *interned(PyObject *value) {
    Py_INCREF(value);
    if (PyUnicode_CheckExact(value)) PyUnicode_InternInPlace(&value);
    return value;
}

/* One reference is its container's, and one is the variable of the loop over that container. */
static inline int may_recur(PyObject *value) { return Py_REFCNT(value) > 2; }

static inline int string_width(PyObject *text) {
#if PY_VERSION_HEX < 0x030C0000
    if (PyUnicode_READY(text) < 0) return -1;
#endif
    return PyUnicode_IS_ASCII(text) ? 0 : PyUnicode_KIND(text);
}

/* The bitwise OR of the characters, or UINT32_MAX if one is outside Unicode. */
static inline uint32_t character_bits(const char *data, Py_ssize_t nbytes, int width) {
    uint64_t bits = 0, words[4];
    Py_ssize_t at = 0;
    if (width == 4) {
        for (; at < nbytes; at += 4) {
            uint32_t character = *(const uint32_t *)(data + at);
            bits |= character > 0x10FFFF ? UINT32_MAX : character;
        }
        return bits;
    }
    for (; at + 32 <= nbytes; at += 32) {
        memcpy(words, data + at, 32);
        bits |= words[0] | words[1] | words[2] | words[3];
    }
    for (; at < nbytes; at += width == 2 ? 2 : 1)
        bits |= width == 2 ? *(const uint16_t *)(data + at) : (uint8_t)data[at];
    bits |= bits >> 32;
    bits |= bits >> 16;
    return width == 2 ? bits & 0xFFFF : (bits | bits >> 8) & 0xFF;
}

/* Copies, and says whether all that it copied is ASCII. */
static inline int copy_ascii(char *to, const char *from, Py_ssize_t nbytes) {
    typedef uint64_t Pair __attribute__((vector_size(16)));
    Pair first, second, all = {0, 0};
    Py_ssize_t at = 0;
    for (; at + 32 <= nbytes; at += 32) {
        memcpy(&first, from + at, 16);
        memcpy(&second, from + at + 16, 16);
        memcpy(to + at, &first, 16);
        memcpy(to + at + 16, &second, 16);
        all |= first | second;
    }
    uint64_t bits = all[0] | all[1];
    for (uint32_t word; at + 4 <= nbytes; at += 4) {
        memcpy(&word, from + at, 4);
        memcpy(to + at, &word, 4);
        bits |= word;
    }
    for (; at < nbytes; at++) bits |= (uint8_t)(to[at] = from[at]);
    return !(bits & 0x8080808080808080);
}

/* As numpy does for its arrays. Page faults would take longer than the copy that causes them. */
static inline void prefer_huge_pages(char *data, size_t nbytes) {
#ifdef MADV_HUGEPAGE
    size_t skipped = -(uintptr_t)data & 4095;
    if (nbytes >= 4 << 20) madvise(data + skipped, nbytes - skipped, MADV_HUGEPAGE);
#endif
}
