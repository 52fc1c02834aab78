"""`Method`: a public method that takes the engine lock, and passes for a Python function.

``unittest.mock`` knows a method only by ``isinstance(method, FunctionType)``. A Python wrapper would
pass that test, and slow down every call. A `Method` passes it too, and calls the compiled code.
"""

from cpython.object cimport PyObject
from cpython.ref cimport Py_XDECREF

from aiompi.leaf cimport lock

import builtins  # Cython has a `classmethod` of its own
from types import FunctionType

cdef extern from "Python.h":
    """
    static void make_method_type(PyObject *type, Py_ssize_t vectorcall_offset) {
        ((PyTypeObject *)type)->tp_vectorcall_offset = vectorcall_offset;
        /* With the second flag, a call through an instance makes no bound method. */
        ((PyTypeObject *)type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    }

    #define is_iterator(object) (Py_TYPE(object)->tp_iternext != NULL)

    static int set_type_attribute(PyObject *type, PyObject *name, PyObject *value) {
        PyType_Modified((PyTypeObject *)type);
        return PyDict_SetItem(((PyTypeObject *)type)->tp_dict, name, value);
    }
    """
    bint is_iterator(PyObject *value)
    object PyMethod_New(object function, object instance)
    PyObject *PyObject_Vectorcall(PyObject *, PyObject **, size_t, PyObject *) noexcept
    vectorcallfunc PyVectorcall_Function(object callable) noexcept
    void make_method_type(object type, Py_ssize_t vectorcall_offset)
    int set_type_attribute(object type, object name, object value) except -1
    PyObject *PyObject_CallOneArg(PyObject *function, PyObject *argument) noexcept


cdef class Method:
    def __cinit__(self, method, make_function, bint locks, wrap_coroutine):
        self.vectorcall = <vectorcallfunc>(<void *>call_locked if locks else <void *>call)
        self.target = PyVectorcall_Function(method)
        if self.target == NULL:
            self.target = <vectorcallfunc><void *>PyObject_Vectorcall
        self.method, self.make_function, self.wrap_coroutine = method, make_function, wrap_coroutine

    def __get__(self, instance, owner):
        return function_of(self) if instance is None else PyMethod_New(self, instance)

    def __call__(self, *args, **keywords):
        return function_of(self)(*args, **keywords)

    def __getattribute__(self, name):
        return FunctionType if name == "__class__" else getattr(function_of(self), name)


cdef object function_of(Method method):
    if method.function is None:  # on first use, since most programs look at none
        method.function = method.make_function(method.method)
    return method.function


cdef PyObject *call(PyObject *method, PyObject **args, size_t count, PyObject *names) noexcept:
    return (<Method>method).target(<PyObject *>(<Method>method).method, args, count, names)


cdef PyObject *call_locked(
    PyObject *method, PyObject **args, size_t count, PyObject *names
) noexcept:
    cdef PyObject *wrapped
    lock.enter()
    cdef PyObject *result = call(method, args, count, names)
    lock.leave()
    # An `InlineCoroutine` is an iterator, and takes the lock itself. Other coroutines are none.
    if result == NULL or (<Method>method).wrap_coroutine is None or is_iterator(result):
        return result
    wrapped = PyObject_CallOneArg(<PyObject *>(<Method>method).wrap_coroutine, result)
    Py_XDECREF(result)
    return wrapped


cdef Method example = Method(None, None, False, None)
make_method_type(Method, <char *>&example.vectorcall - <char *><PyObject *>example)
example = None  # code that looks through the collector's objects would take it for a function


def replace_method(type owner, str name, make_function, locks, wrap_coroutine):
    """Make ``owner.name`` a `Method`. The class shows ``make_function(method)`` in its place."""
    member = owner.__dict__[name]
    if isinstance(member, builtins.classmethod):
        method = builtins.classmethod(Method(member.__func__, make_function, locks, wrap_coroutine))
    else:
        method = Method(member, make_function, locks, wrap_coroutine)
    set_type_attribute(owner, name, method)
