/* A single-producer, single-consumer ring in shared memory, atomic words, and copies between
 * processes.
 *
 * A record is an 8-byte stamp, a header and a payload, padded to whole cache lines, and it never
 * wraps. The consumer watches the stamp itself and not an index, so that a tiny message moves one
 * cache line and no more. A stamp's upper half names its position, so the last lap's stamps are
 * stale without being cleared. Old payload could pass for a stamp; the producer looks, and spoils
 * it, before it publishes the record in front of it.
 */
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#ifdef __x86_64__
#include <x86intrin.h>
#endif
#ifdef __linux__
#include <sys/prctl.h>
#include <sys/uio.h>
#endif

#include "strided.h"

enum { RING_LINE = 64, RING_STAMP = 8, RING_TRIM = 16, RING_EMPTY = -1, RING_CORRUPT = -2 };
enum { RING_HEADER = 56, RING_LENGTH_AT = 24, RING_AHEAD = 2048, RING_LONG = 8192 };
enum { RING_TRIAL_INTERVAL = 32 };
/* A stamp's lower half is the payload's length and flags, or else RING_SKIP. */
#define RING_TRIMMED UINT64_C(0x80000000)
#define RING_INLINE UINT64_C(0x40000000)
#define RING_SKIP UINT64_C(0xFFFFFFFF) /* the next record is at the start of the ring */

typedef struct {
    char *data;
    void *tail;         /* shared: how far the consumer has come */
    uint64_t capacity;  /* a power of two */
    uint64_t header_size;
    uint64_t position;  /* this end's own count of bytes */
    uint64_t seen_tail; /* what this end last read from `tail`, or wrote to it */
    uint64_t peeked;    /* the size of the record that the consumer is reading */
    uint64_t payload_offset;
    unsigned long_writes;
    int uncached;       /* whether long payloads are written past the cache */
} ring_t;

static inline _Atomic uint64_t *ring_stamp(const ring_t *ring, uint64_t position) {
    return (_Atomic uint64_t *)(ring->data + (position & (ring->capacity - 1)));
}

static inline uint64_t ring_record_size(const ring_t *ring, uint64_t nbytes) {
    return (RING_STAMP + ring->header_size + nbytes + RING_LINE - 1) & ~(uint64_t)(RING_LINE - 1);
}

static inline uint64_t ring_until_end(const ring_t *ring) {
    return ring->capacity - (ring->position & (ring->capacity - 1));
}

static inline uint64_t ring_skip(const ring_t *ring, uint64_t size) {
    return size > ring_until_end(ring) ? ring_until_end(ring) : 0;
}

static inline int ring_has_room(ring_t *ring, uint64_t nbytes) {
    uint64_t size = ring_record_size(ring, nbytes);
    uint64_t end = ring->position + ring_skip(ring, size) + size + RING_LINE;
    if (end - ring->seen_tail <= ring->capacity) return 1;
    /* Acquire: the consumer has finished reading what we are about to overwrite. */
    ring->seen_tail = atomic_load_explicit((_Atomic uint64_t *)ring->tail, memory_order_acquire);
    return end - ring->seen_tail <= ring->capacity;
}

static inline uint64_t ring_mark(uint64_t position) { return (position / RING_LINE + 1) << 32; }

static inline int ring_is_stamp(uint64_t word, uint64_t position) {
    return (word ^ ring_mark(position)) >> 32 == 0;
}

/* Whether the record fits one line if the header's last two words, being zero, are left out. */
static inline int ring_can_trim(const ring_t *ring, const char *header, uint64_t nbytes) {
    static const char zeros[RING_TRIM];
    return ring->header_size >= RING_TRIM &&
           RING_STAMP + ring->header_size - RING_TRIM + nbytes <= RING_LINE &&
           memcmp(header + ring->header_size - RING_TRIM, zeros, RING_TRIM) == 0;
}

/* Whether a scalar can take the place of the header's word that repeats its length. Then the record
 * is one line even with a full header. */
static inline int ring_can_inline(const ring_t *ring, const char *header, uint64_t nbytes) {
    return ring->header_size == RING_HEADER && nbytes <= sizeof nbytes &&
           memcmp(header + RING_LENGTH_AT, &nbytes, sizeof nbytes) == 0;
}

#ifdef __x86_64__
static inline void write_uncached(char *to, const char *from, uint64_t nbytes) {
    for (; nbytes >= RING_LINE; to += RING_LINE, from += RING_LINE, nbytes -= RING_LINE)
        for (int at = 0; at < RING_LINE; at += 16)
            _mm_stream_si128((void *)(to + at), _mm_loadu_si128((const void *)(from + at)));
    _mm_sfence(); /* a release store does not order these */
    memcpy(to, from, nbytes);
}

/* On AMD, cores that share no cache move a line between their caches at half the speed of memory,
 * so a long payload is then written past the cache. A virtual machine does not know which cores
 * share one, and that may change. So now and then each way gets half of a payload, and is timed. */
static __attribute__((noinline)) void ring_write_long(ring_t *ring, char *to, const char *payload,
                                                      uint64_t nbytes) {
    if (++ring->long_writes % RING_TRIAL_INTERVAL) {
        if (ring->uncached) write_uncached(to, payload, nbytes);
        else copy_bytes(to, payload, nbytes);
        return;
    }
    uint64_t half = nbytes / 2 / RING_LINE * RING_LINE, start = __rdtsc();
    copy_bytes(to, payload, half);
    _mm_mfence(); /* so that the time includes the stores */
    uint64_t middle = __rdtsc();
    write_uncached(to + half, payload + half, nbytes - half);
    _mm_mfence();
    ring->uncached = 2 * (middle - start) > 3 * (__rdtsc() - middle);
}
#endif

static inline void ring_write(ring_t *ring, char *to, const char *payload, uint64_t nbytes) {
#ifdef __x86_64__
    if (nbytes >= RING_LONG && (uintptr_t)to % RING_LINE == 0 && __builtin_cpu_is("amd")) {
        ring_write_long(ring, to, payload, nbytes);
        return;
    }
#endif
    memcpy(to, payload, nbytes);
}

/* With a constant length the compiler copies inline, so the usual lengths are spelled out. */
static inline void ring_copy_header(char *to, const char *header, uint64_t nbytes) {
    if (nbytes == RING_HEADER - RING_TRIM) memcpy(to, header, RING_HEADER - RING_TRIM);
    else if (nbytes == RING_HEADER) memcpy(to, header, RING_HEADER);
    else memcpy(to, header, nbytes);
}

/* Takes the lines for a next record of `size` bytes from the consumer's cache, ahead of the need.
 * It leaves out the line that the consumer watches. */
static inline void ring_prefetch_next(ring_t *ring, uint64_t size) {
    uint64_t end = ring->position + 2 * RING_LINE + size;
    if (size > RING_AHEAD || end - ring->seen_tail > ring->capacity) return;
    for (uint64_t at = ring->position + (size > RING_LINE ? 1 : 2) * RING_LINE; at < end;
         at += RING_LINE) {
#ifdef __x86_64__
        __asm__("prefetchw %0" : : "m"(*(char *)ring_stamp(ring, at)));
#else
        __builtin_prefetch(ring_stamp(ring, at), 1);
#endif
    }
}

static inline int ring_push(ring_t *ring, const char *header, const char *payload,
                            uint64_t nbytes) {
    if (!ring_has_room(ring, nbytes)) return 0;
    int trimmed = ring_can_trim(ring, header, nbytes);
    uint64_t kept = ring->header_size - (trimmed ? RING_TRIM : 0);
    uint64_t flags = trimmed ? RING_TRIMMED : ring_can_inline(ring, header, nbytes) ? RING_INLINE : 0;
    uint64_t size = flags ? RING_LINE : ring_record_size(ring, nbytes);
    uint64_t skip = ring_skip(ring, size), start = ring->position + skip, end = start + size;
    char *record = (char *)ring_stamp(ring, start);
    if (ring_is_stamp(atomic_load_explicit(ring_stamp(ring, end), memory_order_relaxed), end))
        atomic_store_explicit(ring_stamp(ring, end), ~ring_mark(end), memory_order_relaxed);
    /* The header goes last: it shares the line that the consumer keeps pulling away. */
    if (flags != RING_INLINE) ring_write(ring, record + RING_STAMP + kept, payload, nbytes);
    ring_copy_header(record + RING_STAMP, header, kept);
    if (flags == RING_INLINE && nbytes) memcpy(record + RING_STAMP + RING_LENGTH_AT, payload, nbytes);
    /* Release: whoever sees a stamp sees the record, and no stamp after it. */
    atomic_store_explicit(ring_stamp(ring, start), ring_mark(start) | flags | nbytes,
                          memory_order_release);
    if (skip)
        atomic_store_explicit(ring_stamp(ring, ring->position),
                              ring_mark(ring->position) | RING_SKIP, memory_order_release);
    ring->position = end;
    ring_prefetch_next(ring, size);
    return 1;
}

/* Starts to fetch the line of the next stamp, for a consumer that will soon look at it. */
static inline void ring_prefetch_stamp(const ring_t *ring) {
    __builtin_prefetch(ring_stamp(ring, ring->position));
}

/* Looks for the next stamp up to `tries` times. Relaxed: ring_peek reads it again. */
static inline int ring_has_record(const ring_t *ring, int tries) {
    _Atomic uint64_t *stamp = ring_stamp(ring, ring->position);
    for (; tries > 0; tries--)
        if (ring_is_stamp(atomic_load_explicit(stamp, memory_order_relaxed), ring->position))
            return 1;
    return 0;
}

/* Copies the next header out, and returns the length of its payload, which stays at
 * `payload_offset` until ring_pop. */
static inline int64_t ring_peek(ring_t *ring, char *header) {
    /* Acquire: pairs with the releases in ring_push. */
    uint64_t stamp = atomic_load_explicit(ring_stamp(ring, ring->position), memory_order_acquire);
    if (stamp == (ring_mark(ring->position) | RING_SKIP)) {
        ring->position += ring_until_end(ring);
        stamp = atomic_load_explicit(ring_stamp(ring, ring->position), memory_order_acquire);
    }
    if (!ring_is_stamp(stamp, ring->position)) return RING_EMPTY;
    char *kept = (char *)ring_stamp(ring, ring->position) + RING_STAMP;
    uint64_t nbytes = stamp & (RING_INLINE - 1), trim = stamp & RING_TRIMMED ? RING_TRIM : 0;
    if (stamp & RING_INLINE) {
        if (ring->header_size != RING_HEADER || nbytes > sizeof nbytes) return RING_CORRUPT;
        memcpy(header, kept, RING_HEADER);
        memcpy(header + RING_LENGTH_AT, &nbytes, sizeof nbytes);
        ring->payload_offset = (uint64_t)(kept - ring->data) + RING_LENGTH_AT;
        ring->peeked = RING_LINE;
        return (int64_t)nbytes;
    }
    if (trim > ring->header_size) return RING_CORRUPT;
    /* The difference may wrap, but the header's size is added to it again. */
    uint64_t size = ring_record_size(ring, nbytes - trim);
    if (size > ring_until_end(ring)) return RING_CORRUPT;
    for (uint64_t at = RING_LINE; at < size && at < RING_AHEAD; at += RING_LINE)
        __builtin_prefetch(kept + at);
    ring_copy_header(header, kept, ring->header_size - trim);
    if (trim) memset(header + ring->header_size - RING_TRIM, 0, RING_TRIM);
    ring->payload_offset = (uint64_t)(kept - ring->data) + ring->header_size - trim;
    ring->peeked = size;
    return (int64_t)nbytes;
}

/* Returns whether it gave room back. It does so a sixteenth of the ring at a time, because a
 * producer that waits for room keeps pulling `tail` away. The longest record fits without it. */
static inline int ring_pop(ring_t *ring) {
    ring->position += ring->peeked;
    ring->peeked = 0;
    if (ring->position - ring->seen_tail < ring->capacity / 16) return 0;
    ring->seen_tail = ring->position;
    /* Release: pairs with the acquire in ring_has_room. */
    atomic_store_explicit((_Atomic uint64_t *)ring->tail, ring->position, memory_order_release);
    return 1;
}

/* Shared words are sequentially consistent. Their users raise a flag and then look at the other
 * side's state, and the fences keep that order against the ring's weaker accesses too. */
static inline int64_t word_load(char *word) {
    atomic_thread_fence(memory_order_seq_cst);
    return atomic_load((_Atomic int64_t *)word);
}

static inline int64_t word_exchange(char *word, int64_t value) {
    int64_t old = atomic_exchange((_Atomic int64_t *)word, value);
    atomic_thread_fence(memory_order_seq_cst);
    return old;
}

static inline int64_t word_add(char *word, int64_t amount) {
    return atomic_fetch_add((_Atomic int64_t *)word, amount);
}

/* Returns 0, or the reason why not all bytes were copied. */
static inline int process_copy(int pid, char *here, uint64_t there, size_t nbytes, int outward) {
#ifdef __linux__
    struct iovec local = {here, nbytes}, remote = {(void *)(uintptr_t)there, nbytes};
    ssize_t copied = outward ? process_vm_writev(pid, &local, 1, &remote, 1, 0)
                             : process_vm_readv(pid, &local, 1, &remote, 1, 0);
    return copied < 0 ? errno : (size_t)copied == nbytes ? 0 : EFAULT;
#else
    return ENOSYS;
#endif
}

/* Under Yama, only `pid` and its descendants may then copy from us. Without Yama this fails,
 * and is not needed. */
static inline void process_allow_copies(int pid) {
#ifdef __linux__
    prctl(PR_SET_PTRACER, (unsigned long)pid, 0, 0, 0);
#endif
}
