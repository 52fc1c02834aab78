cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.constructors cimport Constructor
from aiompi.comm.base cimport CommBase
from aiompi.comm.constructors cimport call_name, checked_hints, new_context, new_handle, start
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id

cdef object Group, current_scope

@cython.locals(digest=int64_t)
cpdef Context subgroup_context(Context parent, int purpose, list members)
@cython.locals(subgroups=dict, context=Context)
cpdef Context subgroup_context_with_id(Context parent, object identifier, object members)
cdef int64_t _refusals(Context parent) except -1
cdef bint _is_part(list members, object whole) except -1
cpdef list checked_members(Context parent, object group, object name, object argument)
cpdef int64_t digest_members(int64_t digest, list members) except -1


cdef class CreateGroup(Constructor):
    cdef Context parent
    cdef list members
    cdef object info, hints, session, errhandler, handle_class
    cdef int64_t refusals
    cdef bint is_whole

    cdef object take(self, Context parent, object group, object info, object errhandler,
                     object kind)
    @cython.locals(parent=Context)
    cdef object start_among(self, list callers, int purpose, object name, object tag)
    cdef object check(self)
    cdef object share(self, Call call)
    cdef int shown_rank(self) except -1
    cdef object describe(self)
    cdef object show(self, list members)
    cdef object show_refusals(self)
    cdef object build(self, object objects)
    cdef object make_handle(self, list remote)


@cython.locals(parent=Context, constructor=CreateGroup)
cpdef object create_group(CommBase comm, object name, object group, object tag, object info,
                          object errhandler, object kind)
