from aiompi.leaf.memory cimport Span

ctypedef int (*Transfer)(void*, void*, int) noexcept
ctypedef void* (*NewBio)(void*, int) noexcept
ctypedef long (*SetEof)(void*, int) noexcept
ctypedef void (*SetBio)(void*, void*, void*) noexcept
ctypedef int (*ShouldRetry)(void*) noexcept
ctypedef void (*ClearErrors)() noexcept


cdef class RecordLayer:
    cdef object owner
    cdef Span source
    cdef void* ssl
    cdef void* input
    cdef void* output
    cdef Transfer ssl_read, ssl_write, bio_read
    cdef NewBio new_bio
    cdef SetEof set_eof
    cdef SetBio set_bio
    cdef ShouldRetry should_retry
    cdef ClearErrors clear_errors

    cpdef bint encrypt(self, Span source, Py_ssize_t offset, int nbytes) except -1
    cpdef int take_output(self, Span target, Py_ssize_t offset) except -1
    cpdef object feed(self, Span source, int nbytes)
    cpdef int decrypt(self, Span target, Py_ssize_t offset, int nbytes) except -1
    cpdef bint wants_input(self) except -1
