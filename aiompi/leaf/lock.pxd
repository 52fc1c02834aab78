cdef enum:
    ON_LOOP, BLOCKED, BACKGROUND

cpdef void enter() noexcept
cpdef bint try_enter() noexcept
cpdef void leave() noexcept
cpdef bint is_wanted() noexcept
cpdef int mode() noexcept
cpdef int set_mode(int wanted) noexcept
cpdef long release_all() noexcept
cpdef void reacquire(long token) noexcept
cpdef void note_activity() noexcept
