"""Buffers over numpy arrays, and conversion between C and Fortran order and byte orders."""

import operator
from itertools import accumulate

from aiompi.datatypes.buffers import Buffer, NoncontiguousBuffer, over
from aiompi.datatypes.dataloop import Dataloop
from aiompi.datatypes.dataloop_builder import array_dataloop, run, swapped
from aiompi.datatypes.dtypes import datatype_of, has_foreign_fields, native_dataloop, whole_item
from aiompi.datatypes.elements import (
    FOREIGN_FIELDS,
    FORTRAN,
    SWAPPED,
    UNTYPED,
    Array,
    compatible,
    word_of,
)
from aiompi.datatypes.typemap import concatenate
from aiompi.leaf.memory import Span

Dimensions = tuple[tuple[int, ...], tuple[int, ...]]
"""A shape and its strides."""


def in_index_order(array: Array, item: Dataloop, element: int) -> Buffer:
    """A buffer of the bytes that ``item`` selects in each item of ``array``, in index order."""
    memory = Span.__new__(Span)
    origin = memory.hold_extent(array)
    return over(memory, origin, array_dataloop(item, array.shape, array.strides), element)


def item_dataloop(array: Array, convert: bool) -> Dataloop:
    """The data in one item. With ``convert``, a record's fields are in this host's byte order."""
    if convert and has_foreign_fields(array.dtype):
        return native_dataloop(array.dtype)
    return datatype_of(array.dtype)._definition.item_layout.dataloop


def arranged(buffer: Buffer, element: int, layout: int, shape: int) -> Buffer:
    """A view of ``buffer`` that receives a message with this element, layout and shape."""
    differences, typed = layout ^ buffer.layout, UNTYPED not in (element, buffer.element)
    result = buffer
    if differences & FORTRAN and shape == buffer.shape != 0:
        array = buffer.array.T if layout & FORTRAN else buffer.array
        result = in_index_order(array, item_dataloop(array, typed), buffer.element)
    elif differences & FOREIGN_FIELDS and not typed and isinstance(buffer, NoncontiguousBuffer):
        result = buffer.raw or buffer
    if differences & SWAPPED and typed:
        result = _swapped(result, word_of(element))
    return result


def _swapped(buffer: Buffer, word: int) -> Buffer:
    if isinstance(buffer, NoncontiguousBuffer):
        dataloop = buffer.dataloop
        whole = over(buffer.memory, -dataloop.low, swapped(dataloop, word), buffer.element)
        return whole.window(buffer.start, buffer.size, buffer.element)
    return over(buffer, 0, swapped(run(0, buffer.size), word), buffer.element)


def native_view(array: Array, element: int, dimensions: Dimensions | None = None) -> Buffer:
    """The items of ``array`` in native byte order, in index order or as ``dimensions`` say."""
    memory = Span.__new__(Span)
    origin = memory.hold_extent(array)
    dataloop = array_dataloop(
        item_dataloop(array, True), *dimensions or (array.shape, array.strides)
    )
    buffer = over(memory, origin, dataloop, element)
    if array.dtype.isnative or array.dtype.names is not None:
        return buffer
    return _swapped(buffer, word_of(element))


def native(buffer: Buffer, index_order: bool = False) -> Buffer:
    """``buffer`` in native byte order. A Fortran array stays in memory order by default."""
    if not buffer.layout:
        return buffer
    layout = 0 if index_order else buffer.layout & FORTRAN
    return arranged(buffer, buffer.element, layout, buffer.shape)


def as_fortran(buffer: Buffer, like: Buffer) -> Buffer:
    """The flat ``buffer`` as a native array with the shape and the order of ``like``."""
    item, shape = run(0, like.array.itemsize), like.array.shape
    reordered = over(buffer, 0, array_dataloop(item, shape, like.array.strides), buffer.element)
    reordered.layout = buffer.layout & SWAPPED
    return native(reordered)


def transposed(buffer: Buffer, shape: tuple[int, ...], item_size: int, layout: int) -> Buffer:
    """Flat blocks of ``shape`` that lie in the order of ``layout``, read in the other order."""
    shape = shape if layout & FORTRAN else shape[::-1]
    *strides, size = accumulate(shape, operator.mul, initial=item_size)
    dataloop = array_dataloop(
        whole_item(item_size), (buffer.size // size, *shape), (size, *strides)
    )
    return over(buffer, 0, dataloop, buffer.element)


def begins_with(buffer: Buffer, element: int, nbytes: int) -> bool:
    """Whether a message that ends inside a record matches the first fields of the buffer's type."""
    signature = buffer.datatype._definition.typemap.signature
    parts = signature.prefix(nbytes) if signature.parts else None
    return parts is not None and compatible(element, concatenate(parts).element)
