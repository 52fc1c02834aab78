cimport cython

from aiompi.datatypes.buffers cimport length_of, piece_of
from aiompi.leaf cimport objects
from aiompi.leaf.memory cimport Span
from aiompi.serialization.markers cimport MarkerDecoder, MarkerEncoder

cdef list _encoders, _decoders, _picklers
cdef bytes PICKLE_HEADER

@cython.locals(encoder=MarkerEncoder, stream=Span, parts=list)
cdef object _encode(object value)
@cython.locals(span=Span)
cdef object _plain_part(object part)
@cython.locals(decoder=MarkerDecoder, stream=Span)
cdef object _decode(bytes data, list parts)
cdef bint _is_private(object part, object own) except -1
cpdef Py_ssize_t size_of(object packed) except -1
cpdef bint is_pickle(object packed) except -1
