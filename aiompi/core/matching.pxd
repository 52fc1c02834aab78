cimport cython
from libc.stdint cimport int64_t

cdef int ANY_SOURCE, ANY_TAG, SCAN_LIMIT, COMPACT_SLACK, GROWTH_SLACK


cdef class Envelope:
    cdef public int source
    cdef public int64_t tag, order
    cdef public bint waiting


@cython.final
cdef class Entry(Envelope):
    cdef readonly object item

    cdef void hold(self, object item, int source, int64_t tag, int64_t order) noexcept


cpdef bint matches(Envelope entry, int source, int64_t tag) noexcept


@cython.final
cdef class EntryList:
    cdef list entries
    cdef Py_ssize_t head

    @cython.locals(entry=Envelope)
    cdef Envelope first(self)
    cdef object trim(self, Envelope removed)
    @cython.locals(last=Envelope)
    cdef object insert(self, Envelope entry)


cdef EntryList NO_ENTRIES
cdef dict NO_INDEXES


@cython.final
cdef class MatchQueue:
    cdef bint wildcards
    cdef Envelope single
    cdef EntryList queue
    cdef readonly Py_ssize_t count
    cdef dict indexes

    cdef void setup(self, bint wildcards) noexcept
    cpdef object add(self, Envelope entry)
    cpdef object remove(self, Envelope entry)
    cdef object _compact(self)
    cdef object _start_at_front(self)
    @cython.locals(entry=Envelope)
    cpdef list entries(self)
    cpdef Envelope find(self, int source, int64_t tag)
    @cython.locals(entry=Envelope, place=Py_ssize_t, end=Py_ssize_t)
    cdef Envelope _search(self, int source, int64_t tag)
    @cython.locals(queue=EntryList, entry=Envelope)
    cpdef list with_tag(self, int64_t tag)
    cdef Envelope _earlier(self, Envelope one, Envelope other)
    @cython.locals(by_tag=dict, queue=EntryList, entry=Envelope)
    cdef Envelope _look_up(self, dict index, int source, int64_t tag)
    cdef dict _index_for(self, int source, int64_t tag)
    cdef dict _index(self, int ignored)
    @cython.locals(by_tag=dict, queue=EntryList, other=Envelope)
    cdef object _add_to_index(self, dict index, int ignored, Envelope entry)
