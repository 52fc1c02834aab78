from aiompi.comm.base cimport CommBase

cdef int BARRIER, BCAST, OBJECT_BCAST, REDUCE, OBJECT_REDUCE, ALLREDUCE, OBJECT_ALLREDUCE


cdef class CommCollectives(CommBase):
    pass
