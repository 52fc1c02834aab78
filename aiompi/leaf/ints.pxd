cdef extern from *:
    """
    static inline int aiompi_small_int(PyObject *value, int otherwise) {
        int overflow;
        if (!PyLong_CheckExact(value)) return otherwise;
        long number = PyLong_AsLongAndOverflow(value, &overflow);
        return overflow || number != (int)number ? otherwise : (int)number;
    }
    """
    int small_int "aiompi_small_int"(object value, int otherwise)
