cpdef bint in_call() noexcept
