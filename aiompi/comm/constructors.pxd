cimport cython
from libc.stdint cimport int64_t

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.comm.base cimport CommBase
from aiompi.core.context cimport Context, RankMap
from aiompi.core.context_table cimport ContextTable

cdef int ORDINARY
cdef int64_t WORLD_CONTEXT, SELF_CONTEXT


@cython.final
cdef class CommSharedState:
    cdef Context context
    cdef object kind
    cdef public dict attributes
    cdef object __weakref__

    cdef object setup(self, Context context, object kind)


cdef class ConstructorCoroutine(InlineCoroutine):
    cdef Context _context
    cdef InlineCoroutine _call
    cdef object _handle
    cdef list _origins
    cdef bint _as_request

    cdef object setup(self, Context context, InlineCoroutine call, list origins, bint as_request)
    cdef object _begin(self)
    cpdef object _on_success(self, object value)
    cpdef object _on_failure(self, object error)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef bint _needs_close(self) except -1


@cython.locals(shared=CommSharedState)
cpdef object bind_handle(CommBase handle, Context context)
@cython.locals(shared=CommSharedState)
cdef bint _has_attributes(Context context) except -1
@cython.locals(context=Context)
cpdef object free_handle(CommBase handle)
@cython.locals(handle=CommBase)
cpdef CommBase new_handle(Context context, object kind)
cpdef str call_name(object name, Context context)
@cython.locals(coroutine=ConstructorCoroutine, origins=list, parent=CommBase)
cdef ConstructorCoroutine _constructor_call(Context context, object name, object tag,
                                            bint as_request, object plan, object kind,
                                            object share, object build)
cdef object _set_origin(Context context, int64_t origin)
cdef Context _duplicate_context(Context context, object identifier, object hints)
@cython.locals(place=Py_ssize_t, rank=Py_ssize_t)
cpdef object processes_at(Context context, list ranks)
@cython.locals(table=ContextTable, context=Context)
cpdef Context new_context(Context parent, object identifier, object members, object remote=*,
                          object hints=*, object topology=*)
cpdef Context subgroup_context(Context parent, object purpose, object members)
cpdef Context subgroup_context_with_id(Context parent, object identifier, object ordered)
cpdef str refused_groups(Context parent)
cpdef object configure(Context context, object group, object errhandler)
@cython.locals(table=ContextTable)
cpdef object release(Context context)
