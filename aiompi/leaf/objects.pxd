cdef extern from *:
    """
    static unaryfunc aiompi_step, aiompi_inner_of;
    static void (*aiompi_enter)(void), (*aiompi_leave)(void);

    static PySendResult aiompi_send(PyObject *self, PyObject *value, PyObject **result) {
        aiompi_enter();
        *result = aiompi_step(self);
        PySendResult outcome = *result ? PYGEN_RETURN : PYGEN_ERROR;
        if (*result == self) {
            Py_CLEAR(*result);  /* a Cython coroutine that has ended does not set it */
            PyObject *inner = aiompi_inner_of(self);
            outcome = PyIter_Send(inner, Py_None, result);
            Py_DECREF(inner);
        }
        aiompi_leave();
        return outcome;
    }

    /* From Python 3.12 on, `await` calls this slot. None needs no StopIteration here either. */
    static PyObject *aiompi_next(PyObject *self) {
        PyObject *result;
        if (aiompi_send(self, Py_None, &result) != PYGEN_RETURN) return result;
        PyObject *stop = result == Py_None ? NULL : PyObject_CallOneArg(PyExc_StopIteration, result);
        if (stop) PyErr_SetObject(PyExc_StopIteration, stop);
        Py_XDECREF(stop);
        Py_DECREF(result);
        return NULL;
    }

    #define aiompi_add_send_slot(kind, step, inner_of, enter, leave) ( \\
        aiompi_enter = (enter), aiompi_leave = (leave), \\
        aiompi_step = (unaryfunc)(step), aiompi_inner_of = (unaryfunc)(inner_of), \\
        ((PyTypeObject *)(kind))->tp_as_async->am_send = aiompi_send, \\
        ((PyTypeObject *)(kind))->tp_iternext = aiompi_next)
    """
    Py_ssize_t references "Py_REFCNT"(object value)
    Py_ssize_t dict_size "PyDict_GET_SIZE"(object mapping)
    void add_send_slot "aiompi_add_send_slot"(object kind, ...)
