/* The commonest reductions, for arrays so short that calling numpy would cost more than the work. */
#include <stdint.h>
#include <string.h>

/* memcpy, because the operands may be unaligned. `out` may be either operand. */
#define EACH(type, result)                                                    \
    for (size_t at = 0; at + sizeof(type) <= nbytes; at += sizeof(type)) {    \
        type a, b;                                                            \
        memcpy(&a, left + at, sizeof a);                                      \
        memcpy(&b, right + at, sizeof b);                                     \
        a = (result);                                                         \
        memcpy(out + at, &a, sizeof a);                                       \
    }                                                                         \
    return 1

/* Returns 0 for an unknown kernel. As in numpy, integers wrap and NaN wins a comparison. */
static inline int reduce_small(int kernel, char *out, const char *left, const char *right,
                               size_t nbytes) {
    switch (kernel) {
    case 0: EACH(uint32_t, a + b);
    case 1: EACH(uint64_t, a + b);
    case 2: EACH(float, a + b);
    case 3: EACH(double, a + b);
    case 4: EACH(int32_t, a > b ? a : b);
    case 5: EACH(int64_t, a > b ? a : b);
    case 6: EACH(float, a > b || a != a ? a : b);
    case 7: EACH(double, a > b || a != a ? a : b);
    case 8: EACH(int32_t, a < b ? a : b);
    case 9: EACH(int64_t, a < b ? a : b);
    case 10: EACH(float, a < b || a != a ? a : b);
    case 11: EACH(double, a < b || a != a ? a : b);
    default: return 0;
    }
}
