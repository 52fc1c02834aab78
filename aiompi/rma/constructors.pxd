cimport cython
from libc.stdint cimport int64_t

from aiompi._util.call_site cimport caller_site
from aiompi._util.coroutine cimport CallCoroutine, InlineCoroutine
from aiompi.collectives.call cimport Call
from aiompi.collectives.plans.constructors cimport Constructor
from aiompi.comm.base cimport CommBase
from aiompi.comm.constructors cimport call_name, new_context
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span, count_of, number_of, order_of
from aiompi.rma.channel cimport zeroed
from aiompi.rma.origin cimport OriginQueue
from aiompi.rma.state cimport WindowState

cdef int C_ORDER, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_CREATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED
cdef int FLAVOR_MASK, NATIVE, NONCONTIGUOUS, ELEMENTS_SHIFT
cdef Py_ssize_t CALL, DESCRIPTOR, DTYPE, DTYPE_LENGTH, FILE_ID, FILE_SIZE, OFFSET, PROCESS, ROW
cdef Py_ssize_t SIZE, UNIT


@cython.locals(span=Span)
cpdef Span span_of(object memory, object call)
cdef object _dtype_code(object memory)


cdef class WinConstructor(Constructor):
    cdef WindowState window
    cdef Buffer row
    cdef object call, memory, disp_unit, info
    cdef int flavor
    cdef bint page_aligned

    @cython.locals(unit=object, size=object, memory=Span, window=WindowState, row=Buffer)
    cdef object share(self, Call call)
    cdef object _set_file(self, tuple address, int64_t offset)
    cdef object _open_own_memory(self, WindowState window, Span memory, bint has_neighbours)
    @cython.locals(rank=int, first=int64_t, common=int64_t, differing=int64_t, word=int64_t)
    cdef object build(self, object objects)


cdef class SharedMapping(Constructor):
    cdef WinConstructor first

    @cython.locals(ranks=object, rank=object, spacing=object)
    cdef object share(self, Call call)


cdef object _collective(CommBase comm, Constructor constructor, object tag)


cdef class CreationCoroutine(CallCoroutine):
    cdef WinConstructor _constructor
    cdef InlineCoroutine _exchange, _mapping
    cdef object _kind

    cdef object _find_loop(self)
    cdef object _cancel_unstarted(self)
    cdef object _begin(self)
    cdef object _new_handle(self)


@cython.locals(constructor=WinConstructor, second=SharedMapping, coroutine=CreationCoroutine,
               parent=Context)
cpdef object create(object coroutine_class, object kind, str name, object memory, object disp_unit,
                    object info, object comm, object tag)


cdef class FreeCoroutine(CallCoroutine):
    cdef object _handle
    cdef WindowState _window
    cdef InlineCoroutine _barrier

    cdef object _find_loop(self)
    cdef object _cancel_unstarted(self)
    @cython.locals(queue=OriginQueue)
    cdef object _begin(self)


@cython.locals(coroutine=FreeCoroutine, typed=FreeCoroutine)
cpdef object free_call(object handle, WindowState window)
@cython.locals(constructor=Constructor)
cdef object _free_barrier(WindowState window)
