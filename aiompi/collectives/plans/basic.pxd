cimport cython

from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport BufferData, Data, HalfData, buffer_data, is_fortran
from aiompi.collectives.items cimport object_data
from aiompi.collectives.plans.base cimport (Plan, bad_argument, find_root, is_in_place, name_call,
                                            parse)
from aiompi.datatypes.buffers cimport Buffer, may_be_retyped, names_in_place
from aiompi.datatypes.dataloop cimport DatatypeHandle
from aiompi.leaf cimport blocking
from aiompi.leaf.memory cimport Span
from aiompi.ops.reducer cimport OpBase, Reducer

cdef int NO_OP, NONE, ONE, FORTRAN, SHAPE_MASK
cdef Data NO_DATA
cdef Buffer NOTHING


cdef class Barrier(Plan):
    cdef object run(self, Call call, object _, object __, object ___, object ____)


cdef class Bcast(Plan):
    cdef object run(self, Call call, object spec, object root, object _, object __)


cdef class ObjectBcast(Plan):
    @cython.locals(returns=int)
    cdef object run(self, Call call, object value, object root, object _, object __)


cdef class Reduction(Plan):
    cdef bint rooted, exclusive

    @cython.locals(top=int, source=Buffer, target=Buffer, nbytes=Py_ssize_t)
    cdef object run(self, Call call, object sendbuf, object recvbuf, object op, object root)


cdef class ObjectReduction(Plan):
    cdef bint rooted, scans

    @cython.locals(top=int, code=int, returns=int, inputs=list)
    cdef object run(self, Call call, object value, object op, object root, object _)


@cython.locals(checked=OpBase)
cpdef OpBase check_op(Call call, object op)
cdef object _bad_op(Call call, object op)
cpdef int check_pair(Call call, Buffer source, Buffer target, Py_ssize_t nbytes) except -1
@cython.locals(half=HalfData, datatype=DatatypeHandle, fortran=bint)
cpdef BufferData for_reduction(Call call, BufferData data, Buffer source, Buffer target, OpBase op,
                               bint apart)
cdef Reducer _checked_reducer(Call call, OpBase op, DatatypeHandle datatype, Buffer source,
                              Buffer target)
cdef object _check_orders(Call call, Buffer source, Buffer target)
