cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call, CallTable
from aiompi.collectives.data cimport BufferData, buffer_data, private_buffer
from aiompi.comm.base cimport CommBase, collective_context
from aiompi.core.context cimport Context
from aiompi.core.progress cimport ProgressEngine
from aiompi.datatypes.buffers cimport Buffer
from aiompi.io.fields cimport DiskFields, ViewFields
from aiompi.io.operation cimport FileOperation, wait_for

cdef int ALLGATHER, ALLGATHER_KIND, NO_OP, UNTYPED
cdef Py_ssize_t ROW, WORD

cdef class FileState


cdef class CollectiveOperation(FileOperation):
    cdef FileState state

    @cython.final
    cdef object prepare_on(self, FileState state, object name)
    cdef object _fail(self, object error)
    cdef object _end(self, object error)


@cython.final
cdef class FileState:
    cdef public Context context
    cdef public ProgressEngine engine
    cdef public CommBase comm
    cdef public ViewFields view
    cdef public DiskFields disk
    cdef public FileOperation last_collective, last_shared
    cdef public object path, absolute_path, hints, errhandler, split, broken, shared_pointer
    cdef public int amode
    cdef public int64_t position
    cdef public bint closed, all_contiguous
    cdef Buffer own_row, rows
    cdef object __weakref__

    @cython.locals(operation=CollectiveOperation)
    cpdef FileOperation start_collective(self, object name, object body, bint shared, bint may_spin)
    cdef object start(self, FileOperation operation, object steps, bint shared, bint may_spin)
    cdef object give(self, Py_ssize_t index, int64_t value)
    @cython.locals(total=int64_t, rank=Py_ssize_t)
    cdef int64_t total(self, Py_ssize_t index, Py_ssize_t ranks) except? -1
    @cython.locals(rank=Py_ssize_t)
    cdef list column(self, Py_ssize_t index)
    @cython.locals(offset=Py_ssize_t, rank=Py_ssize_t)
    cpdef object check_same(self, FileOperation operation, object what, Py_ssize_t index)
    cdef object agree(self, FileOperation operation, int kind, object error)
    @cython.locals(table=CallTable)
    cdef Call _start_allgather(self, bint polls)
    @cython.locals(rank=Py_ssize_t)
    cdef bint _all_succeeded(self, Call call, int kind) except -1
