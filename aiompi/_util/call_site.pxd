cimport cython

from aiompi.leaf cimport frames

cdef object last_user_code
cdef int last_instruction
cdef tuple last_site

cpdef bint is_user_code(object code) except -1

@cython.locals(instruction=int)
cpdef tuple caller_site()
