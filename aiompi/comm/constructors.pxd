cimport cython
from libc.stdint cimport int64_t

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.constructors cimport Callbacks, Constructor
from aiompi.comm.base cimport CommBase
from aiompi.core.context cimport Context, RankMap
from aiompi.core.context_table cimport ContextTable

cdef int ORDINARY
cdef object CommAttributes, INFO_NULL, Properties, Recovery, ref, run_constructor
cdef int64_t WORLD_CONTEXT, SELF_CONTEXT


@cython.final
cdef class CommSharedState:
    cdef Context context
    cdef object kind
    cdef public dict attributes
    cdef object __weakref__

    cdef object setup(self, Context context, object kind)


cdef class ConstructorCoroutine(InlineCoroutine):
    cdef Constructor _constructor
    cdef InlineCoroutine _call
    cdef object _handle
    cdef bint _as_request

    cdef object setup(self, Constructor constructor, InlineCoroutine call, bint as_request)
    cdef object _begin(self)
    @cython.locals(made=CommBase)
    cpdef object _on_success(self, object value)
    cpdef object _on_failure(self, object error)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef bint _needs_close(self) except -1


cdef class Duplicate(Constructor):
    cdef CommBase comm, handle
    cdef object info, hints
    cdef bint returns_handle

    cdef object check(self)
    cdef object share(self, Call call)
    cdef object build(self, object objects)


cdef class SameArguments(Constructor):
    cdef object on_check, on_build, text, arguments
    cdef int rank

    cdef object share(self, Call call)
    cdef object describe(self)
    cdef int shown_rank(self) except -1
    cdef object build(self, object objects)


@cython.locals(shared=CommSharedState)
cpdef object bind_handle(CommBase handle, Context context)
@cython.locals(shared=CommSharedState)
cdef bint _has_attributes(Context context) except -1
@cython.locals(context=Context)
cpdef object free_handle(CommBase handle)
@cython.locals(handle=CommBase)
cpdef CommBase new_handle(Context context, object kind)
cpdef str call_name(object name, Context context)
cpdef object checked_hints(object info)
@cython.locals(coroutine=ConstructorCoroutine, parent=CommBase)
cpdef object start(Constructor constructor, object tag, bint as_request=*)
@cython.locals(constructor=Duplicate, coroutine=ConstructorCoroutine)
cpdef object duplicate(CommBase comm, object name, object info, object tag, bint as_request)
cdef object _set_origin(Context context, int64_t origin)
cdef Context _duplicate_context(Context context, object identifier, object hints)
@cython.locals(place=Py_ssize_t, rank=Py_ssize_t)
cpdef object processes_at(Context context, list ranks)
@cython.locals(table=ContextTable, context=Context)
cpdef Context new_context(Context parent, object identifier, object members, object remote=*,
                          object hints=*, object topology=*)
@cython.locals(table=ContextTable)
cpdef object release(Context context)
