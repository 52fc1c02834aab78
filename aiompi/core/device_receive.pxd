cimport cython

from aiompi.core.message cimport IncomingMessage, Receiver


cdef class DeviceReceive(Receiver):
    cdef Receiver receive
    cdef IncomingMessage message
    cdef object buffer, task

    @cython.locals(message=IncomingMessage)
    cdef object advance(self)
