cimport cython

from aiompi._util.coroutine cimport InlineCoroutine
from aiompi.core.requests cimport Request
from aiompi.datatypes.buffers cimport Buffer
from aiompi.datatypes.decoder cimport decode_spec, parse_buffer
from aiompi.leaf cimport objects, threads
from aiompi.leaf.window cimport fence
from aiompi.ops.reducer cimport OpBase
from aiompi.rma.arguments cimport RmaAccess
from aiompi.rma.origin cimport OriginQueue
from aiompi.rma.state cimport WindowState

cdef int PUT, GET, ACCUMULATE, GET_ACCUMULATE, FETCH, SWAP
cdef OpBase NO_OP
cdef Buffer NOTHING


cdef class WinCall
ctypedef object (*WinStep)(WindowState, str, WinCall)


cdef class WinOperations:
    cdef public WindowState _window

    cdef WindowState _checked_window(self, object name)
    @cython.locals(call=WinCall, typed=WinCall)
    cdef WinCall _call(self, str name, WinStep run, object rank)
    @cython.locals(call=WinCall, typed=WinCall)
    cdef WinCall _operation(self, str name, int kind, object origin, object rank, object target)
    @cython.locals(call=WinCall, typed=WinCall)
    cdef WinCall _update(self, str name, int kind, object origin, object result, object rank,
                         object target, object op)


cdef class WinCall(InlineCoroutine):
    cdef WinStep run
    cdef WinOperations win
    cdef int kind
    cdef object rank, target, op, origin, result

    cdef object _begin(self)


cdef WinCall last_call

cdef object flush_remote(WindowState window, str name, WinCall call)
cdef object flush_local(WindowState window, str name, WinCall call)
cdef object _flush(WindowState window, str name, object rank, bint remote)
@cython.locals(queue=OriginQueue)
cdef object start(WindowState window, str name, WinCall call)
@cython.locals(data=Buffer, queue=OriginQueue)
cdef OriginQueue _check(WindowState window, str name, WinCall call)
@cython.locals(access=RmaAccess, queue=OriginQueue)
cdef object _start_on_device(WindowState window, str name, WinCall call)
@cython.locals(old=Buffer, data=Buffer, expected=Buffer, reads_only=bint)
cdef OriginQueue _decode_update(WindowState window, str name, WinCall call)
cdef Buffer _decode(Buffer memory, object spec, bint writable)
cdef bint _is_no_op(OpBase op) noexcept
