cimport cython

from aiompi.datatypes.buffers cimport Buffer, layout_of
from aiompi.datatypes.dataloop cimport DatatypeHandle
from aiompi.datatypes.decoder cimport decode, parse_buffer
from aiompi.leaf.memory cimport count_of

cdef DatatypeHandle BYTE


@cython.locals(nbytes=Py_ssize_t, start=Py_ssize_t)
cpdef object transfer(DatatypeHandle datatype, object items, object packed, object position,
                      bint unpack, bint external)
cdef Buffer _items(DatatypeHandle datatype, object spec, bint writable)
cdef Buffer _stream(object spec, bint writable)
@cython.locals(copy=Buffer)
cdef Buffer _copy_of(Buffer buffer)
