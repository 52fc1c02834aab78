cimport cython

from aiompi.collectives.items cimport Item, ItemData, new_item
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.datatypes.buffers cimport BufferChain

cdef int COPY, INPUT, OUTPUT, OBJECT


@cython.locals(item=Item)
cdef Item _item(Context context, object name, object value)


cdef class ObjectData(ItemData):
    cdef int returns
    cdef public object function, senders
    cdef public bint snapshot, spares_operands

    cdef object setup(self, Context context, object name, list inputs, Py_ssize_t outputs,
                      int returns)
    cpdef object begin(self, Schedule schedule)
    cdef object _own_foreign(self, list items)
    cdef bint _is_foreign(self, Item item) except -1
    cdef Py_ssize_t _bytes_to_split(self, Item item) except -1
    @cython.locals(left=Item, right=Item)
    cpdef object local(self, Step step)
    cdef object _decode(self, Item item, Py_ssize_t index)
    @cython.locals(work=Py_ssize_t)
    cpdef object end(self)
    @cython.locals(items=list, index=Py_ssize_t)
    cpdef object value(self)
