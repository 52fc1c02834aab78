cimport cython
from libc.stdint cimport int64_t

from aiompi.core.context cimport Context
from aiompi.core.message cimport Message
from aiompi.core.operation cimport Operation
from aiompi.core.receiving cimport Gatekeeper, Mailbox
from aiompi.core.sending cimport Send
from aiompi.datatypes.buffers cimport Buffer

cdef int COLLECTIVE, FAILED, FINISHED, NOTICE, UNTYPED, ANY_SOURCE, KIND_MASK, NUMBER_SHIFT
cdef int64_t COUNT_MASK, NUMBER_MASK


@cython.final
cdef class Series:
    cdef readonly int64_t key, calls
    cdef int64_t last_detail, last_count
    cdef int last_element


cdef class Ledger(Gatekeeper):
    cdef Context context
    cdef Mailbox mailbox
    cdef dict by_tag, by_key, earlier
    cdef Agreement latest
    cdef Series default
    cdef bint watching

    @cython.locals(call=Agreement, series=Series, number=int64_t, key=int64_t)
    cdef bint admit(self, Message message) except -1
    cdef object _answer_finished(self, Series series, int64_t number, Message message)
    cdef Send notice(self, int rank, int64_t call_id, int flags, bytes cause, int element)
    @cython.locals(call=Agreement)
    cpdef object _look(self)


cdef class Agreement(Operation):
    cdef Ledger ledger
    cdef public Context context
    cdef Series series
    cdef object user_tag, told, failure
    cdef int64_t serial, detail, count
    cdef int element
    cdef public bint exact_element, running
    cdef bint seen

    @cython.locals(series=Series, number=int64_t)
    cdef object enrol(self, Ledger ledger, object name, object tag)
    cdef object retire(self)
    @cython.locals(message=Message, each=Message)
    cdef object inspect_waiting(self)
    cdef bint inspect(self, Message message) except -1
    @cython.locals(count=int64_t)
    cdef bint _agrees(self, Message message) except -1
    cdef object _on_mismatch(self, Message message)
    cdef object _on_failure_notice(self, Message message)
