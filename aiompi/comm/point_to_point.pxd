from aiompi.comm.base cimport CommBase
from aiompi.core.requests cimport Request, request_for

cdef int SYNCHRONOUS


cdef class CommPointToPoint(CommBase):
    pass
