cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer

cdef dict FUNCTIONS
cdef int COLLECTIVE, FAILED, NOTICE, UNTYPED
cdef int ALGORITHM_SHIFT, NUMBER_SHIFT, OP_SHIFT, ROOT_SHIFT
cdef int64_t COUNT_MASK, NO_ROOT, NUMBER_MASK, REFUSED_A_TAG


@cython.final
cdef class TagCounter:
    cdef readonly int64_t key, hashed
    cdef public int64_t calls
    cdef readonly int64_t last_detail, last_count
    cdef readonly int last_element
    cdef public list failed


@cython.final
cdef class CallIdentity:
    cdef Context context
    cdef readonly TagCounter counter
    cdef readonly int64_t serial
    cdef object user_tag, function
    cdef int64_t id, refusals, detail, count
    cdef int element
    cdef bint held, exact_element

    @cython.locals(number=int64_t)
    cdef int take_number(self, TagCounter counter, object user_tag, int64_t refusals) except -1
    @cython.locals(number=int64_t)
    cdef object renumber(self, TagCounter counter, int64_t serial)
    @cython.locals(root_bits=int64_t)
    cdef void set_fingerprint(self, int kind, int op, int algorithm, int root, int64_t count,
                              int element) noexcept
    @cython.locals(known=tuple, bits=int64_t, root_bits=int64_t)
    cdef int add_function(self, object code) except -1
    cdef void save_fingerprint(self) noexcept
    cdef int64_t count_in(self, int64_t count) noexcept
    cdef bint is_same(self, int64_t detail, int64_t count, int element) noexcept
    cdef bint agrees(self, IncomingMessage message) except -1
    cdef object mismatch(self, IncomingMessage message)


@cython.locals(buffer=Buffer, notice=Send)
cpdef object send_notice(Context context, int rank, int64_t call_id, int flags, bytes payload,
                         int64_t detail, int element, int64_t count)
cpdef object read_notice(IncomingMessage notice)
