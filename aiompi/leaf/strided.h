/* Copies blocks. The caller has checked that evenly spaced ones lie in its memory. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* memcpy, because the blocks may be unaligned. With a constant size it is one load and one store. */
#define EACH_BLOCK(type, result)                                      \
    _Pragma("GCC unroll 4") for (ptrdiff_t i = 0; i < count; i++) {   \
        type block;                                                   \
        memcpy(&block, from + i * from_stride, sizeof block);         \
        block = (result);                                             \
        memcpy(to + i * to_stride, &block, sizeof block);             \
    }                                                                 \
    return

typedef struct { uint64_t halves[2]; } sixteen_bytes;

typedef uint64_t two_words __attribute__((vector_size(16)));

static inline uint64_t word_at(const char *from) {
    uint64_t word;
    memcpy(&word, from, sizeof word);
    return word;
}

/* A hint, which can't fault, so it may pass the end of the memory. Hence the unsigned sum. */
static inline void fetch_soon(const char *start, size_t blocks, size_t stride, size_t byte) {
    __builtin_prefetch((const void *)((uintptr_t)start + blocks * stride + byte));
}

/* Packs close-set words four at a time, and returns how many. The processor's own prefetching stops
 * at the end of every page. */
static inline ptrdiff_t gather_words(char *to, const char *from, ptrdiff_t stride, ptrdiff_t count) {
    ptrdiff_t done = 0;
    for (; done + 4 <= count; done += 4) {
        fetch_soon(from, done + 256, stride, 0);
        fetch_soon(to, done + 256, 8, 0);
        _Pragma("GCC unroll 2") for (ptrdiff_t i = done; i < done + 4; i += 2) {
            two_words pair = {word_at(from + i * stride), word_at(from + (i + 1) * stride)};
            memcpy(to + 8 * i, &pair, sizeof pair);
        }
    }
    return done;
}

/* Copies `width` bytes, which is from one to two `type`s, as two that may overlap. */
#define BOTH_ENDS(type, to, from)                                     \
    do {                                                              \
        type head, tail;                                              \
        memcpy(&head, from, sizeof head);                             \
        memcpy(&tail, (from) + width - sizeof tail, sizeof tail);     \
        memcpy(to, &head, sizeof head);                               \
        memcpy((to) + width - sizeof tail, &tail, sizeof tail);       \
    } while (0)

#ifdef __x86_64__
typedef char vector_bytes __attribute__((vector_size(32)));

static __attribute__((target("avx2"))) void copy_vectors(char *to, const char *from, size_t nbytes) {
    size_t at = -(uintptr_t)to % sizeof(vector_bytes); /* so that the stores are aligned */
    memcpy(to, from, sizeof(vector_bytes));
    for (; nbytes - at >= 4 * sizeof(vector_bytes); at += 4 * sizeof(vector_bytes)) {
        vector_bytes a, b, c, d;
        memcpy(&a, from + at, 32), memcpy(&b, from + at + 32, 32);
        memcpy(&c, from + at + 64, 32), memcpy(&d, from + at + 96, 32);
        __asm__("" : "+x"(a), "+x"(b), "+x"(c), "+x"(d)); /* or the loop becomes a memcpy again */
        memcpy(to + at, &a, 32), memcpy(to + at + 32, &b, 32);
        memcpy(to + at + 64, &c, 32), memcpy(to + at + 96, &d, 32);
    }
    memcpy(to + at, from + at, nbytes - at);
}
#endif

/* As memmove. From 2 KiB on glibc may use `rep movsb`, which on AMD processors is slower than a loop,
 * and twenty times slower if `to` is a few bytes further into its page than `from`. */
static inline void copy_bytes(char *to, const char *from, size_t nbytes) {
#ifdef __x86_64__
    uintptr_t distance = (uintptr_t)to - (uintptr_t)from;
    if (nbytes >= 2048 && distance >= nbytes && -distance >= nbytes && __builtin_cpu_is("amd") &&
        __builtin_cpu_supports("avx2")) {
        copy_vectors(to, from, nbytes);
        return;
    }
#endif
    memmove(to, from, nbytes);
}

/* For short blocks, a call to memmove would cost more than the copy. */
static inline __attribute__((always_inline)) void copy_block(char *to, const char *from,
                                                             size_t width) {
    if (width <= 16) {
        if (width >= 8) BOTH_ENDS(uint64_t, to, from);
        else if (width >= 4) BOTH_ENDS(uint32_t, to, from);
        else if (width >= 2) BOTH_ENDS(uint16_t, to, from);
        else if (width) *to = *from;
    } else if (width <= 32) {
        BOTH_ENDS(two_words, to, from);
    } else if (width <= 64) {
        two_words parts[4];
        memcpy(parts, from, 32), memcpy(parts + 2, from + width - 32, 32);
        memcpy(to, parts, 32), memcpy(to + width - 32, parts + 2, 32);
    } else {
        memmove(to, from, width);
    }
}

#define EACH_SHORT_BLOCK                                              \
    for (ptrdiff_t i = 0; i < count; i++)                             \
        copy_block(to + i * to_stride, from + i * from_stride, width); \
    return

static inline void copy_blocks(char *to, ptrdiff_t to_stride, const char *from,
                               ptrdiff_t from_stride, ptrdiff_t count, ptrdiff_t width) {
    if (width == 8 && to_stride == 8 && -32 <= from_stride && from_stride <= 32 && count > 256) {
        ptrdiff_t done = gather_words(to, from, from_stride, count - 1);
        to += 8 * done, from += done * from_stride, count -= done;
    }
    /* At such strides all blocks fall into a few sets of the cache, and unrolling is slower. */
    if (width == 8 && (to_stride % 2048 == 0 || from_stride % 2048 == 0)) { EACH_SHORT_BLOCK; }
    switch (width) {
    case 1: EACH_BLOCK(uint8_t, block);
    case 2: EACH_BLOCK(uint16_t, block);
    case 4: EACH_BLOCK(uint32_t, block);
    case 8: EACH_BLOCK(uint64_t, block);
    case 16: EACH_BLOCK(sixteen_bytes, block);
    }
    /* The same loop three times, so that the choice within copy_block is made outside it. */
    if (8 < width && width < 16) { EACH_SHORT_BLOCK; }
    if (16 < width && width <= 32) { EACH_SHORT_BLOCK; }
    if ((size_t)width <= 64) { EACH_SHORT_BLOCK; }
    for (ptrdiff_t i = 0; i < count; i++) {
        for (ptrdiff_t byte = 0; i + 2 < count && byte < width && byte < 1024; byte += 64)
            fetch_soon(from, i + 2, from_stride, byte);
        memmove(to + i * to_stride, from + i * from_stride, width);
    }
}

static inline void copy_blocks_reversed(char *to, ptrdiff_t to_stride, const char *from,
                                        ptrdiff_t from_stride, ptrdiff_t count, ptrdiff_t width) {
    switch (width) {
    case 2: EACH_BLOCK(uint16_t, __builtin_bswap16(block));
    case 4: EACH_BLOCK(uint32_t, __builtin_bswap32(block));
    case 8: EACH_BLOCK(uint64_t, __builtin_bswap64(block));
    }
    for (ptrdiff_t i = 0; i < count; i++)
        for (ptrdiff_t byte = 0; byte < width; byte++)
            to[i * to_stride + byte] = from[i * from_stride + (width - 1 - byte)];
}

/* Most indexed types have runs of one number. This goes on for as long as they have that size. */
#define WHILE_RUNS_ARE(size)                                                                 \
    if (width == size) {                                                                     \
        ptrdiff_t fitting = i + (packed_room - at) / size;                                   \
        ptrdiff_t last = fitting < count ? fitting : count - 1;                              \
        _Pragma("GCC unroll 2") for (; i < last; i++, at += size) {                          \
            const char *next = rows + 16 * (i + 1);                                          \
            offset = word_at(next);                                                          \
            if (word_at(next + 24) - first != at + size || offset > room - size) break;      \
            memmove(unpack ? memory + offset : packed + at,                                  \
                    unpack ? packed + at : memory + offset, size);                           \
        }                                                                                    \
    }

static inline __attribute__((always_inline)) ptrdiff_t each_run(
    char *memory, size_t room, char *packed, size_t packed_room, const char *rows, ptrdiff_t count,
    int unpack) {
    uint64_t first = word_at(rows + 8), at = 0;
    for (ptrdiff_t i = 0; i < count; i++) {
        uint64_t offset = word_at(rows + 16 * i), end = word_at(rows + 16 * i + 24) - first;
        uint64_t width = end - at;
        if (__builtin_expect(offset > room || width > room - offset || end > packed_room, 0))
            return (int64_t)offset < 0 ? i : -1;
        char *to = unpack ? memory + offset : packed + at;
        const char *from = unpack ? packed + at : memory + offset;
        copy_block(to, from, width);
        at = end;
        WHILE_RUNS_ARE(8)
        WHILE_RUNS_ARE(4)
    }
    return count;
}

/* Copies the runs of a table (see `Span.copy_runs`) and returns how many, or -1 if one would pass
 * the end of `memory` or of `packed`. */
static ptrdiff_t copy_runs(char *memory, size_t room, char *packed, size_t packed_room,
                           const char *rows, ptrdiff_t count, int unpack) {
    return unpack ? each_run(memory, room, packed, packed_room, rows, count, 1)
                  : each_run(memory, room, packed, packed_room, rows, count, 0);
}

/* Where the last of `count` blocks starts, or -1 if that overflows. */
static inline ptrdiff_t last_block(ptrdiff_t first, ptrdiff_t stride, ptrdiff_t count) {
    ptrdiff_t last;
    if (__builtin_mul_overflow(count - 1, stride, &last) || __builtin_add_overflow(first, last, &last))
        return -1;
    return last;
}
