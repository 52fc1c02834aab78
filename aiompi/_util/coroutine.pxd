from aiompi.leaf cimport lock, objects


cdef class InlineCoroutine:
    cdef str _name
    cdef object _inner
    cdef bint _awaited, _started

    cdef object _setup(self, str name)
    cdef object _begin(self)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef bint _needs_close(self) except -1
    cdef object _start(self)


cdef object _step(InlineCoroutine coroutine)
cdef object _inner_of(InlineCoroutine coroutine)
cdef void _enter() noexcept
cdef void _leave() noexcept


cdef class LockedCoroutine(InlineCoroutine):
    cdef object _body
    cdef bint _needs_loop

    cdef object _begin(self)
    cdef object _cancel_unstarted(self)
    cdef bint _needs_close(self) except -1


cdef class CallCoroutine(InlineCoroutine):
    cdef object _body, _if_unstarted, _loop
    cdef list _cleanups

    cdef object _setup(self, str name)
    cdef object _begin(self)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef bint _needs_close(self) except -1


cdef object _run_all(list cleanups)
