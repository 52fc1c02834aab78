from aiompi.comm.facet cimport Facet

cdef object allreduce_buffer, broadcast_buffer, broadcast_object, reduce_buffer, reduce_objects


cdef class CommCollectives(Facet):
    pass
