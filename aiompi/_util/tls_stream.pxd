cimport cython

from aiompi.leaf.memory cimport Span
from aiompi.leaf.openssl cimport RecordLayer
from aiompi.leaf.stream cimport Stream

cdef Py_ssize_t RECORD_SIZE, BATCH_SIZE, BUFFER_SIZE
cdef int WOULD_BLOCK, NOT_AUTHENTIC


cdef class TlsStream(Stream):
    cdef RecordLayer records
    cdef Span incoming, outgoing
    cdef Py_ssize_t sent, filled
    cdef bint failed

    @cython.locals(done=Py_ssize_t, total=Py_ssize_t, head_size=Py_ssize_t, end=Py_ssize_t,
                   error=Py_ssize_t)
    cpdef Py_ssize_t write(self, Span head, Py_ssize_t start, Py_ssize_t stop, Span body,
                           Py_ssize_t offset, Py_ssize_t nbytes) except? -1
    @cython.locals(stop=Py_ssize_t)
    cdef object _encrypt(self, Span source, Py_ssize_t offset, Py_ssize_t nbytes)
    @cython.locals(count=Py_ssize_t)
    cdef Py_ssize_t _flush(self) except? -1
    @cython.locals(count=Py_ssize_t, done=Py_ssize_t)
    cpdef Py_ssize_t read(self, Span target, Py_ssize_t offset, Py_ssize_t nbytes) except? -1
    @cython.locals(count=Py_ssize_t)
    cpdef Py_ssize_t receive_records(self) except? -1
