from libc.stdint cimport int64_t


cdef class Span:
    cdef object owner
    cdef char* data
    cdef readonly Py_ssize_t nbytes
    cdef readonly bint readonly

    cdef inline char* at(self, Py_ssize_t offset, Py_ssize_t nbytes) except NULL:
        if offset < 0 or nbytes < 0 or nbytes > self.nbytes - offset:
            self.refuse(offset, nbytes)
        return self.data + offset

    cdef inline char* writable_at(self, Py_ssize_t offset, Py_ssize_t nbytes) except NULL:
        if offset < 0 or nbytes < 0 or nbytes > self.nbytes - offset or (self.readonly and nbytes):
            self.refuse(offset, nbytes)
        return self.data + offset

    cdef int refuse(self, Py_ssize_t offset, Py_ssize_t nbytes) except -1
    cpdef void release(self) noexcept
    cpdef object hold(self, object owner)
    cpdef int hold_numbers(self, object source) except -2
    cpdef Py_ssize_t hold_extent(self, object array) except -1
    cpdef int hold_buffer(self, object source) except -2
    cpdef object allocate(self, Py_ssize_t nbytes)
    cpdef void freeze(self) noexcept
    cpdef object narrow(self, Span source, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef object view(self, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef bytes read(self, Py_ssize_t offset, Py_ssize_t nbytes)
    cpdef int write(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                    Py_ssize_t nbytes) except -1
    cpdef int write_blocks(self, Py_ssize_t offset, Py_ssize_t stride, Span source,
                           Py_ssize_t source_offset, Py_ssize_t source_stride, Py_ssize_t count,
                           Py_ssize_t width, bint reverse) except -1
    cpdef Py_ssize_t copy_runs(self, Py_ssize_t origin, Span packed, Py_ssize_t base, Span table,
                               Py_ssize_t first, Py_ssize_t stop, bint unpack) except -1
    cpdef int64_t word(self, Py_ssize_t offset) except? -1
    cpdef int set_word(self, Py_ssize_t offset, int64_t value) except -1
    cpdef bint overlaps(self, Span other)
    cpdef bint combine(self, Py_ssize_t offset, Span left, Py_ssize_t left_offset, Span right,
                       Py_ssize_t right_offset, Py_ssize_t nbytes, int kernel) except -1
    cpdef int convert(self, Py_ssize_t offset, Span source, Py_ssize_t source_offset,
                      Py_ssize_t count, bint bfloat, bint widen) except -1


cdef class Words(Span):
    cdef public int64_t w0, w1, w2, w3, w4, w5, w6


cpdef int order_of(object source) noexcept
cpdef int number_of(object array) except -2
cpdef object dtype_of(object array)
cpdef int ndim_of(object array) except -1
cpdef Py_ssize_t length_along(object array, int axis) except -1
cpdef Py_ssize_t stride_along(object array, int axis) except? -1
cpdef int64_t shape_code(object array) except? -1
cpdef Py_ssize_t count_of(object value) except -2
