from aiompi.comm.partitioned cimport ReceiveChannel, SendChannel
from aiompi.core.operation cimport Operation


cdef class DeviceSendChannel(SendChannel):
    pass


cdef class DeviceReceiveChannel(ReceiveChannel):
    cdef object whole
    cdef dict stores

    cdef Operation start(self)
    cdef bint has_arrived(self, Operation operation, object partition) except -1
