from aiompi.leaf.memory cimport Span


cdef class Link:
    cdef public object identity, card
    cdef public Connection vc

    cpdef object opened(self)
    cpdef object writable(self)
    cpdef bint deliver(self, Span header, Span payload, Py_ssize_t offset,
                       Py_ssize_t nbytes) except -1
    cpdef object landing(self, Span header, Py_ssize_t nbytes)
    cpdef object landed(self, Span header, Py_ssize_t nbytes)


cdef class Connection:
    cdef public Link link
    cdef public bint open, partly_sent
    cdef public Span payload
    cdef public Py_ssize_t payload_offset


cdef class DirectCopy:
    cdef public int handle

    cpdef object aim(self, Span span)
    cpdef object pause(self)
    cpdef bint in_flight(self) except -1
    cpdef bint step(self) except -1
    cpdef Py_ssize_t copied(self) except -2
    cpdef bint has_begun(self) except -1
    cpdef bint is_exchange(self) except -1
    cpdef bint is_slow(self) except -1
    cpdef object start_timer(self)
    cpdef object release(self)


cdef class Transport:
    cdef public object name, host
    cdef public Py_ssize_t max_payload
    cdef public bint copies_directly, shares_memory, resting

    cpdef bint send(self, Connection vc, Span header, Span payload, Py_ssize_t offset,
                    Py_ssize_t nbytes) except -1
    cpdef bint poll(self, int what) except -1
    cpdef Py_ssize_t peek(self, Connection vc, Span header, int tries) except -2
    cpdef bint pop(self, Connection vc) except -1
    cpdef bint arm(self) except -1
    cpdef DirectCopy offer_copy(self, Connection vc, Span source)
    cpdef DirectCopy accept_copy(self, Connection vc, int handle, Py_ssize_t nbytes)
