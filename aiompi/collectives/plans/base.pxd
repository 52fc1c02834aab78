cimport cython

from aiompi.collectives.call cimport Call
from aiompi.datatypes.buffers cimport Buffer, names_in_place
from aiompi.datatypes.decoder cimport decode_spec
from aiompi.leaf cimport ints

cdef list PLANS
cdef object ndarray


cdef class Plan:
    cdef int kind, collective
    cdef Py_UCS4 form

    cdef object run(self, Call call, object first, object second, object third, object fourth)


@cython.locals(plan=Plan)
cpdef Plan plan_for(int kind)
cpdef Buffer parse(Call call, Buffer memory, object spec, bint writable)
cpdef object bad_argument(Call call, object complaint, int error_class)
cpdef object name_call(Call call, object error)
@cython.locals(rank=int)
cpdef int find_root(Call call, int kind, object root) except -2
cdef int _find_other_root(Call call, int kind, object root) except -2
cpdef bint is_in_place(Call call, object spec) except -1
cpdef list one_for_each(Call call, object objects, Py_ssize_t count)
