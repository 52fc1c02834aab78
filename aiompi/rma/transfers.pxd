cimport cython

from aiompi.core.requests cimport Request
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf cimport threads
from aiompi.rma.shortcuts cimport Shortcuts


cdef int WIDTH_MASK
cdef object NO_OP, NO_RESULT


cdef class WinTransfers:
    cdef public Shortcuts _window

    @cython.locals(window=Shortcuts)
    cdef Shortcuts _here(self, object name)


@cython.locals(buffer=Buffer, general=object)
cdef object copy(Shortcuts window, object name, object origin, object rank, object target,
                 bint outward)
@cython.locals(operand=Buffer, old=Buffer, general=object)
cdef object combine(Shortcuts window, object name, object origin, object result, object rank,
                    object target, object op)
@cython.locals(operand=Buffer, old=Buffer, general=object, one=bint)
cdef object fetch(Shortcuts window, object origin, object result, object rank, object displacement,
                  object op)
@cython.locals(new=Buffer, expected=Buffer, old=Buffer, general=object)
cdef object swap(Shortcuts window, object origin, object compare, object result, object rank,
                 object displacement)
