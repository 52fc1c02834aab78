"""Python's handles on ``window.h``. ``window.py`` documents them."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap


cdef extern from "window.h":
    int64_t control_load(char* word)
    void control_store(char* word, int64_t value)
    void control_publish(char* word, int64_t value)
    int64_t control_add(char* word, int64_t amount)
    bint control_replace(char* word, int64_t old, int64_t value)
    int64_t guard_claim(char* word, int64_t holder)
    void guard_leave(char* word)
    void full_fence()

cdef extern from "shared.h":
    int process_copy(int pid, char* here, int64_t there, size_t nbytes, bint outward)

ATOMIC = True


cdef class Control:
    def __cinit__(self, Span memory not None):
        if <size_t>memory.writable_at(0, 8) % 8:
            raise ValueError("shared words must be aligned to 8 bytes")
        self.memory = Span()
        self.memory.narrow(memory, 0, memory.nbytes)

    cdef inline char* word(self, Py_ssize_t index) except NULL:
        if <size_t>index >= <size_t>self.memory.nbytes // 8:
            raise IndexError("no such control word")
        return self.memory.data + 8 * index

    cpdef int64_t claim(self, int64_t holder) noexcept:
        return guard_claim(self.memory.data, holder)

    cpdef void leave(self) noexcept:
        guard_leave(self.memory.data)

    cpdef int64_t load(self, Py_ssize_t index) except? -1:
        return control_load(self.word(index))

    cpdef int store(self, Py_ssize_t index, int64_t value) except -1:
        control_store(self.word(index), value)
        return 0

    cpdef int publish(self, Py_ssize_t index, int64_t value) except -1:
        control_publish(self.word(index), value)
        return 0

    cpdef int64_t add(self, Py_ssize_t index, int64_t amount) except? -1:
        return control_add(self.word(index), amount)

    cpdef bint replace(self, Py_ssize_t index, int64_t old, int64_t value) except -1:
        return control_replace(self.word(index), old, value)


cpdef int64_t address_of(Span span) except -1:
    return <size_t>span.data if span.nbytes else 0


cpdef bint copy_process(int pid, int64_t address, Span here, Py_ssize_t offset, Py_ssize_t nbytes,
                        bint outward) except -1:
    cdef char* start = here.at(offset, nbytes) if outward else here.writable_at(offset, nbytes)
    return process_copy(pid, start, address, nbytes, outward) == 0


cpdef void fence() noexcept:
    full_fence()


cdef class Mapping:
    """Python's ``mmap`` would keep a descriptor open for each window of each neighbour."""

    cdef void* start
    cdef Py_ssize_t nbytes

    def __cinit__(self, int descriptor, Py_ssize_t nbytes):
        cdef void* start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0)
        if start == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.start, self.nbytes = start, nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.start, self.nbytes, False, flags)

    def __dealloc__(self):
        if self.nbytes:
            munmap(self.start, self.nbytes)


def map_file(descriptor, nbytes):
    return Span(Mapping(descriptor, nbytes))
