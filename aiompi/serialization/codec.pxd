cimport cython

from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span
from aiompi.leaf cimport encoding
from aiompi.serialization.framing cimport frame, split
from aiompi.serialization.markers cimport MarkerEncoder, MarkerDecoder

cdef int OBJECT, FRAMED, MARKED, PICKLED, CUSTOM
cdef list CHOSEN


@cython.final
cdef class Codec:
    cdef public bint allow_pickle
    cdef MarkerEncoder encoder
    cdef MarkerDecoder decoder

    @cython.locals(encoder=MarkerEncoder, stream=Buffer)
    cpdef Buffer encode(self, object value, str call=*)
    @cython.locals(decoder=MarkerDecoder, form=int)
    cpdef object decode(self, Span payload, list parts=*)
    cdef object _unpickle(self, int form, list parts)
