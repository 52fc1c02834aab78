cimport cython
from libc.stdint cimport int64_t

from aiompi.datatypes.buffers cimport length_of
from aiompi.leaf.memory cimport Span
from aiompi.leaf cimport encoding
from aiompi.leaf.encoding cimport Input, Memo, Output

cdef int FIXMAP, FIXLIST, FIXSTR, NIL, FALSE, TRUE, BIN, EXT, FLOAT, UINT, INT, FIXEXT
cdef int STR, LIST, MAP, NEGATIVE
cdef int TUPLE, SET, FROZENSET, COMPLEX, BIG_INT, PART, ARRAY, SCALAR, SHARED, REFERENCE
cdef int DTYPE, GLOBAL, CALL, BUFFER, TEXT
cdef int NEW, JOIN_LIMIT, JOINED_MESSAGE, MAX_WRITTEN_DEPTH, MAX_DEPTH
cdef dict NUMBERS, SCALAR_TYPES, REDUCERS
cdef object UNBUILT, NEW_OBJECT, DTypeMeta, FunctionType, PickleBuffer, ndarray, modules
cdef list PLAIN_CLASS, PICKLE_HOOKS
cdef int64_t NOT_SMALL


@cython.final
cdef class MarkerEncoder:
    cdef Output output
    cdef Memo memo
    cdef list parts, unshared
    cdef dict is_plain
    cdef bint allow_pickle
    cdef long token

    cdef list run(self, object value, bint allow_pickle, Span stream)
    @cython.locals(mutable=bint, counted=bint, shared=bint, finished=bint)
    cdef int write(self, object value, int depth) except -1
    @cython.locals(number=int64_t)
    cdef inline int _write_int(self, object value) except -1
    @cython.locals(nbytes=Py_ssize_t)
    cdef int _write_big_int(self, object value) except -1
    cdef int _length(self, int code, Py_ssize_t length) except -1
    cdef int _count(self, int short_code, int code, Py_ssize_t count) except -1
    cdef int _marker(self, int marker, Py_ssize_t count) except -1
    @cython.locals(number=Py_ssize_t)
    cdef inline bint _refer(self, object value, bint finished) except -1
    cdef int _far_reference(self, Py_ssize_t number) except -1
    cdef bint _is_long(self, Py_ssize_t nbytes) noexcept
    cdef int _write_part(self, object part) except -1
    @cython.locals(width=int, nbytes=Py_ssize_t)
    cdef int _write_text(self, str text) except -1
    cdef int _write_bytes(self, bytes data) except -1
    @cython.locals(span=Span)
    cdef int _write_memory(self, object memory) except -1
    cdef int _write_compound(self, object value, int depth) except -1
    @cython.locals(count=Py_ssize_t)
    cdef int _write_dict(self, dict mapping, int depth) except -1
    @cython.locals(count=Py_ssize_t)
    cdef int _write_list(self, list items, int depth) except -1
    cdef int _write_tuple(self, tuple items, int depth) except -1
    @cython.locals(count=Py_ssize_t)
    cdef int _write_set(self, object items, int depth) except -1
    cdef bint _write_known(self, object value, int depth) except -1
    @cython.locals(block=Span, number=int, fortran=bint, shape=tuple)
    cdef bint _write_array(self, object array, int depth) except -1
    @cython.locals(reduced=object)
    cdef int _write_reduced(self, object value, int depth) except -1
    cdef int _forbid_unshared(self) except -1
    cdef bint _is_plain(self, object value) except -1
    cdef int _write_instance(self, object value, int depth) except -1
    @cython.locals(count=Py_ssize_t, is_container=bint, flat=list)
    cdef int _write_call(self, object value, tuple reduced, int depth) except -1


@cython.final
cdef class MarkerDecoder:
    cdef Input input
    cdef list shared, parts
    cdef dict depths
    cdef bint allow_pickle
    cdef long token

    cdef object run(self, Span stream, list parts, bint allow_pickle)
    @cython.locals(code=int)
    cdef object read(self, int depth)
    @cython.locals(nbytes=Py_ssize_t, kind=int)
    cdef object _read_rare(self, int code)
    cdef inline object _referred(self, Py_ssize_t number, int bits)
    @cython.locals(marker=int, number=Py_ssize_t, count=Py_ssize_t, value=object)
    cdef object _read_nested(self, int code, int depth)
    cdef inline Py_ssize_t _count(self, int code) except -1
    cdef inline int _share_early(self, Py_ssize_t number, object value) except -1
    cdef dict _read_dict(self, Py_ssize_t count, Py_ssize_t number, int depth)
    cdef list _read_list(self, Py_ssize_t count, Py_ssize_t number, int depth)
    cdef tuple _read_tuple(self, Py_ssize_t count, int depth)
    cdef int _check_tuple(self, tuple value) except -1
    @cython.locals(depth=int)
    cdef int _tuple_depth(self, tuple value) except -1
    @cython.locals(code=int, index=object)
    cdef object _read_memory(self)
    @cython.locals(items=set)
    cdef object _read_marked(self, int marker, Py_ssize_t count, Py_ssize_t number, int depth)
    cdef object _read_call(self, Py_ssize_t count, Py_ssize_t number, int depth)


@cython.locals(kind=object)
cdef bint _is_plain_instance(object value) except -1
cdef bint _is_map(int code) noexcept
cdef int _check_all_written(Py_ssize_t count) except -1
cdef object _find(object module, str name)
cdef object _describe(object dtype)
cdef object _restore_array(object dtype, tuple shape, object fortran, object memory)
cdef object _load_global(str module_name, str name)
cdef int _add_items(object container, object items) except -1
cdef int _set_state(object value, object state) except -1
