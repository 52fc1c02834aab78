cdef extern from *:
    """
    static inline PyObject *aiompi_value_of(PyObject *variable) {
        PyObject *value;
        return PyContextVar_Get(variable, NULL, &value) < 0 ? NULL : value;
    }
    """
    object value_of "aiompi_value_of"(object variable)
