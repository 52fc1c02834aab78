cimport cython

from aiompi._util.coroutine cimport CallCoroutine, InlineCoroutine
from aiompi.core.operation cimport Operation
from aiompi.leaf cimport ints, objects
from aiompi.leaf.window cimport fence
from aiompi.rma.op_queue cimport OpQueue, RmaOp
from aiompi.rma.operations cimport WinCall, WinOperations, WinStep
from aiompi.rma.origin cimport OriginQueue
from aiompi.rma.state cimport WindowState

cdef int EXCLUSIVE, SHARED, NOCHECK, NOSUCCEED, FENCE, START, EXPOSURE, LOCK, LOCK_ALL
cdef int BARRIER, COMPLETE, POST, DYNAMIC, SYNCS_PER_POLL
cdef object Group


cdef int check_assertion(WindowState window, object name, object assertion) except -1
cdef int check_closed(WindowState window, object name, int epochs) except -1
cdef list ranks_of(WindowState window, object name, object group)


@cython.final
cdef class NoticeWait(RmaOp):
    pass


@cython.locals(wait=NoticeWait)
cdef Operation wait_for_notices(WindowState window, object name, int kind, list ranks)
@cython.locals(checked=bint, waiting=Operation)
cdef Operation request_lock(WindowState window, object name, int rank, bint exclusive, int modes)
@cython.locals(rank=int)
cdef object take_locks(WindowState window, object name, int first, int stop, bint exclusive,
                       int modes)
@cython.locals(queue=OriginQueue)
cdef object _give_up_locks(WindowState window, int first, int stop, bint fenced)
@cython.locals(rank=int)
cdef int _open_epochs(WindowState window, object name, int first, int stop) except -1
cdef int _check_not_freed(WindowState window, object name) except -1


cdef class FenceCoroutine(CallCoroutine):
    cdef WinOperations _win
    cdef WindowState _window
    cdef InlineCoroutine _barrier
    cdef int _modes
    cdef bint _in_barrier, _ordered
    cdef Operation _served
    cdef object _failure

    cdef object setup(self, WinOperations win, WindowState window, int modes)
    cdef object _find_loop(self)
    cdef object _cancel_unstarted(self)
    @cython.locals(queue=OriginQueue, flushed=bint)
    cdef object _begin(self)
    @cython.locals(queue=OriginQueue)
    cdef int _enter_barrier(self) except -1
    cdef bint _run_barrier(self) except -1
    cdef Operation _unserved(self)
    cdef object _abort(self, object error)
    cdef int _end(self) except -1


cdef FenceCoroutine last_fence

cdef bint _barrier_follows_requests(WindowState window) except -1


@cython.final
cdef class LockedBlock:
    cdef WinEpochs win
    cdef WindowState window
    cdef OriginQueue queue
    cdef tuple arguments


cdef class WinEpochs(WinOperations):
    @cython.locals(call=WinCall, typed=WinCall)
    cdef WinCall _opening(self, str name, WinStep run, object rank, object assertion,
                          object lock_type)


@cython.locals(coroutine=FenceCoroutine, typed=FenceCoroutine)
cdef object _new_fence(WinOperations win, WindowState window, int modes)
cdef InlineCoroutine _next_fence(WindowState window)
@cython.locals(kind=int)
cdef bint _is_exclusive(WindowState window, object lock_type) except -1
cdef object _lock(WindowState window, str name, WinCall call)
cdef object _lock_all(WindowState window, str name, WinCall call)
cdef object _unlock(WindowState window, str name, WinCall call)
@cython.locals(queue=OriginQueue)
cdef object _unlock_all(WindowState window, str name, WinCall call)
@cython.locals(queue=OriginQueue, remote=bint, waits_for_lock=bint)
cdef object _flush_all(WindowState window, str name, WinCall call)
cdef object _sync(WindowState window, str name, WinCall call)
cdef object _post(WindowState window, str name, WinCall call)
cdef object _start(WindowState window, str name, WinCall call)
cdef object _undo_start(WindowState window, bint fenced)
cdef int _start_access(WindowState window, list ranks, int modes) except -1
cdef object _wait(WindowState window, str name, WinCall call)
cdef object _complete(WindowState window, str name, WinCall call)
cdef list _exposed_to(WindowState window, object name)
cdef int _end_exposure(WindowState window, list ranks) except -1
cdef object _drop_lost_origins(WindowState window, list ranks)
