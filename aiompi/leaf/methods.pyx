"""`Method`: a compiled method that introspection takes for a Python function.

``unittest.mock`` knows a method only by ``isinstance(method, FunctionType)``. A Python wrapper would
pass that test, and slow down every call. A `Method` passes it too, and calls the compiled code.
"""

from cpython.object cimport PyObject

import builtins  # Cython has a `classmethod` of its own
from types import FunctionType

cdef extern from "Python.h":
    """
    static void make_method_type(PyObject *type, Py_ssize_t vectorcall_offset) {
        ((PyTypeObject *)type)->tp_vectorcall_offset = vectorcall_offset;
        /* With the second flag, a call through an instance makes no bound method. */
        ((PyTypeObject *)type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    }

    static int set_type_attribute(PyObject *type, PyObject *name, PyObject *value) {
        PyType_Modified((PyTypeObject *)type);
        return PyDict_SetItem(((PyTypeObject *)type)->tp_dict, name, value);
    }
    """
    object PyMethod_New(object function, object instance)
    PyObject *PyObject_Vectorcall(PyObject *, PyObject **, size_t, PyObject *) noexcept
    vectorcallfunc PyVectorcall_Function(object callable) noexcept
    void make_method_type(object type, Py_ssize_t vectorcall_offset)
    int set_type_attribute(object type, object name, object value) except -1


cdef class Method:
    def __cinit__(self, compiled, function):
        self.vectorcall = <vectorcallfunc><void *>call
        self.target = PyVectorcall_Function(compiled)
        if self.target == NULL:
            self.target = <vectorcallfunc><void *>PyObject_Vectorcall
        self.compiled = compiled
        self.function = function

    def __get__(self, instance, owner):
        return self.function if instance is None else PyMethod_New(self, instance)

    def __call__(self, *args, **keywords):
        return self.compiled(*args, **keywords)

    def __getattribute__(self, name):
        return FunctionType if name == "__class__" else getattr(self.function, name)


cdef PyObject *call(PyObject *method, PyObject **args, size_t count, PyObject *names) noexcept:
    return (<Method>method).target(<PyObject *>(<Method>method).compiled, args, count, names)


cdef Method example = Method(None, None)
make_method_type(Method, <char *>&example.vectorcall - <char *><PyObject *>example)
example = None  # code that looks through the collector's objects would take it for a function


def replace_method(type owner, str name, function):
    """Have ``owner.name`` be ``function``, while instances still call the compiled method."""
    compiled = owner.__dict__[name]
    if isinstance(compiled, builtins.classmethod):
        set_type_attribute(owner, name, builtins.classmethod(Method(compiled.__func__, function)))
    else:
        set_type_attribute(owner, name, Method(compiled, function))
