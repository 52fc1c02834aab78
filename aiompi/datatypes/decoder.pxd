cimport cython

from aiompi._util.free_list cimport FreeList
from aiompi.datatypes.buffers cimport (Buffer, NoncontiguousBuffer, items_of, overlapping,
                                       own_datatype, view_dataloop)
from aiompi.datatypes.dataloop cimport Dataloop, DatatypeHandle, ItemLayout
from aiompi.leaf cimport blocking, objects
from aiompi.leaf.memory cimport count_of, ndim_of, number_of, order_of, shape_code

cdef object ndarray
cdef list DATATYPES
cdef dict BY_CODE
cdef FreeList FREE_BUFFERS
cdef int NOT_AN_ARRAY, C_ORDER, FORTRAN_ORDER, STRIDED, FORTRAN, UNTYPED, UNCHECKED
cdef DatatypeHandle BYTE, UNSIGNED_CHAR


@cython.locals(memory=Buffer)
cpdef Buffer parse_buffer(object spec, bint writable)
cpdef object recycle_buffer(Buffer buffer)
cpdef Buffer decode_spec(Buffer memory, object spec, bint writable)
@cython.locals(datatype=DatatypeHandle)
cpdef DatatypeHandle committed_datatype(object given)
cpdef Buffer decode(object source, DatatypeHandle datatype, Py_ssize_t count, Py_ssize_t offset,
                    bint writable)
cdef Buffer _decode_list(Buffer memory, object spec, bint writable)
cpdef Buffer decode_into(Buffer memory, object source, DatatypeHandle datatype, Py_ssize_t count,
                         Py_ssize_t offset, bint writable)
cdef Buffer _decode_numbers(Buffer memory, object source, DatatypeHandle datatype,
                            Py_ssize_t count, Py_ssize_t offset, bint writable)
cdef Buffer _unchecked(Buffer buffer, object source, DatatypeHandle datatype)
@cython.locals(own=DatatypeHandle, buffer=Buffer, number=int, order=int, bare=bint, retyped=bint)
cdef Buffer _decode_any(Buffer memory, object source, DatatypeHandle datatype, Py_ssize_t count,
                        Py_ssize_t offset, bint writable)
cdef Buffer _items_in_block(Buffer block, ItemLayout item_layout, Py_ssize_t count,
                            Py_ssize_t offset, bint writable)
cdef Buffer _items_in_view(Buffer memory, Dataloop dataloop, ItemLayout item_layout,
                           Py_ssize_t count, Py_ssize_t offset, bint writable)
@cython.locals(buffer=NoncontiguousBuffer)
cdef Buffer _select(Buffer memory, Py_ssize_t low, Dataloop dataloop, Py_ssize_t start,
                    Py_ssize_t size, bint writable)
