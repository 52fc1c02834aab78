cimport cython

from aiompi.datatypes.buffers cimport Buffer
from aiompi.serialization.framing cimport frame, split
from aiompi.serialization.markers cimport MarkerEncoder, MarkerDecoder
from aiompi.leaf.memory cimport Span

cdef int OBJECT, FRAMED, MARKED, PICKLED, PLAIN_DEPTH, PLAIN_CONTAINERS, PLAIN_TEXT, LONG_BYTES, SHORT_MESSAGE
cdef object SMALLEST_INT, LARGEST_INT, unpackb


@cython.final
cdef class Codec:
    cdef public bint allow_pickle
    cdef object packer
    cdef list containers
    cdef Py_ssize_t text

    @cython.locals(mapping=dict, items=list)
    cdef bint _is_plain(self, object value, int depth) except -1
    cdef bint _is_new(self, object container, int depth) except -1
    cpdef Buffer encode(self, object value)
    @cython.locals(marker=MarkerEncoder)
    cdef Buffer _encode_any(self, object value)
    @cython.locals(buffer=Buffer)
    cdef Buffer _bare(self, object value)
    cpdef bytes pack(self, object value)
    cpdef object decode(self, Span payload, list parts=*)
