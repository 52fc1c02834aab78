cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.constructors cimport Constructor
from aiompi.comm.constructors cimport (call_name, checked_hints, new_context, new_handle,
                                       processes_at, start)
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id, digest_of
from aiompi.leaf cimport ints

cdef int COLOUR, KEY, EXTRA, UNDEFINED, COMM_TYPE_HW_GUIDED, COMM_TYPE_RESOURCE_GUIDED
cdef dict SPLIT_TYPES

@cython.locals(number=int64_t)
cdef int64_t _integer(object value, object what) except? -1


cdef class Split(Constructor):
    cdef object handle_class, given, given_key
    cdef Context whole
    cdef int64_t colour, key, extra

    cdef object check(self)
    cdef object share(self, Call call)
    cdef object build(self, object objects)
    cdef Context _own_part(self)
    @cython.locals(ranks=list, first=Py_ssize_t, end=Py_ssize_t, rank=Py_ssize_t, in_order=bint,
                   key=int64_t, last_key=int64_t)
    cdef object _members(self, object group, int64_t colour)


cdef class SplitType(Split):
    cdef object info

    @cython.locals(which=int64_t)
    cdef object check(self)
    @cython.locals(rank=Py_ssize_t, which=int64_t, colour=int64_t, asked=dict, first_on=dict)
    cdef object build(self, object objects)


cdef class Create(Split):
    cdef list ranks

    @cython.locals(ranks=list, place=Py_ssize_t, rank=Py_ssize_t)
    cdef object check(self)
    @cython.locals(rank=Py_ssize_t, present=dict, digest=object)
    cdef bint integers_match(self) except -1
    cdef object describe(self)
    cdef object raise_mismatch(self, list descriptions)
    @cython.locals(rank=Py_ssize_t)
    cdef object build(self, object objects)


@cython.locals(made=Split)
cpdef object split(Context context, object color, object key, object tag, object kind)
@cython.locals(made=SplitType)
cpdef object split_type(Context context, object which, object key, object info, object tag,
                        object kind)
@cython.locals(made=Create)
cpdef object create(Context context, object group, object tag, object kind)
cpdef list ranks_in(Context context, object group, object what)
cdef object check_groups(list shares)
cpdef object check_sides(Context context, object name, object label, list arguments)
