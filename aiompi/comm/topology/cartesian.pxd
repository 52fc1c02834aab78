cpdef list flags_of(object values, Py_ssize_t count, object what)
cpdef tuple checked_grid(object call, object dims, object periods, object size)
