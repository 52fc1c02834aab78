cimport cython

from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int OBJECT, FRAMED, PLAIN_DEPTH, PLAIN_CONTAINERS, LONG_BYTES, SHORT_MESSAGE
cdef object SMALLEST_INT, LARGEST_INT, unpackb


@cython.final
cdef class Codec:
    cdef public bint allow_pickle
    cdef object packer
    cdef list containers

    @cython.locals(mapping=dict, items=list)
    cdef bint _is_plain(self, object value, int depth) except -1
    cdef bint _is_new(self, object container, int depth) except -1
    @cython.locals(buffer=Buffer)
    cpdef Buffer encode(self, object value)
    cpdef bytes pack(self, object value)
    cpdef object decode(self, Span payload)
