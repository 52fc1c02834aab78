"""How a blocking call runs an awaited one. ``blocking.py`` documents it."""

cimport cython
from cpython.list cimport PyList_GET_SIZE
from cpython.object cimport PyObject, PyTypeObject, PyObject_TypeCheck, destructor
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM

cdef extern from "Python.h":
    """
    static _Thread_local int thread_in_call;

    static void make_method_type(PyObject *type, Py_ssize_t vectorcall_offset) {
        ((PyTypeObject *)type)->tp_vectorcall_offset = vectorcall_offset;
        /* With the second flag, a call through an instance makes no bound method. */
        ((PyTypeObject *)type)->tp_flags |= Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR;
    }

    static int export_from(PyObject *source, Py_buffer *view, int flags) {
        Py_CLEAR(view->obj);  /* Cython has put a reference to None there */
        return PyObject_GetBuffer(source, view, flags);
    }

    /* Most requests live only until the next call. They skip the general allocator and
       `subtype_dealloc`. A subclass, which may have a dictionary, still goes through both. */
    typedef struct { PyObject_HEAD PyObject *aio, *owner, *weak_references; } HandleFields;
    static PyObject *spare_handles[16];
    static int spare_count;

    static void drop_handle(PyObject *handle) {
        HandleFields *fields = (HandleFields *)handle;
        PyTypeObject *type = Py_TYPE(handle);
        PyObject_GC_UnTrack(handle);
        if (fields->weak_references) PyObject_ClearWeakRefs(handle);
        Py_CLEAR(fields->aio);
        Py_CLEAR(fields->owner);
        if (type->tp_dealloc == drop_handle && spare_count < 16)
            spare_handles[spare_count++] = handle;
        else
            type->tp_free(handle);
        Py_DECREF(type);
    }

    static PyObject *allocate(PyObject *cls, PyObject *aio, PyObject *owner) {
        PyTypeObject *type = (PyTypeObject *)cls;
        int reuses = type->tp_dealloc == drop_handle && spare_count;
        PyObject *handle = reuses ? PyObject_Init(spare_handles[--spare_count], type)
                                  : type->tp_alloc(type, 0);
        if (handle == NULL) return NULL;
        ((HandleFields *)handle)->aio = Py_NewRef(aio);
        ((HandleFields *)handle)->owner = Py_NewRef(owner);
        if (reuses) PyObject_GC_Track(handle);
        return handle;
    }

    static inline int fits_int(PyObject *value) {
        int overflow;
        long number = PyLong_AsLongAndOverflow(value, &overflow);
        return !overflow && number == (int)number;
    }
    """
    int thread_in_call
    object PyMethod_New(object function, object instance)
    object PyObject_Vectorcall(object callable, PyObject **args, size_t count, PyObject *names)
    object PyVectorcall_Call(object callable, object args, object keywords)
    ctypedef PyObject *(*vectorcallfunc)(PyObject *, PyObject **, size_t, PyObject *) noexcept
    vectorcallfunc PyVectorcall_Function(object callable) noexcept
    object taken "(PyObject *)"(PyObject *new_reference)
    object allocate(object cls, object aio, object owner)
    void drop_handle(PyObject *handle)
    object PyNumber_Long(object value)
    bint PyIndex_Check(object value)
    Py_ssize_t PyVectorcall_NARGS(size_t count)
    void make_method_type(object type, Py_ssize_t vectorcall_offset)
    int export_from(object source, Py_buffer *view, int flags) except -1
    bint fits_int(object value)


cdef enum:
    MOST_ARGUMENTS = 16

cdef enum:
    C_AS_IS, C_INT, C_WIDE_INT, C_HANDLE, C_OPTIONAL_HANDLE, C_HANDLES, C_RARE, C_STATUSES

cdef enum:
    C_DROPPED = 1, C_WRAPPED, C_WRAPPED_AS_SELF

AS_IS, INT, WIDE_INT, HANDLE, OPTIONAL_HANDLE, HANDLES, RARE, STATUSES = range(8)
DROPPED, WRAPPED, WRAPPED_AS_SELF = range(1, 4)

cdef bint ever_called = False


cpdef bint in_call() noexcept:
    return ever_called and thread_in_call


def as_awaited(function, *args):
    global thread_in_call
    cdef int outer = thread_in_call
    thread_in_call = 0
    try:
        return function(*args)
    finally:
        thread_in_call = outer


cdef class Handle:
    cdef public object _aio, _owner
    cdef object __weakref__

    def __bool__(self):
        return bool(self._aio)


cdef class ExportingHandle(Handle):
    def __getbuffer__(self, Py_buffer *view, int flags):
        export_from(self.__buffer__(flags), view, flags)


def reuse_memory(type cls not None):
    kind = <PyTypeObject *>cls
    plain = issubclass(cls, Handle) and kind.tp_basicsize == (<PyTypeObject *>Handle).tp_basicsize
    if not plain or cls is Handle or cls.__dictoffset__ or hasattr(cls, "__del__"):
        raise TypeError(f"{cls.__name__} has more than a handle has")
    kind.tp_dealloc = <destructor>drop_handle


def new_handle(type cls not None, aio, owner):
    if not issubclass(cls, Handle):
        raise TypeError(f"{cls.__name__} is no class of handles")
    return allocate(cls, aio, owner)


@cython.final
cdef class BlockingFunction:
    cdef void *vectorcall
    cdef vectorcallfunc call_target, call_wait
    cdef readonly object _rules
    cdef object target, wait, awaited_class, errors
    cdef dict positions, classes
    cdef tuple handle_classes
    cdef int result_kind
    cdef bint owns
    cdef char kinds[MOST_ARGUMENTS]

    def __cinit__(self, rules):
        global ever_called
        self.vectorcall = <void *>call
        if rules is None:
            return
        ever_called = True
        self._rules, self.target, self.wait = rules, rules.target, rules.wait
        self.call_target, self.call_wait = entry_of(self.target), entry_of(self.wait)
        self.awaited_class, self.errors = rules.awaited_class, rules.errors
        self.positions, self.classes = rules.positions, rules.classes
        self.handle_classes, self.result_kind = rules.handle_classes, rules.result_kind
        self.owns = rules.owns
        if len(rules.kinds) >= MOST_ARGUMENTS or len(self.handle_classes) != len(rules.kinds):
            raise ValueError("there are too many parameters, or a class is missing")
        for position, kind in enumerate(rules.kinds):
            self.kinds[position] = kind

    def __get__(self, instance, owner):
        return self if instance is None else PyMethod_New(self, instance)

    def __call__(self, /, *args, **keywords):
        return PyVectorcall_Call(self, args, keywords)

    def __getattr__(self, name):
        return getattr(self._rules, name)

    @property
    def __doc__(self):
        return self._rules.__doc__

    @property
    def __module__(self):
        return self._rules.__module__

    def __reduce__(self):
        return self._rules.__qualname__

    def __repr__(self):
        return f"<function {self._rules.__qualname__}>"


cdef object unwrapped(BlockingFunction function, Py_ssize_t position, object given):
    """The awaited handles for a list of blocking ones."""
    cdef Py_ssize_t index
    if type(given) is not list:
        return function._rules.argument(position, given)
    kind = <PyTypeObject *>PyTuple_GET_ITEM(function.handle_classes, position)
    handles = PyTuple_New(len(<list>given))
    for index in range(len(<list>given)):
        each = (<list>given)[index]
        if not PyObject_TypeCheck(each, kind):
            return function._rules.argument(position, given)
        Py_INCREF((<Handle>each)._aio)
        PyTuple_SET_ITEM(handles, index, (<Handle>each)._aio)
    return handles


cdef object failed(
    BlockingFunction function, PyObject **args, Py_ssize_t count, PyObject *names, statuses, known
):
    """The end of a call that has set an exception."""
    cdef Py_ssize_t index
    try:
        taken(NULL)
    except function.errors as error:
        failure = error
    finally:
        if statuses is not None:
            function._rules.convert_added(statuses, known)
    given, keywords = [<object>args[index] for index in range(count)], {}
    for index in range(0 if names == NULL else len(<tuple>names)):
        keywords[(<tuple>names)[index]] = <object>args[count + index]
    return function._rules.failed(failure, function, given, keywords)


cdef vectorcallfunc entry_of(object callable) noexcept:
    cdef vectorcallfunc entry = PyVectorcall_Function(callable)
    return entry if entry != NULL else <vectorcallfunc><void *>PyObject_Vectorcall


cdef object call(BlockingFunction function, PyObject **args, size_t flagged, PyObject *names):
    global thread_in_call
    cdef PyObject *values[MOST_ARGUMENTS]
    cdef Py_ssize_t count = PyVectorcall_NARGS(flagged), index, position
    cdef Py_ssize_t total = count + (0 if names == NULL else len(<tuple>names))
    cdef PyObject *outcome
    cdef PyObject *coroutine
    cdef int kind, outer
    cdef int *flag = &thread_in_call
    cdef Py_ssize_t known = 0
    statuses = None
    kept = None  # the converted arguments, to which ``values`` holds no reference
    if total >= MOST_ARGUMENTS:
        raise TypeError(f"{function._rules.__name__}() was given too many arguments")
    for index in range(total):
        position, values[index] = index, args[index]
        if index >= count:
            position = function.positions.get((<tuple>names)[index - count], MOST_ARGUMENTS - 1)
        kind = function.kinds[position]
        if kind == C_AS_IS:
            continue
        given = <object>args[index]
        if kind <= C_WIDE_INT:
            if type(given) is int and (kind == C_WIDE_INT or fits_int(given)):
                continue
            value = PyNumber_Long(given) if PyIndex_Check(given) else None
            if value is None or not (kind == C_WIDE_INT or fits_int(value)):
                value = function._rules.argument(position, given)
        elif kind == C_RARE:
            if given is None:
                continue
            return PyObject_Vectorcall(function._rules.rare, args, count, names)
        elif kind == C_STATUSES:
            if isinstance(given, list):
                statuses, known = given, PyList_GET_SIZE(given)
            continue
        elif kind == C_HANDLES:
            value = unwrapped(function, position, given)
        elif PyObject_TypeCheck(
            given, <PyTypeObject *>PyTuple_GET_ITEM(function.handle_classes, position)
        ):
            values[index] = <PyObject *>(<Handle>given)._aio
            continue
        else:
            value = function._rules.argument(position, given)
        values[index] = <PyObject *>value
        kept = value if kept is None else (kept, value)
    if function.awaited_class is not None and count:
        values[0] = <PyObject *>function.awaited_class
    outer, flag[0] = flag[0], 1
    outcome = function.call_target(<PyObject *>function.target, values, count, names)
    if outcome != NULL and function.wait is not None:
        coroutine = outcome
        outcome = function.call_wait(<PyObject *>function.wait, &coroutine, 1, NULL)
        Py_XDECREF(coroutine)
    flag[0] = outer
    if outcome == NULL:
        return failed(function, args, count, names, statuses, known)
    result = taken(outcome)
    if statuses is not None and PyList_GET_SIZE(statuses) > known:
        function._rules.convert_added(statuses, known)
    if function.result_kind == C_AS_IS:
        return result
    if function.result_kind == C_DROPPED or result is None:
        return None
    first = <object>args[0] if count else None
    cls = function.classes.get(type(result))
    if cls is None or (
        function.result_kind == C_WRAPPED_AS_SELF and cls is not type(first) and cls is not first
    ):
        return function._rules.result(result, first)
    return allocate(cls, result, first if function.owns else None)


cdef BlockingFunction example = BlockingFunction(None)
make_method_type(BlockingFunction, <char *>&example.vectorcall - <char *><PyObject *>example)
example = None
