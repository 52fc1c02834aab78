cimport cython
from libc.stdint cimport int64_t, uint64_t

from aiompi.core.context cimport Context
from aiompi.core.peer cimport PeerTable

cdef uint64_t MASK, INCREMENT, FIRST_FACTOR, SECOND_FACTOR

cdef uint64_t _mix(uint64_t state, uint64_t word) noexcept
cdef uint64_t _mix_int(uint64_t state, object number) except? 0
cdef uint64_t _hash(uint64_t state, object items) except? 0
cpdef int64_t child_id(int64_t parent, int64_t number) noexcept
@cython.locals(digest=int64_t, number=int64_t)
cpdef int64_t digest_of(int64_t start, list numbers) except -1


@cython.final
cdef class ContextTable(dict):
    cdef int _world_rank
    cdef PeerTable _peer_table
    cdef dict _extensions
    cdef list _freed
    cdef Py_ssize_t _sweep_at
    cdef public object dropped, parent, disconnecting

    cpdef object on_create(self, Context context)
    cpdef object free_dropped(self)
    @cython.locals(each=Context, contexts=list)
    cpdef object free(self, Context context)
    cpdef object forget(self, Context context)
