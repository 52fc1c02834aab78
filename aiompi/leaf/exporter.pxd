cdef class Exporter:
    cdef public object _view
