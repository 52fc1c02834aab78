"""`Exporter`: the buffer protocol for a Python class, which Python itself has only from 3.12 on."""

cdef extern from "Python.h":
    """
    /* Cython has put a reference to None into view->obj, which the export replaces. */
    static int export_from(PyObject *source, Py_buffer *view, int flags) {
        Py_CLEAR(view->obj);
        return PyObject_GetBuffer(source, view, flags);
    }
    """
    int export_from(object source, Py_buffer *view, int flags) except -1


cdef class Exporter:
    """Exports the memory of its ``_view``."""

    def __getbuffer__(self, Py_buffer *view, int flags):
        export_from(self._view, view, flags)
