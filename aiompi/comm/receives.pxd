from aiompi.comm.facet cimport Facet
from aiompi.core.requests cimport Request


cdef class CommReceives(Facet):
    pass
