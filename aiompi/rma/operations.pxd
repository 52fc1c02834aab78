cimport cython

from aiompi.core.requests cimport Request
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf cimport threads
from aiompi.rma.direct cimport DirectAccess


cdef int WIDTH_MASK
cdef object NO_OP, NO_RESULT


cdef class WinOperations:
    cdef public DirectAccess _window

    @cython.locals(window=DirectAccess)
    cdef DirectAccess _checked_window(self, object name)


@cython.locals(buffer=Buffer, general=object)
cdef object copy(DirectAccess window, object name, object origin, object rank, object target,
                 bint is_put)
@cython.locals(operand=Buffer, old=Buffer, general=object)
cdef object accumulate(DirectAccess window, object name, object origin, object result, object rank,
                    object target, object op)
@cython.locals(operand=Buffer, old=Buffer, general=object, one=bint)
cdef object fetch(DirectAccess window, object origin, object result, object rank, object displacement,
                  object op)
@cython.locals(new=Buffer, expected=Buffer, old=Buffer, general=object)
cdef object swap(DirectAccess window, object origin, object compare, object result, object rank,
                 object displacement)
