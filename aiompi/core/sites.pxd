cdef object last_user_code
cdef tuple last_site

cpdef tuple caller_site()
