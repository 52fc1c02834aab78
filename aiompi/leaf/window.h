/* The words that the processes of one host share beside a window. Every access is sequentially
 * consistent, except where a comment says otherwise. So of two processes that each change one word
 * and then load the other's, at least one sees the change. */
#include <stdatomic.h>
#include <stdint.h>

enum { GUARD_TRIES = 512 };

static inline int64_t control_load(char *word) { return atomic_load((_Atomic int64_t *)word); }

static inline void control_store(char *word, int64_t value) {
    atomic_store((_Atomic int64_t *)word, value);
}

/* Release only: whoever loads this value sees our earlier writes, but our later loads may pass it. */
static inline void control_publish(char *word, int64_t value) {
    atomic_store_explicit((_Atomic int64_t *)word, value, memory_order_release);
}

static inline int64_t control_add(char *word, int64_t amount) {
    return atomic_fetch_add((_Atomic int64_t *)word, amount);
}

static inline int control_replace(char *word, int64_t old, int64_t value) {
    return atomic_compare_exchange_strong((_Atomic int64_t *)word, &old, value);
}

/* Returns 0 once the word holds `holder`, or else who had it throughout a short wait. */
static inline int64_t guard_claim(char *word, int64_t holder) {
    _Atomic int64_t *guard = (_Atomic int64_t *)word;
    int64_t seen = 0;
    for (int tries = 0; tries < GUARD_TRIES; tries++) {
        /* Only reading, while it is taken, leaves the line to the holder. */
        if (tries) seen = atomic_load_explicit(guard, memory_order_relaxed);
        if (!seen && atomic_compare_exchange_strong(guard, &seen, holder)) return 0;
    }
    return seen;
}

/* Release: the next holder sees all that this one wrote. */
static inline void guard_leave(char *word) {
    atomic_store_explicit((_Atomic int64_t *)word, 0, memory_order_release);
}

static inline void full_fence(void) { atomic_thread_fence(memory_order_seq_cst); }
