cdef object last_user_code
