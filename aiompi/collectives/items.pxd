cimport cython
from libc.stdint cimport int64_t

from aiompi._util.free_list cimport FreeList
from aiompi.collectives.data cimport Data, copy_in_slices, private_buffer
from aiompi.collectives.schedule cimport Schedule, Step
from aiompi.core.context cimport Context
from aiompi.datatypes.buffers cimport Buffer, BufferChain
from aiompi.leaf.memory cimport Span

cdef int COPY, INPUT, OUTPUT, OBJECT, NONE, ONE
cdef Py_ssize_t LONGEST_BUNDLED
cdef FreeList FREE_DATA


cdef class ItemData(Data):
    cdef Context context
    cdef object name, senders, destinations
    cdef list scratch
    cdef Py_ssize_t input_count, output_count
    cdef bint bundled

    @cython.final
    cdef int arrange(self, Context context, object name) except -1
    cdef int release(self) except -1
    cdef object item(self, int region, Py_ssize_t index)
    cdef object begin(self, Schedule schedule)
    cdef Buffer bytes_of(self, object item)
    cdef object item_from(self, Buffer message, int source)
    @cython.locals(payload=Buffer)
    cdef Buffer locate(self, Step step)
    @cython.locals(index=Py_ssize_t, message=Buffer, is_long=bint)
    cdef Buffer _bundle(self, Step step)
    cdef Buffer incoming(self, Step step)
    cdef bint take(self, Step step, Span frame, Py_ssize_t at, Py_ssize_t nbytes, int element,
                   int layout, int64_t shape) except -1
    @cython.locals(message=Buffer)
    cdef int received(self, Step step, Span payload) except -1
    @cython.final
    @cython.locals(index=Py_ssize_t)
    cdef object _store_message(self, Step step, Buffer message)
    cdef int store(self, int region, Py_ssize_t index, object item) except -1
    @cython.locals(index=Py_ssize_t)
    cdef object local(self, Step step)
    @cython.locals(index=Py_ssize_t)
    cdef Schedule announced(self)


@cython.final
cdef class Item:
    cdef Buffer encoded
    cdef object value
    cdef list parts
    cdef bint decoded
    cdef int source


@cython.locals(item=Item)
cdef Item _new_item(Buffer encoded, object value, int source)
@cython.locals(index=Py_ssize_t, item=Item, data=ObjectData)
cpdef ObjectData object_data(Context context, object name, list inputs, Py_ssize_t outputs,
                            int returns)


cdef class ObjectData(ItemData):
    cdef int returns
    cdef object function
    cdef list inputs, outputs
    cdef bint snapshot, copies_operands

    cdef bint calls_user(self) except -1
    cdef int release(self) except -1
    cdef int recycle(self) except -1
    cdef object item(self, int region, Py_ssize_t index)
    cdef int store(self, int region, Py_ssize_t index, object item) except -1
    @cython.locals(entry=Item)
    cdef Buffer bytes_of(self, object item)
    cdef object item_from(self, Buffer message, int source)
    cdef object begin(self, Schedule schedule)
    cdef Py_ssize_t _bytes_to_split(self, Item item) except -1
    @cython.locals(left=Item, right=Item)
    cdef object local(self, Step step)
    cdef object _decode(self, Item item, Py_ssize_t index)
    @cython.locals(work=Py_ssize_t)
    cdef object end(self)
    @cython.locals(index=Py_ssize_t)
    cdef object value(self)


cdef bint _is_borrowed(Item item) noexcept
cdef int _set_bytes(Item item, Buffer encoded, list parts) except -1
