from aiompi.comm.base cimport CommBase

cdef int SCAN, OBJECT_SCAN, EXSCAN, OBJECT_EXSCAN


cdef class CommScans(CommBase):
    pass
