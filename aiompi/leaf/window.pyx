"""Python's handles on ``window.h``. ``window.py`` documents them."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap


cdef extern from "window.h":
    int64_t control_load(char* word)
    void control_store(char* word, int64_t value)
    int64_t control_add(char* word, int64_t amount)
    bint control_replace(char* word, int64_t old, int64_t value)
    int64_t guard_claim(char* word, int64_t holder)
    void guard_leave(char* word)
    void full_fence()

ATOMIC = True


cdef class Control:
    def __cinit__(self, Span memory not None):
        if <size_t>memory.writable_at(0, 8) % 8:
            raise ValueError("shared words must be aligned to 8 bytes")
        self.memory = Span()
        self.memory.narrow(memory, 0, memory.nbytes)

    cpdef int64_t claim(self, int64_t holder) noexcept:
        return guard_claim(self.memory.data, holder)

    cpdef void leave(self) noexcept:
        guard_leave(self.memory.data)

    def store(self, int index, int64_t value):
        control_store(self.memory.at(8 * <Py_ssize_t>index, 8), value)

    def add(self, int index, int64_t amount):
        return control_add(self.memory.at(8 * <Py_ssize_t>index, 8), amount)

    def replace(self, int index, int64_t old, int64_t value):
        return control_replace(self.memory.at(8 * <Py_ssize_t>index, 8), old, value)

    def nonzero(self, int first, int count):
        cdef char* words = self.memory.at(8 * <Py_ssize_t>first, 8 * <Py_ssize_t>count)
        cdef int64_t value
        cdef Py_ssize_t place
        found = []
        for place in range(count):
            value = control_load(words + 8 * place)
            if value:
                found.append((value, place))
        return found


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
