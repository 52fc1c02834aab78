cimport cython

from aiompi.leaf.memory cimport Span

cdef int MAX_DEPTH, LONG_STRING, SHORT_STRING, ITEM_COST, FLOAT_COST, NUMBER_COST
cdef Py_ssize_t UNSHARED
cdef dict NUMBERS, COLLECTIONS
cdef list CODES
cdef object ndarray, unpackb, getrefcount, ARRAY
cdef object IS_TUPLE, IS_SET, IS_FROZENSET, IS_COMPLEX, IS_BIG_INT, IS_PART, IS_ARRAY, IS_SCALAR


@cython.final
cdef class MarkerEncoder:
    cdef bint allow_pickle, must_share
    cdef Py_ssize_t distinct_bytes, repeated_bytes
    cdef set seen, repeated
    cdef dict references, records
    cdef list parts

    cdef object run(self, object value)
    cdef object mark(self, object value, int depth)
    @cython.locals(length=Py_ssize_t, room=Py_ssize_t)
    cdef bint _may_repeat(self, str text) except -1
    cdef object _mark_shared(self, object value, int depth)
    cdef object _repeat(self, object key, object value, int depth)
    cdef object _mark_once(self, object key, object value, int depth)
    cdef object _rewrite(self, object value, int depth)
    @cython.locals(marked=list, index=Py_ssize_t)
    cdef list _mark_list(self, list items, int depth)
    cdef list _mark_collection(self, object items, int depth)
    @cython.locals(marked=dict, unchanged=Py_ssize_t)
    cdef object _mark_dict(self, dict mapping, int depth)
    @cython.locals(block=Span)
    cdef object _mark_array(self, object array, int depth)
    cdef object _add(self, object part)


@cython.locals(first=dict)
cdef dict _first_items(dict mapping, Py_ssize_t count)


@cython.final
cdef class MarkerCode:
    pass


@cython.final
cdef class MarkerDecoder:
    cdef list parts, shared
    cdef dict depths

    cdef object read(self)


cdef object _restore_array(object code, object shape, object fortran, object part)
