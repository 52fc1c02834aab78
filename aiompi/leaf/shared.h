/* A single-producer, single-consumer ring in shared memory, atomic words, and copies between
 * processes.
 *
 * A record is an 8-byte stamp, a header and a payload, padded to whole cache lines, and it never
 * wraps. The stamp is the payload's length plus one; 0 means "nothing yet". The consumer watches
 * the stamp itself and not an index, so that a small message costs it no second cache miss. For
 * that, the producer zeroes the next stamp before it publishes a record.
 */
#include <errno.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#ifdef __linux__
#include <sys/prctl.h>
#include <sys/uio.h>
#endif

enum { RING_LINE = 64, RING_STAMP = 8, RING_EMPTY = -1, RING_CORRUPT = -2 };
#define RING_SKIP UINT64_MAX /* the next record is at the start of the ring */

typedef struct {
    char *data;
    void *tail;         /* shared: how far the consumer has come */
    uint64_t capacity;  /* a power of two */
    uint64_t header_size;
    uint64_t position;  /* this end's own count of bytes */
    uint64_t seen_tail; /* the producer's last look at `tail` */
    uint64_t peeked;    /* the size of the record that the consumer is reading */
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

static inline int ring_push(ring_t *ring, const char *header, const char *payload,
                            uint64_t nbytes) {
    if (!ring_has_room(ring, nbytes)) return 0;
    uint64_t size = ring_record_size(ring, nbytes), skip = ring_skip(ring, size);
    uint64_t start = ring->position + skip;
    char *record = (char *)ring_stamp(ring, start);
    atomic_store_explicit(ring_stamp(ring, start + size), 0, memory_order_relaxed);
    /* The header goes last: it shares the line that the consumer keeps pulling away. */
    memcpy(record + RING_STAMP + ring->header_size, payload, nbytes);
    memcpy(record + RING_STAMP, header, ring->header_size);
    /* Release: whoever sees a stamp sees the record, and the zero after it. */
    atomic_store_explicit(ring_stamp(ring, start), nbytes + 1, memory_order_release);
    if (skip) atomic_store_explicit(ring_stamp(ring, ring->position), RING_SKIP, memory_order_release);
    ring->position = start + size;
    return 1;
}

/* Returns the length of the next payload. The record stays in place until ring_pop. */
static inline int64_t ring_peek(ring_t *ring) {
    /* Acquire: pairs with the releases in ring_push. */
    uint64_t stamp = atomic_load_explicit(ring_stamp(ring, ring->position), memory_order_acquire);
    if (stamp == RING_SKIP) {
        ring->position += ring_until_end(ring);
        stamp = atomic_load_explicit(ring_stamp(ring, ring->position), memory_order_acquire);
    }
    if (stamp == 0) return RING_EMPTY;
    if (stamp > ring->capacity || ring_record_size(ring, stamp - 1) > ring_until_end(ring))
        return RING_CORRUPT;
    ring->peeked = ring_record_size(ring, stamp - 1);
    return (int64_t)(stamp - 1);
}

static inline char *ring_header(const ring_t *ring) {
    return (char *)ring_stamp(ring, ring->position) + RING_STAMP;
}

static inline void ring_pop(ring_t *ring) {
    ring->position += ring->peeked;
    ring->peeked = 0;
    /* Release: pairs with the acquire in ring_has_room. */
    atomic_store_explicit((_Atomic uint64_t *)ring->tail, ring->position, memory_order_release);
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
