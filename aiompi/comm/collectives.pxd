from aiompi.comm.base cimport CommBase

cdef object allreduce_buffer, broadcast_buffer, broadcast_object, reduce_buffer, reduce_objects


cdef class CommCollectives(CommBase):
    pass
