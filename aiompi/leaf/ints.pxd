cdef extern from *:
    """
    static inline int aiompi_small_int(PyObject *value, int otherwise) {
        int overflow;
        if (!PyLong_CheckExact(value)) return otherwise;
    #if PY_VERSION_HEX >= 0x030C0000
        if (PyUnstable_Long_IsCompact((PyLongObject *)value))
            return (int)PyUnstable_Long_CompactValue((PyLongObject *)value);
    #else
        if ((size_t)(Py_SIZE(value) + 1) <= 2)
            return (int)Py_SIZE(value) * (int)((PyLongObject *)value)->ob_digit[0];
    #endif
        long number = PyLong_AsLongAndOverflow(value, &overflow);
        return overflow || number != (int)number ? otherwise : (int)number;
    }
    """
    int small_int "aiompi_small_int"(object value, int otherwise)
