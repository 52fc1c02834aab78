cimport cython

from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span
from aiompi.leaf cimport encoding
from aiompi.serialization.framing cimport frame, split
from aiompi.serialization.markers cimport MarkerEncoder, MarkerDecoder

cdef int OBJECT, UNCHECKED, FRAMED, MARKED, PICKLED, CUSTOM
cdef list CHOSEN
cdef object dumps, loads, PROTOCOL


@cython.final
cdef class Codec:
    cdef public bint allow_pickle
    cdef MarkerEncoder encoder
    cdef MarkerDecoder decoder

    @cython.locals(encoder=MarkerEncoder, stream=Buffer)
    cpdef Buffer encode(self, object value, str call=*)
    @cython.locals(decoder=MarkerDecoder, form=int)
    cpdef object decode(self, Span payload, list parts=*)
    @cython.locals(buffer=Buffer)
    cpdef Buffer pickled(self, object value)
    cpdef object unpickled(self, Span payload)
    cdef object _unpickle(self, int form, list parts)
