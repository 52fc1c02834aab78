from aiompi.comm.facet cimport Facet
from aiompi.core.requests cimport Request


cdef class CommSends(Facet):
    pass
