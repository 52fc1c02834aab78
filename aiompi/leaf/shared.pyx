"""Python's handles on ``shared.h``. ``shared.pyi`` documents them."""

import os


cdef extern from "shared.h":
    enum: RING_EMPTY, RING_CORRUPT
    bint ring_has_room(ring_t* ring, uint64_t nbytes)
    bint ring_push(ring_t* ring, const char* header, const char* payload, uint64_t nbytes)
    int64_t ring_peek(ring_t* ring, char* header)
    bint ring_has_record(ring_t* ring, int tries)
    void ring_prefetch_stamp(ring_t* ring)
    bint ring_pop(ring_t* ring)
    int64_t word_load(char* word)
    int64_t word_exchange(char* word, int64_t value)
    int64_t word_add(char* word, int64_t amount)
    int process_copy(int pid, char* here, uint64_t there, size_t nbytes, bint outward)
    void process_allow_copies(int pid)


cdef Span aligned(Span memory, Py_ssize_t offset, Py_ssize_t nbytes):
    cdef Span part = Span()
    if <size_t>memory.writable_at(offset, nbytes) % 8:
        raise ValueError("shared words must be aligned to 8 bytes")
    part.narrow(memory, offset, nbytes)
    return part


cdef class Ring:
    def __cinit__(self, Span memory not None, Word tail not None, Py_ssize_t header_size):
        if memory.nbytes < 1024 or memory.nbytes & (memory.nbytes - 1):
            raise ValueError(f"a ring's size is a power of two from 1024, not {memory.nbytes}")
        if not 0 <= header_size <= 128:
            raise ValueError(f"a ring's header has at most 128 bytes, not {header_size}")
        self.memory = aligned(memory, 0, memory.nbytes)
        self.tail = tail
        self.ring.data = memory.data
        self.ring.tail = tail.word
        self.ring.capacity = memory.nbytes
        self.ring.header_size = header_size

    cpdef bint push(self, Span header, Span payload, Py_ssize_t offset, Py_ssize_t nbytes) except -1:
        if nbytes > <Py_ssize_t>self.ring.capacity // 4:
            raise ValueError(f"{nbytes} bytes are more than a quarter of the ring")
        return ring_push(&self.ring, header.at(0, self.ring.header_size),
                         payload.at(offset, nbytes), nbytes)

    cpdef bint has_room(self, Py_ssize_t nbytes) noexcept:
        return ring_has_room(&self.ring, nbytes)

    cpdef Py_ssize_t peek(self, Span header, int tries=1) except -2:
        if not ring_has_record(&self.ring, tries):
            return -1
        cdef int64_t nbytes = ring_peek(&self.ring, header.writable_at(0, self.ring.header_size))
        if nbytes == RING_EMPTY:
            return -1
        if nbytes == RING_CORRUPT:
            raise ValueError("a record reaches outside its ring")
        self.payload_offset = self.ring.payload_offset
        return nbytes

    cpdef void prefetch(self) noexcept:
        ring_prefetch_stamp(&self.ring)

    cpdef bint pop(self) noexcept:
        return ring_pop(&self.ring)


cdef class Word:
    def __cinit__(self, Span memory not None, Py_ssize_t offset):
        self.memory = aligned(memory, offset, 8)
        self.word = self.memory.data

    cpdef int64_t load(self) noexcept:
        return word_load(self.word)

    cpdef int64_t exchange(self, int64_t value) noexcept:
        return word_exchange(self.word, value)

    cpdef int64_t add(self, int64_t amount) noexcept:
        return word_add(self.word, amount)


cpdef size_t address(Span span) except? 0:
    return <size_t>span.data


cpdef int copy_across(int pid, Span here, uint64_t there, Py_ssize_t offset, Py_ssize_t nbytes,
                      bint outward) except -1:
    cdef char* start = here.at(offset, nbytes) if outward else here.writable_at(offset, nbytes)
    cdef int failure = process_copy(pid, start, there + offset, nbytes, outward)
    if failure:
        raise OSError(failure, os.strerror(failure))
    return 0


def allow_copies(int pid):
    process_allow_copies(pid)
