cimport cython
from libc.stdint cimport int64_t

from aiompi.collectives.tags cimport TagCounter
from aiompi.core.context cimport Context
from aiompi.core.message cimport IncomingMessage
from aiompi.core.operation cimport Operation
from aiompi.core.receive cimport MessageHandler, ReceiveQueues
from aiompi.core.send cimport Send
from aiompi.datatypes.buffers cimport Buffer

cdef int COLLECTIVE, FAILED, FINISHED, NOTICE, UNTYPED, ANY_SOURCE, KIND_MASK, NUMBER_SHIFT
cdef int64_t COUNT_MASK, NUMBER_MASK, REFUSED_A_TAG


cdef object refusals_in(IncomingMessage notice)


cdef class CallTable(MessageHandler):
    cdef readonly Context context
    cdef ReceiveQueues queues
    cdef readonly dict by_key
    cdef dict earlier
    cdef object tags
    cdef readonly object strays
    cdef public object broken
    cdef readonly int64_t refusals
    cdef CollectiveCall latest
    cdef TagCounter default
    cdef bint watching

    @cython.locals(call=CollectiveCall, series=TagCounter, number=int64_t, key=int64_t)
    cdef bint admit(self, IncomingMessage message) except -1
    @cython.locals(message=IncomingMessage)
    cpdef object answer_hopeless(self)
    cdef object _answer_if_hopeless(self, IncomingMessage message)
    cdef object _answer_finished(self, TagCounter series, int64_t number, IncomingMessage message)
    cdef Send notice(self, int rank, int64_t call_id, int flags, bytes cause, int element)
    @cython.locals(call=CollectiveCall)
    cpdef object _look(self)


cdef class CollectiveCall(Operation):
    cdef CallTable ledger
    cdef public Context context
    cdef readonly TagCounter series
    cdef object user_tag, told, failure
    cdef readonly int64_t serial
    cdef int64_t detail, count, refusals
    cdef int element
    cdef public bint exact_element, running
    cdef bint seen, held

    @cython.locals(series=TagCounter, number=int64_t)
    cdef object enrol(self, CallTable ledger, object name, object tag)
    @cython.locals(ledger=CallTable, number=int64_t)
    cpdef object renumber(self, TagCounter series, int64_t serial)
    cdef object retire(self)
    @cython.locals(message=IncomingMessage, each=IncomingMessage)
    cdef object inspect_waiting(self)
    cdef bint inspect(self, IncomingMessage message) except -1
    @cython.locals(count=int64_t)
    cdef bint _agrees(self, IncomingMessage message) except -1
    cdef object _on_bare_notice(self, IncomingMessage message)
    cdef object _on_mismatch(self, IncomingMessage message)
    cdef object _on_failure_notice(self, IncomingMessage message)
