cimport cython

from aiompi.io.fields cimport ViewFields
from aiompi.io.independent cimport live
from aiompi.io.operation cimport FileCall, FileOperation
from aiompi.io.state cimport CollectiveOperation, FileState

cdef int MODE_RDONLY, MODE_SEQUENTIAL
cdef dict KINDS

cdef object _check_seek(FileState state, object offset, object whence)
cdef object _integer(object value, object what)
cdef object _moved(ViewFields view, object start, object offset)
cdef object _checked_bytes(object value, object what)


@cython.final
cdef class ControlCall(CollectiveOperation):
    cdef object failure

    cdef object agree(self)


@cython.locals(call=ControlCall)
cdef ControlCall _new_call(FileState state, object name)
cpdef FileOperation start_resize(FileState state, object name, object size)
cpdef FileOperation start_sync(FileState state)
cpdef FileOperation start_seek_shared(FileState state, object offset, object whence)
cpdef FileOperation start_set_atomicity(FileState state, object atomic, bint may_spin)
cpdef FileOperation start_set_view(FileState state, object disp, object etype, object filetype,
                                   object datarep, object info)


cdef class LocalCall(FileCall):
    cdef FileState state
    cdef object step
    cdef tuple arguments

    @cython.locals(state=FileState, operation=FileOperation)
    cdef object _begin(self)


@cython.locals(call=LocalCall)
cpdef object local_call(FileState state, object name, object step, tuple arguments)
cpdef object get_size(FileState state)
cpdef object get_position_shared(FileState state)
@cython.locals(start=object)
cpdef object seek(FileState state, object offset, object whence)
