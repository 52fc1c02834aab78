/* A stand-in for libcuda.so.1, with two GPUs.
 *
 * Device addresses are pages that the host can't read or write. A thread does each stream's work in
 * order, every item some time after it was queued. Calls check the rules of the real driver: a
 * current context, streams and events of that context, pitches, and the bounds of allocations.
 *
 * With -DWITH_HEADER it takes its types from cuda.h, whose prototypes each definition must match.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#ifdef WITH_HEADER
#include <cuda.h>
#else
typedef unsigned CUresult, CUdevice_attribute, CUpointer_attribute, CUstreamCaptureMode;
typedef int CUdevice;
typedef unsigned long long CUdeviceptr;
typedef struct CUctx_st *CUcontext;
typedef struct CUstream_st *CUstream;
typedef struct CUevent_st *CUevent;
typedef struct {
    size_t srcXInBytes, srcY;
    unsigned srcMemoryType;
    const void *srcHost;
    CUdeviceptr srcDevice;
    void *srcArray;
    size_t srcPitch, dstXInBytes, dstY;
    unsigned dstMemoryType;
    void *dstHost;
    CUdeviceptr dstDevice;
    void *dstArray;
    size_t dstPitch, WidthInBytes, Height;
} CUDA_MEMCPY2D;
#endif

enum { INVALID_VALUE = 1, NO_MEMORY = 2, NOT_INITIALIZED = 3, INVALID_DEVICE = 101 };
enum { INVALID_CONTEXT = 201, INVALID_HANDLE = 400, NOT_READY = 600, LAUNCH_FAILED = 719 };
enum { CAPTURE_UNSUPPORTED = 900, GLOBAL_MODE = 0 };
enum { DEVICES = 2, MAX_PITCH = 1 << 22, MOST = 1 << 16, LAG_NS = 100000 };

typedef struct Item {
    struct Item *next;
    int64_t due;
    char *to, *from;
    size_t to_pitch, from_pitch, width, height;
    CUstream awaited; /* the item waits until this stream has done `count` items */
    uint64_t count;
    void *garbage;
} Item;
struct CUstream_st { CUcontext context; Item *first, *last; uint64_t queued, done; int held; };
struct CUevent_st { CUcontext context; CUstream stream; uint64_t count; };
struct CUctx_st { int ordinal; struct CUstream_st legacy; };
typedef struct { char *address, *memory; size_t size; CUcontext context; } Allocation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct CUctx_st contexts[DEVICES];
static CUstream streams[MOST];
static Allocation allocations[MOST]; /* pinned memory has `address == memory` */
static int stream_count, allocation_count, initialized, broken;
static __thread CUcontext stack[16];
static __thread int depth;
static __thread unsigned capture_mode;
int standin_capturing; /* as if some thread were capturing a graph in the global mode */
size_t standin_pinned_bytes, standin_pageable_copies, standin_copies, standin_copied_bytes;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static void *run_streams(void *unused) {
    pthread_mutex_lock(&lock);
    for (;;) {
        int worked = 0, lagging = 0;
        for (int index = 0; index < stream_count; index++) {
            CUstream stream = streams[index];
            Item *item = stream->first;
            if (!item || stream->held || (item->awaited && item->awaited->done < item->count)) continue;
            if (item->due > now()) { lagging = 1; continue; }
            pthread_mutex_unlock(&lock);
            for (size_t row = 0; row < item->height; row++)
                memcpy(item->to + row * item->to_pitch, item->from + row * item->from_pitch, item->width);
            pthread_mutex_lock(&lock);
            stream->first = item->next;
            stream->done++;
            free(item->garbage);
            free(item);
            worked = 1;
        }
        if (worked) pthread_cond_broadcast(&changed);
        else if (!lagging) pthread_cond_wait(&changed, &lock);
        else {
            pthread_mutex_unlock(&lock);
            nanosleep(&(struct timespec){0, LAG_NS / 2}, NULL);
            pthread_mutex_lock(&lock);
        }
    }
    return unused;
}

static void queue(CUstream stream, Item given) {
    Item *item = memcpy(malloc(sizeof given), &given, sizeof given);
    item->due += now() + LAG_NS;
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = item;
    stream->last = item;
    stream->queued++;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

static void finish(CUstream stream) {
    pthread_mutex_lock(&lock);
    for (uint64_t count = stream->queued; stream->done < count;) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

static CUresult query(CUstream stream, uint64_t *count) {
    if (standin_capturing && capture_mode == GLOBAL_MODE) return CAPTURE_UNSUPPORTED;
    pthread_mutex_lock(&lock);
    CUresult result = broken ? LAUNCH_FAILED : stream->done < *count ? NOT_READY : 0;
    pthread_mutex_unlock(&lock);
    return result;
}

static void add_stream(CUstream stream, CUcontext context) {
    stream->context = context;
    pthread_mutex_lock(&lock);
    streams[stream_count++] = stream;
    pthread_mutex_unlock(&lock);
}

static Allocation *find(CUdeviceptr address) {
    for (int index = allocation_count - 1; index >= 0; index--)
        if (address - (CUdeviceptr)allocations[index].address < allocations[index].size)
            return &allocations[index];
    return NULL;
}

#define CONTEXT stack[depth - 1]
#define NEED_CONTEXT if (!depth) return INVALID_CONTEXT
/* 0, 1 and 2 are the default streams. */
#define NEED_STREAM NEED_CONTEXT; if ((uintptr_t)stream <= 2) stream = &CONTEXT->legacy; \
    if (stream->context != CONTEXT) return INVALID_HANDLE

CUresult cuInit(unsigned flags) {
    pthread_t thread;
    if (flags) return INVALID_VALUE;
    if (__atomic_exchange_n(&initialized, 1, __ATOMIC_SEQ_CST)) return 0;
    for (int index = 0; index < DEVICES; index++) {
        contexts[index].ordinal = index;
        add_stream(&contexts[index].legacy, &contexts[index]);
    }
    return pthread_create(&thread, NULL, run_streams, NULL) ? NO_MEMORY : 0;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
    *name = error == INVALID_VALUE     ? "CUDA_ERROR_INVALID_VALUE"
            : error == INVALID_DEVICE  ? "CUDA_ERROR_INVALID_DEVICE"
            : error == INVALID_CONTEXT ? "CUDA_ERROR_INVALID_CONTEXT"
            : error == INVALID_HANDLE  ? "CUDA_ERROR_INVALID_HANDLE"
            : error == LAUNCH_FAILED   ? "CUDA_ERROR_LAUNCH_FAILED" : NULL;
    return *name ? 0 : INVALID_VALUE;
}

CUresult cuDeviceGetCount(int *count) { *count = DEVICES; return initialized ? 0 : NOT_INITIALIZED; }

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    *device = ordinal;
    return !initialized ? NOT_INITIALIZED : ordinal < 0 || ordinal >= DEVICES ? INVALID_DEVICE : 0;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    *value = MAX_PITCH;
    return attribute == 11 && device < DEVICES ? 0 : INVALID_VALUE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = &contexts[device];
    return 0;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
    if (!context || depth == 16) return INVALID_CONTEXT;
    stack[depth++] = context;
    return 0;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) { NEED_CONTEXT; *context = stack[--depth]; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { NEED_CONTEXT; *device = CONTEXT->ordinal; return 0; }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    unsigned previous = capture_mode;
    capture_mode = *mode, *mode = previous;
    return 0;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *asked, void **answers, CUdeviceptr address) {
    Allocation *found = find(address);
    for (unsigned index = 0; index < count; index++) {
        if (asked[index] == 1) *(CUcontext *)answers[index] = found ? found->context : NULL;
        else if (asked[index] == 2) *(unsigned *)answers[index] = found ? 1 + (found->address != found->memory) : 0;
        else if (asked[index] == 9) *(int *)answers[index] = found ? found->context->ordinal : -2;
        else return INVALID_VALUE;
    }
    return 0;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    NEED_CONTEXT;
    if (flags != 1) return INVALID_VALUE; /* only streams that ignore the legacy stream are here */
    add_stream(*stream = calloc(1, sizeof **stream), CONTEXT);
    return 0;
}

CUresult cuStreamQuery(CUstream stream) { NEED_STREAM; return query(stream, &stream->queued); }
CUresult cuStreamSynchronize(CUstream stream) { NEED_STREAM; finish(stream); return 0; }

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
    NEED_STREAM;
    queue(stream, (Item){.awaited = event->stream, .count = event->count});
    return flags ? INVALID_VALUE : 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    NEED_CONTEXT;
    (*event = calloc(1, sizeof **event))->context = CONTEXT;
    return flags > 3 ? INVALID_VALUE : 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    NEED_STREAM;
    if (event->context != CONTEXT) return INVALID_HANDLE;
    event->stream = stream, event->count = stream->queued;
    return 0;
}

CUresult cuEventQuery(CUevent event) { NEED_CONTEXT; return event->stream ? query(event->stream, &event->count) : 0; }

static char *allocate(size_t size, int pinned) {
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    char *address = pinned ? memory : mmap(NULL, size + 1, PROT_NONE, flags, -1, 0);
    pthread_mutex_lock(&lock);
    allocations[allocation_count] = (Allocation){address, memory, size, CONTEXT};
    allocation_count++;
    pthread_mutex_unlock(&lock);
    return address;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t size) {
    NEED_CONTEXT;
    *address = size ? (CUdeviceptr)allocate(size, 0) : 0;
    return size ? 0 : INVALID_VALUE;
}

CUresult cuMemHostAlloc(void **address, size_t size, unsigned flags) {
    NEED_CONTEXT;
    *address = allocate(size, 1);
    standin_pinned_bytes += size;
    return flags > 7 ? INVALID_VALUE : 0;
}

/* Where the bytes really are, or NULL if they reach outside their allocation. */
static char *locate(CUdeviceptr address, size_t reach, int *pageable) {
    Allocation *found = find(address);
    if (!found) return *pageable = 1, (char *)address;
    size_t offset = address - (CUdeviceptr)found->address;
    return offset + reach > found->size ? NULL : found->memory + offset;
}

static CUresult copy(CUdeviceptr to, size_t to_pitch, CUdeviceptr from, size_t from_pitch, size_t width,
                     size_t height, CUstream stream) {
    int pageable = 0;
    NEED_STREAM;
    if (broken) return LAUNCH_FAILED;
    Item item = {.to_pitch = to_pitch, .from_pitch = from_pitch, .width = width, .height = height};
    item.to = locate(to, (height - 1) * to_pitch + width, &pageable);
    item.from = locate(from, (height - 1) * from_pitch + width, &pageable);
    if (!item.to || !item.from) return INVALID_VALUE;
    standin_copies++, standin_copied_bytes += width * height, standin_pageable_copies += pageable;
    queue(stream, item);
    if (pageable) finish(stream);
    return 0;
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
    return copy(to, 0, from, 0, size, 1, stream);
}

CUresult cuMemcpy2DAsync_v2(const CUDA_MEMCPY2D *rows, CUstream stream) {
    size_t width = rows->WidthInBytes;
    if (rows->srcMemoryType != 4 || rows->dstMemoryType != 4 || rows->srcPitch < width ||
        rows->dstPitch < width || rows->srcPitch > MAX_PITCH || rows->dstPitch > MAX_PITCH ||
        rows->srcXInBytes || rows->srcY || rows->dstXInBytes || rows->dstY)
        return INVALID_VALUE;
    return copy(rows->dstDevice, rows->dstPitch, rows->srcDevice, rows->srcPitch, width, rows->Height, stream);
}

/* For the tests. A kernel stores `size` bytes at `to`, no sooner than `seconds` from now. */
CUresult standin_kernel(CUstream stream, double seconds, CUdeviceptr to, const void *data, size_t size) {
    int pageable = 0;
    NEED_STREAM;
    char *own = memcpy(malloc(size + 1), data, size);
    queue(stream, (Item){.due = seconds * 1e9, .to = locate(to, size, &pageable), .from = own,
                         .width = size, .height = size != 0, .garbage = own});
    return 0;
}

/* A stream that is held does nothing, as in a kernel that lasts until it is let go. */
void standin_hold(CUstream stream, int held) {
    if ((uintptr_t)stream <= 2) stream = &CONTEXT->legacy;
    pthread_mutex_lock(&lock);
    stream->held = held;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}

/* As after a kernel's fault, every later copy and query fails. */
void standin_break(int value) { broken = value; }
