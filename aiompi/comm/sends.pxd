from aiompi.comm.facet cimport Facet
from aiompi.core.requests cimport Request, request_for


cdef class CommSends(Facet):
    pass
