cimport cython

from aiompi.collectives.data cimport Data
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.datatypes.buffers cimport Buffer, BufferChain
from aiompi.leaf.memory cimport Span

cdef int COPY, INPUT, OUTPUT, SCRATCH, OBJECT, NONE, ONE
cdef list NO_SCRATCH


@cython.final
cdef class Item:
    cdef public Buffer encoded
    cdef public object value
    cdef public list parts
    cdef public bint decoded
    cdef public int source


@cython.locals(item=Item)
cpdef Item new_item(Buffer encoded, object value, int source=*)


cdef class ItemData(Data):
    cdef public Context context
    cdef public object name, sources, destinations
    cdef public list regions
    cdef public bint bundled

    cpdef object arrange(self, Context context, object name, list inputs, Py_ssize_t outputs)
    cpdef object begin(self, Schedule schedule)
    cdef Buffer bytes_of(self, Item item)
    @cython.locals(region=list)
    cpdef Buffer outgoing(self, Step step)
    cdef Buffer _for_bundle(self, Item item)
    cpdef Buffer incoming(self, Step step)
    @cython.locals(encoded=Buffer)
    cpdef object received(self, Step step, Span payload)
    @cython.locals(items=list)
    cpdef object store(self, int region, Py_ssize_t index, Item item)
    @cython.locals(items=list, item=Item)
    cdef Item item(self, int region, Py_ssize_t index)
    @cython.locals(source=list, index=Py_ssize_t)
    cpdef object local(self, Step step)


@cython.locals(item=Item)
cdef Item _item(Context context, object name, object value)


cdef class ObjectData(ItemData):
    cdef int returns
    cdef public object function, senders
    cdef public bint snapshot, copies_operands

    @cython.locals(index=Py_ssize_t)
    cdef object setup(self, Context context, object name, list inputs, Py_ssize_t outputs,
                      int returns)
    cpdef object begin(self, Schedule schedule)
    cdef object _copy_borrowed(self, list items)
    cdef bint _is_borrowed(self, Item item) except -1
    cdef Py_ssize_t _bytes_to_split(self, Item item) except -1
    @cython.locals(left=Item, right=Item)
    cpdef object local(self, Step step)
    cdef object _decode(self, Item item, Py_ssize_t index)
    @cython.locals(work=Py_ssize_t, items=list)
    cpdef object end(self)
    @cython.locals(items=list, index=Py_ssize_t)
    cpdef object value(self)
