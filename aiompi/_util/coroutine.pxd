cdef class CallCoroutine:
    cdef str _name
    cdef object _body, _if_unstarted, _loop, _inner
    cdef list _cleanups
    cdef bint _awaited, _started

    cdef object _setup(self, str name)
    cdef object _cancel_unstarted(self)
    cdef object _find_loop(self)
    cdef object _start(self)


cdef object _run_all(list cleanups)
