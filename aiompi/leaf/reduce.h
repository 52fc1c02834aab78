/* The predefined reductions, on operands at any alignment. `out` may be either operand, but may not
 * overlap one in part. As in numpy, integers wrap, and NaN and NaT win a comparison. */
#include <stdint.h>
#include <string.h>

#include "strided.h"

enum { ADD, MULTIPLY, MAXIMUM, MINIMUM, LAND, LOR, LXOR, BAND, BOR, BXOR, MAXLOC, MINLOC, OPERATIONS };
enum {
    I1, I2, I4, I8, U1, U2, U4, U8, BOOLEAN, F2, BFLOAT, F4, F8, LONG_REAL, C4, C8, C16, LONG_COMPLEX,
    TIME, TYPES
};

/* Every rank must round alike, so a product and a sum are never fused. */
#ifdef __clang__
#pragma STDC FP_CONTRACT OFF
#define VECTORIZED
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define VECTORIZED __attribute__((optimize("tree-vectorize", "vect-cost-model=dynamic", \
                                           "fp-contract=off", "no-trapping-math")))
#define INDEPENDENT _Pragma("GCC ivdep")
#endif

/* On x86-64 each loop is built twice, and the processor's features choose between the two. */
#ifdef __x86_64__
#define HAS_AVX2 __builtin_cpu_supports("avx2")
#define AVX2 __attribute__((target("avx2")))
#else
#define HAS_AVX2 0
#define AVX2
#endif
#define INLINE static inline __attribute__((always_inline)) VECTORIZED

#define UNALIGNED(name, type) typedef type name __attribute__((aligned(1), may_alias))
UNALIGNED(any_i1, int8_t); UNALIGNED(any_i2, int16_t); UNALIGNED(any_i4, int32_t);
UNALIGNED(any_i8, int64_t); UNALIGNED(any_u1, uint8_t); UNALIGNED(any_u2, uint16_t);
UNALIGNED(any_u4, uint32_t); UNALIGNED(any_u8, uint64_t); UNALIGNED(any_f4, float);
UNALIGNED(any_f8, double); UNALIGNED(any_long, long double);

INLINE float float_of(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
INLINE uint32_t bits_of(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

INLINE float from_half(uint32_t half) {
    uint32_t size = half & 0x7fff, moved = (size << 13) + (112u << 23);
    uint32_t subnormal = bits_of((float)(int32_t)size * 0x1p-24f);
    return float_of((half & 0x8000) << 16 |
                    (size >= 0x7c00 ? moved | 0x7f800000 : size < 0x400 ? subnormal : moved));
}

/* Both round to the nearest number, and a tie to the even one. */
INLINE uint16_t to_half(float value) {
    int32_t size = bits_of(value) & 0x7fffffff;
    uint32_t normal = ((uint32_t)size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    uint32_t subnormal = bits_of(float_of(size) + 0.5f) - bits_of(0.5f); /* the sum does the rounding */
    uint32_t half = size < 113 << 23 ? subnormal : normal;
    half = size >= 143 << 23 ? 0x7c00 : half;
    half = size > 0x7f800000 ? 0x7e00 | (size >> 13 & 0x3ff) : half;
    return (bits_of(value) >> 16 & 0x8000) | half;
}

INLINE uint16_t to_bfloat(float value) {
    uint32_t bits = bits_of(value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

#define CONVERT(to_type, from_type, result)                \
    INDEPENDENT for (size_t i = 0; i < count; i++) {       \
        from_type a = ((const from_type *)from)[i];        \
        ((to_type *)to)[i] = (result);                     \
    }

INLINE void convert(int widen, int bfloat, char *to, const char *from, size_t count) {
    if (widen && bfloat) { CONVERT(any_u4, any_u2, (uint32_t)a << 16) }
    else if (widen) { CONVERT(any_f4, any_u2, from_half(a)) }
    else if (bfloat) { CONVERT(any_u2, any_f4, to_bfloat(a)) }
    else { CONVERT(any_u2, any_f4, to_half(a)) }
}

#define CASE(operation, type) case (operation) * TYPES + (type)
#define EACH(type, result)                                                  \
    INDEPENDENT for (size_t i = 0; i < nbytes / sizeof(type); i++) {        \
        type a = ((const type *)left)[i], b = ((const type *)right)[i];     \
        ((type *)out)[i] = (result);                                        \
    }                                                                       \
    return 1
#define EACH_PRODUCT(type)                                                           \
    INDEPENDENT for (size_t i = 0; i < nbytes / (2 * sizeof(type)); i++) {           \
        type a = ((const type *)left)[2 * i], b = ((const type *)left)[2 * i + 1];   \
        type c = ((const type *)right)[2 * i], d = ((const type *)right)[2 * i + 1]; \
        ((type *)out)[2 * i] = a * c - b * d;                                        \
        ((type *)out)[2 * i + 1] = a * d + b * c;                                    \
    }                                                                                \
    return 1
#define EITHER_SIGN(operation, width) CASE(operation, I##width): CASE(operation, U##width)
#define INTEGERS(width)                                                     \
    EITHER_SIGN(ADD, width): EACH(any_u##width, a + b);                     \
    EITHER_SIGN(MULTIPLY, width): EACH(any_u##width, 1u * a * b);           \
    EITHER_SIGN(LAND, width): EACH(any_u##width, (a != 0) & (b != 0));      \
    EITHER_SIGN(LOR, width): EACH(any_u##width, (a | b) != 0);              \
    EITHER_SIGN(LXOR, width): EACH(any_u##width, (a != 0) ^ (b != 0));      \
    CASE(MAXIMUM, I##width): EACH(any_i##width, a > b ? a : b);             \
    CASE(MINIMUM, I##width): EACH(any_i##width, a < b ? a : b);             \
    CASE(MAXIMUM, U##width): EACH(any_u##width, a > b ? a : b);             \
    CASE(MINIMUM, U##width): EACH(any_u##width, a < b ? a : b)
#define FLOATS(real, complex, type)                                         \
    CASE(ADD, real): CASE(ADD, complex): EACH(type, a + b);                 \
    CASE(MULTIPLY, real): EACH(type, a * b);                                \
    CASE(MULTIPLY, complex): EACH_PRODUCT(type);                            \
    CASE(MAXIMUM, real): EACH(type, (a > b) | (a != a) ? a : b);            \
    CASE(MINIMUM, real): EACH(type, (a < b) | (a != a) ? a : b)
#define NAT INT64_MIN
/* For the values `a` and `b` of two pairs. `lower`: the index of `b` is the lower one. */
#define RIGHT_WINS(largest, lower) \
    ((largest ? b > a : b < a) | ((a == b) & (lower)) | ((b != b) & ((a == a) | (lower))))
/* The usual pairs, with no branch but for a tie. `bits` is an integer as wide as the value. */
#define EACH_LOCATION(largest, value, bits, index)                                            \
    INDEPENDENT for (size_t k = 0; k < nbytes / (sizeof(value) + sizeof(index)); k++) {       \
        size_t at = k * (sizeof(value) + sizeof(index));                                      \
        bits x = *(const bits *)(left + at), y = *(const bits *)(right + at);                 \
        value a = (union { bits from; value to; }){x}.to;                                     \
        value b = (union { bits from; value to; }){y}.to;                                     \
        index i = *(const index *)(left + at + sizeof a);                                     \
        index j = *(const index *)(right + at + sizeof a);                                    \
        int wins = largest ? b > a : b < a;                                                   \
        if (sizeof a == sizeof i || __builtin_expect(!((b < a) | (b > a)), 0))                \
            wins = RIGHT_WINS(largest, j < i);                                                \
        *(bits *)(out + at) = x ^ ((x ^ y) & -(bits)wins);                                    \
        *(index *)(out + at + sizeof a) = i ^ ((i ^ j) & -(index)wins);                       \
    }                                                                                         \
    return 1
#define PAIR(operation, type, index_size) CASE(operation, type) + 256 + 512 * (index_size)
#define PAIRS(type, value, bits, index)                                                       \
    PAIR(MAXLOC, type, sizeof(index)): EACH_LOCATION(1, value, bits, index);                  \
    PAIR(MINLOC, type, sizeof(index)): EACH_LOCATION(0, value, bits, index)

INLINE int elementwise(int kernel, char *out, const char *left, const char *right, size_t nbytes) {
    switch (kernel) {
    INTEGERS(1); INTEGERS(2); INTEGERS(4); INTEGERS(8);
    FLOATS(F4, C8, any_f4); FLOATS(F8, C16, any_f8); FLOATS(LONG_REAL, LONG_COMPLEX, any_long);
    CASE(BAND, U1): EACH(any_u1, a & b);
    CASE(BOR, U1): EACH(any_u1, a | b);
    CASE(BXOR, U1): EACH(any_u1, a ^ b);
    CASE(ADD, TIME): EACH(any_i8, (a == NAT) | (b == NAT) ? NAT : (int64_t)((uint64_t)a + b));
    CASE(MAXIMUM, TIME): EACH(any_i8, (a == NAT) | (b == NAT) ? NAT : a > b ? a : b);
    PAIRS(I4, any_i4, any_i4, any_i4); PAIRS(F4, any_f4, any_i4, any_i4);
    PAIRS(I8, any_i8, any_i8, any_i4); PAIRS(F8, any_f8, any_i8, any_i4);
    PAIRS(F8, any_f8, any_i8, any_i8);
    default: return 0;
    }
}

static VECTORIZED int elementwise_plain(int kernel, char *out, const char *left, const char *right,
                                        size_t nbytes) {
    return elementwise(kernel, out, left, right, nbytes);
}

static VECTORIZED AVX2 int elementwise_avx2(int kernel, char *out, const char *left,
                                            const char *right, size_t nbytes) {
    return elementwise(kernel, out, left, right, nbytes);
}

static VECTORIZED void convert_plain(int widen, int bfloat, char *to, const char *from, size_t count) {
    convert(widen, bfloat, to, from, count);
}

static VECTORIZED AVX2 void convert_avx2(int widen, int bfloat, char *to, const char *from,
                                         size_t count) {
    convert(widen, bfloat, to, from, count);
}

static inline void widen_halves(int bfloat, char *to, const char *from, size_t count) {
    (HAS_AVX2 ? convert_avx2 : convert_plain)(1, bfloat, to, from, count);
}

static inline void narrow_halves(int bfloat, char *to, const char *from, size_t count) {
    (HAS_AVX2 ? convert_avx2 : convert_plain)(0, bfloat, to, from, count);
}

static int reduce(int kernel, char *out, const char *left, const char *right, size_t nbytes);

/* Half-precision numbers are combined as float32, a block at a time. */
static int in_float32(int operation, int type, char *out, const char *left, const char *right,
                      size_t nbytes) {
    char first[2048], second[2048];
    int kernel = operation * TYPES + (type == C4 ? C8 : F4);
    for (size_t at = 0; at < nbytes; at += sizeof first / 2) {
        size_t count = (nbytes - at < sizeof first / 2 ? nbytes - at : sizeof first / 2) / 2;
        widen_halves(type == BFLOAT, first, left + at, count);
        widen_halves(type == BFLOAT, second, right + at, count);
        reduce(kernel, first, first, second, 4 * count);
        narrow_halves(type == BFLOAT, out + at, first, count);
    }
    return 1;
}

/* An integer of `size` bytes, as a number that compares the same way. */
static inline uint64_t index_at(const char *at, size_t size, int is_signed) {
    uint64_t bits = size == 4 ? *(const any_u4 *)at : size == 8 ? *(const any_u8 *)at
                  : size == 2 ? *(const any_u2 *)at : *(const any_u1 *)at;
    return bits ^ (uint64_t)is_signed << (8 * size - 1);
}

#define AS_IT_IS(value) (value)
#define EACH_PAIR(type, read)                                                                 \
    for (size_t at = 0, size = sizeof(type) + index_size; at + size <= nbytes; at += size) {  \
        const char *x = left + at, *y = right + at;                                           \
        __auto_type a = read(*(const type *)x);                                               \
        __auto_type b = read(*(const type *)y);                                               \
        int lower = index_at(y + sizeof(type), index_size, is_signed) <                       \
                    index_at(x + sizeof(type), index_size, is_signed);                        \
        copy_block(out + at, RIGHT_WINS(largest, lower) ? y : x, size);                       \
    }                                                                                         \
    return 1

/* MAXLOC and MINLOC on any packed pairs. A tie goes to the lower index. */
static VECTORIZED int locate(int largest, int type, size_t index_size, int is_signed, char *out,
                             const char *left, const char *right, size_t nbytes) {
    switch (type) {
    case I1: EACH_PAIR(any_i1, AS_IT_IS);
    case I2: EACH_PAIR(any_i2, AS_IT_IS);
    case I4: EACH_PAIR(any_i4, AS_IT_IS);
    case I8: EACH_PAIR(any_i8, AS_IT_IS);
    case U1: EACH_PAIR(any_u1, AS_IT_IS);
    case U2: EACH_PAIR(any_u2, AS_IT_IS);
    case U4: EACH_PAIR(any_u4, AS_IT_IS);
    case U8: EACH_PAIR(any_u8, AS_IT_IS);
    case F2: EACH_PAIR(any_u2, from_half);
    case F4: EACH_PAIR(any_f4, AS_IT_IS);
    case F8: EACH_PAIR(any_f8, AS_IT_IS);
    case LONG_REAL: EACH_PAIR(any_long, AS_IT_IS);
    default: return 0;
    }
}

/* Returns 0 for an unknown kernel. A pair's kernel has its index type above the low byte. */
static int reduce(int kernel, char *out, const char *left, const char *right, size_t nbytes) {
    int operation = (kernel & 255) / TYPES, type = (kernel & 255) % TYPES;
    if ((HAS_AVX2 ? elementwise_avx2 : elementwise_plain)(kernel, out, left, right, nbytes)) return 1;
    if (kernel >= 512)
        return locate(operation == MAXLOC, type, kernel >> 9, kernel >> 8 & 1, out, left, right, nbytes);
    if (type == F2 || type == BFLOAT || type == C4)
        return operation <= (type == C4 ? MULTIPLY : MINIMUM) &&
               in_float32(operation, type, out, left, right, nbytes);
    return 0;
}

/* `kind` is numpy's letter, or 'E' for bfloat16. Returns -1 if there is no such kernel. */
static int kernel_number(int operation, int kind, int size, int index_signed, int index_size) {
    static const struct { char kind, size; } types[TYPES] = {
        {'i', 1}, {'i', 2}, {'i', 4}, {'i', 8}, {'u', 1}, {'u', 2}, {'u', 4}, {'u', 8}, {'b', 1},
        {'f', 2}, {'E', 2}, {'f', 4}, {'f', 8}, {'f', sizeof(long double)},
        {'c', 4}, {'c', 8}, {'c', 16}, {'c', 2 * sizeof(long double)}, {'m', 8}};
    int type = 0;
    while (type < TYPES && !(types[type].kind == (kind == 'M' ? 'm' : kind) && types[type].size == size))
        type++;
    int bitwise = BAND <= operation && operation <= BXOR, pairs = operation >= MAXLOC;
    if (type == TYPES || pairs != (index_size > 0)) return -1;
    if (type == BOOLEAN && bitwise) operation += LAND - BAND; /* numpy takes any byte but 0 as true */
    if (type == BOOLEAN || (type <= U8 && bitwise)) type = U1;
    if (type == TIME && operation == MINIMUM) type = I8; /* NaT is the lowest integer */
    int kernel = (operation * TYPES + type) | index_signed << 8 | index_size << 9;
    char none[1] = {0};
    return reduce(kernel, none, none, none, 0) ? kernel : -1;
}
