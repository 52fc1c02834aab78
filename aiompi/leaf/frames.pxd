cdef extern from "frameobject.h":
    """
    static inline PyObject *aiompi_current_frame(void) {
        PyObject *frame = (PyObject *)PyEval_GetFrame();
        return frame ? Py_NewRef(frame) : PyErr_Format(PyExc_ValueError, "no Python caller");
    }
    #define aiompi_code_of(frame) ((PyObject *)PyFrame_GetCode((PyFrameObject *)(frame)))
    #define aiompi_instruction_of(frame) PyFrame_GetLasti((PyFrameObject *)(frame))
    """
    object current "aiompi_current_frame"()
    object code_of "aiompi_code_of"(object frame)
    int instruction_of "aiompi_instruction_of"(object frame)
