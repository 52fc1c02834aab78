cimport cython

from aiompi.datatypes.buffers cimport Buffer, NoncontiguousBuffer
from aiompi.datatypes.dataloop cimport DatatypeHandle
from aiompi.leaf.memory cimport Span
from aiompi.ops.reducer cimport OpBase, Reducer

cdef int SWAP_CODE
cdef list KNOWN


@cython.final
cdef class AccumulateOp:
    cdef readonly int code
    cdef readonly bint compares, writes
    cdef readonly Py_ssize_t unit
    cdef readonly object name, element
    cdef Reducer reducer
    cdef set fitting_dtypes

    cdef bint has_wrong_type(self, object dtype) except -1
    cdef Py_ssize_t operand_size(self, Py_ssize_t nbytes) noexcept
    @cython.locals(scattered=NoncontiguousBuffer, written=bint)
    cdef bint apply(self, Span memory, Py_ssize_t offset, Span operand, Py_ssize_t operand_at,
                    Buffer result, Py_ssize_t result_at, Py_ssize_t nbytes) except -1


@cython.locals(checked=OpBase, key=Py_ssize_t, update=AccumulateOp)
cpdef AccumulateOp find_accumulate(object op, DatatypeHandle datatype)
@cython.locals(key=Py_ssize_t, update=AccumulateOp)
cpdef AccumulateOp find_swap(DatatypeHandle datatype)
