cimport cython

from aiompi.datatypes.buffers cimport Buffer, BufferChain, NoncontiguousBuffer, length_of
from aiompi.leaf.memory cimport Span

cdef Py_ssize_t ALIGNMENT, JOIN_LIMIT, JOINED_MESSAGE
cdef object ENTRY


@cython.final
cdef class Announcement(Buffer):
    pass


@cython.locals(item=Buffer, bundle=Buffer, piece=Span, position=Py_ssize_t, offset=Py_ssize_t,
               nbytes=Py_ssize_t, padding=Py_ssize_t, apart=bint, kept=bint, run=list, spans=list)
cpdef Buffer pack_bundle(list items, int element)
@cython.locals(item=Buffer, position=Py_ssize_t, size=Py_ssize_t)
cpdef list unpack_bundle(Span bundle, Py_ssize_t count)
