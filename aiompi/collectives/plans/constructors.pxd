cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.call cimport Call
from aiompi.collectives.data cimport BufferData, Data, buffer_data, private_buffer
from aiompi.collectives.items cimport ObjectData, object_data
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.core.context_table cimport child_id
from aiompi.datatypes.buffers cimport Buffer
from aiompi.leaf.memory cimport Span

cdef int ALLGATHER, ALLGATHERV, ALLREDUCE, BARRIER, LIST, NO_OP, ONE, UNTYPED
cdef Py_ssize_t ROW, WORD
cdef dict KIND
cdef Data NO_DATA
cdef Buffer NOTHING


cdef class MessageData(Data):
    cdef Buffer message

    cdef Buffer locate(self, Step step)
    cdef Buffer incoming(self, Step step)
    cdef int received(self, Step step, Span payload) except -1


cdef class DigestData(MessageData):
    cdef int64_t digest

    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1


cdef class Constructor:
    cdef Context context
    cdef object name
    cdef int kind
    cdef int64_t seed
    cdef bint contributed, mismatched
    cdef DigestData compared
    cdef Buffer integers

    cdef object setup(self, Context context, object name, object kind)
    cdef object check(self)
    cdef object share(self, Call call)
    cdef object build(self, object objects)
    cdef bint integers_match(self) except -1
    cdef object describe(self)
    cdef int shown_rank(self) except -1
    cdef object raise_mismatch(self, list descriptions)
    @cython.locals(data=ObjectData)
    cdef object after_exchange(self, Call call)
    cdef object begin(self, Call call, Schedule schedule, Data data)
    @cython.locals(data=DigestData)
    cdef object compare(self, Call call, int64_t digest)
    @cython.locals(ours=Buffer)
    cdef object allgather_integers(self, Call call, int64_t first, int64_t second, int64_t third)
    @cython.locals(data=BufferData)
    cdef object allgather_row(self, Call call, Buffer ours)
    cdef int64_t integer(self, Py_ssize_t rank, int index) except? -1
    cdef object set_integer(self, Py_ssize_t rank, int index, int64_t value)
    cdef object allgather(self, Call call, object value)


@cython.locals(constructor=Constructor)
cpdef object _after_exchange(Call call)
cpdef object run_constructor(Call call, Constructor constructor)


cdef class Callbacks(Constructor):
    cdef object on_share, on_build

    cdef object share(self, Call call)
    cdef object build(self, object objects)
