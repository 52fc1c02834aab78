# cython: boundscheck=False, wraparound=False, cdivision=True
"""`parse_buffer`: the one entry that turns a buffer spec into a `Buffer`.

Compiled, it reads the array's header and the datatype's C fields, and makes only the buffer. Its
helpers return None for a wrong spec, and for a rare one: ``BOTTOM``, the other byte order, device
arrays, and a view with a derived type. `aiompi.datatypes.specs` parses those, or raises the error.
"""

from typing import Any

from numpy import asarray, generic, ndarray

from aiompi._util.free_list import FreeList
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import (
    Buffer,
    NoncontiguousBuffer,
    items_of,
    overlapping,
    own_datatype,
    view_dataloop,
)
from aiompi.datatypes.dataloop import Dataloop, DatatypeHandle, ItemLayout
from aiompi.datatypes.device import DeviceArrayError
from aiompi.datatypes.dtypes import from_code
from aiompi.datatypes.elements import FORTRAN, UNCHECKED, UNTYPED
from aiompi.datatypes.named import BYTE, NUMBER_TYPES, UNSIGNED_CHAR
from aiompi.datatypes.specs import parse_spec, view_as_array
from aiompi.errors import MPIError
from aiompi.leaf import blocking, objects
from aiompi.leaf.memory import (
    C_ORDER,
    FORTRAN_ORDER,
    NOT_AN_ARRAY,
    RAW_BYTES,
    STRIDED,
    count_of,
    ndim_of,
    number_of,
    order_of,
    shape_code,
)

DATATYPES = [NUMBER_TYPES.get(number, BYTE) for number in range(RAW_BYTES + 1)]
BY_CODE: dict[str, DatatypeBase] = {}
MOST_CODES = 256
FREE_BUFFERS = FreeList()


def parse_buffer(spec: Any, writable: bool) -> Buffer:
    """The buffer for any buffer spec, or an argument error. See `aiompi.datatypes.device`."""
    memory: Buffer | None = FREE_BUFFERS.take()
    buffer = decode_spec(Buffer.__new__(Buffer) if memory is None else memory, spec, writable)
    if buffer is None:
        return parse_spec(spec, writable)
    return buffer


def recycle_buffer(buffer: Buffer | None) -> None:
    """The caller is about to drop it. See `aiompi._util.free_list`."""
    if type(buffer) is Buffer and objects.references(buffer) == 1:
        buffer.release()
        buffer.clear()
        FREE_BUFFERS.put(buffer)


def decode_spec(memory: Buffer, spec: Any, writable: bool) -> Buffer | None:
    """`parse_buffer`, but None if the spec is wrong or rare. See `decode_into` for ``memory``."""
    if type(spec) is not list and type(spec) is not tuple:
        return decode_into(memory, spec, None, -1, 0, writable)
    return _decode_list(memory, spec, writable)


def _decode_list(memory: Buffer, spec: Any, writable: bool) -> Buffer | None:
    length = len(spec)
    if not 2 <= length <= 4:
        return None
    last = spec[length - 1]
    datatype = committed_datatype(last)
    if datatype is None and length > 2 and last is not None:
        return None
    count: Any = None
    offset: Any = None
    if length == 4:
        count, offset = spec[1], spec[2]
    elif length == 3 or datatype is None:
        count = spec[1]
        if (type(count) is tuple or type(count) is list) and len(count) == 2:
            count, offset = count[0], count[1]
    items = -1 if count is None else count_of(count)
    skipped = 0 if offset is None else count_of(offset)
    if skipped < 0 or (items < 0 and count is not None):
        return None
    return decode_into(memory, spec[0], datatype, items, skipped, writable)


def committed_datatype(given: Any) -> DatatypeBase | None:
    """A committed datatype, or the datatype of a type code. None for anything else."""
    if type(given) is str:
        known = BY_CODE.get(given)
        if known is None:
            try:
                known = from_code(given)
            except MPIError:
                return None
            if len(BY_CODE) < MOST_CODES:
                BY_CODE[given] = known
        return known
    if not isinstance(given, DatatypeHandle):
        return None
    datatype: Any = given
    if datatype._item_layout is None:
        datatype._bind(datatype._definition)  # another handle may have committed it
    return None if datatype._item_layout is None else datatype


def decode(
    source: Any, datatype: DatatypeBase | None, count: int, offset: int, writable: bool
) -> Buffer | None:
    """``count`` items of ``source`` from item ``offset`` on. None if that is wrong, or is rare.

    ``datatype`` comes from `committed_datatype`, or is None for its own. A count of -1 means all.
    """
    return decode_into(Buffer.__new__(Buffer), source, datatype, count, offset, writable)


def decode_into(
    memory: Buffer,
    source: Any,
    datatype: DatatypeBase | None,
    count: int,
    offset: int,
    writable: bool,
) -> Buffer | None:
    """`decode`, where the caller gives the buffer. A result with gaps only refers to ``memory``."""
    buffer = _decode_numbers(memory, source, datatype, count, offset, writable)
    if buffer is not None and blocking.in_call():
        return _unchecked(buffer, source, datatype)
    return buffer


def _unchecked(buffer: Buffer, source: Any, datatype: DatatypeBase | None) -> Buffer | None:
    """``buffer`` as mpi4py sees it: bytes in memory order, with no shape or element to compare."""
    if buffer.array is not None:
        if order_of(source) == STRIDED:
            return None
        buffer.array, buffer.shape, buffer.layout = None, 0, 0
    if datatype is None:
        if source is None:
            return None
        if buffer.datatype is BYTE:
            buffer.datatype = UNSIGNED_CHAR
        elif order_of(source) != NOT_AN_ARRAY and number_of(source) < 0:
            return None
    buffer.element = UNCHECKED
    return buffer


def _decode_numbers(
    memory: Buffer,
    source: Any,
    datatype: DatatypeBase | None,
    count: int,
    offset: int,
    writable: bool,
) -> Buffer | None:
    """It decodes a plain array of numbers itself, and passes the rest on."""
    number = memory.hold_numbers(source)
    if number < 0 or offset or type(source) is not ndarray or (writable and memory.readonly):
        return _decode_any(memory, source, datatype, count, offset, writable)
    memory.datatype = DATATYPES[number]
    if not (datatype is None or datatype is memory.datatype):
        return _decode_any(memory, source, datatype, count, offset, writable)
    memory.size, memory.element = memory.nbytes, memory.datatype._element
    memory.layout, memory.shape, memory.array, memory.borrowed = 0, 0, None, True
    if count >= 0:
        if count > memory.nbytes // memory.datatype._size:
            return None
        memory.cover(memory, 0, count * memory.datatype._size, memory.element)
    elif datatype is None and ndim_of(source) > 1:
        memory.shape, memory.array = shape_code(source), source
    return memory


def _decode_any(
    memory: Buffer,
    source: Any,
    datatype: DatatypeBase | None,
    count: int,
    offset: int,
    writable: bool,
) -> Buffer | None:
    """`decode_into`, unless the source is a C array of numbers that are read as what they are."""
    bare = datatype is None and count < 0 and offset == 0
    memory.clear()
    own: DatatypeBase | None
    order = order_of(source)
    if order == NOT_AN_ARRAY:
        number = memory.hold_buffer(source)
        if number < 0 and hasattr(source, "__dlpack__") and not isinstance(source, generic):
            try:
                array, untyped = view_as_array(source)
            except DeviceArrayError:
                return None
            return None if untyped else decode(array, datatype, count, offset, writable)
        if number < 0:
            return None
        own = DATATYPES[number]
    else:
        own = own_datatype(source)
        if own is None:
            return None
        memory.hold_extent(source)
    if datatype is None:
        datatype = own
    item_layout, own_layout = datatype._item_layout, own._item_layout
    assert own_layout is not None
    if item_layout is None or (writable and memory.readonly and memory.nbytes):
        return None
    retyped = item_layout.element != own_layout.element and own_layout.extent > 1
    if order == STRIDED:
        if not (item_layout is own_layout or (item_layout.dense and own_layout.dense)):
            return None
        dataloop = view_dataloop(own_layout.dataloop, source)
        memory.narrow(memory, own_layout.dataloop.low, dataloop.high - dataloop.low)
        buffer = _items_in_view(memory, dataloop, item_layout, count, offset, writable)
    elif count < 0 and offset == 0 and item_layout is own_layout and item_layout.dense:
        buffer, memory.size = memory, memory.nbytes
    else:
        buffer = _items_in_block(memory, item_layout, count, offset, writable)
    if buffer is None:
        return None
    buffer.datatype, buffer.element, buffer.borrowed = datatype, item_layout.element, True
    if order == NOT_AN_ARRAY:
        if retyped and item_layout.element != UNTYPED:
            buffer.array = asarray(memoryview(source))
        return buffer
    if bare and ndim_of(source) > 1:
        buffer.shape = shape_code(source)
        buffer.layout = FORTRAN if order == FORTRAN_ORDER else 0
    if buffer.shape or retyped or order != C_ORDER:
        buffer.array = source if type(source) is ndarray else asarray(source)
    return buffer


def _items_in_block(
    block: Buffer, item_layout: ItemLayout, count: int, offset: int, writable: bool
) -> Buffer | None:
    """The items in contiguous memory. The result is ``block`` itself if they leave no gap."""
    nbytes, extent = block.nbytes, item_layout.extent
    held = nbytes // extent if extent > 0 else 0
    if offset > held or count > nbytes or (count < 0 and held * extent != nbytes):
        return None
    if count < 0:
        count = held - offset
    if item_layout.dense and count <= held - offset:
        block.cover(block, offset * extent, count * extent, item_layout.element)
        return block
    dataloop = items_of(item_layout, count)
    low = offset * extent + dataloop.low
    if low < 0 or dataloop.high - dataloop.low > nbytes - low:
        return None
    return _select(block, low, dataloop, 0, dataloop.size, writable)


def _items_in_view(
    memory: Buffer,
    dataloop: Dataloop,
    item_layout: ItemLayout,
    count: int,
    offset: int,
    writable: bool,
) -> Buffer | None:
    """The items among the packed bytes of a strided view."""
    size = item_layout.size
    if size == 0 or (count < 0 and dataloop.size % size):
        return None
    left = dataloop.size // size - offset
    if left < 0 or count > left:
        return None
    if count < 0:
        count = left
    return _select(memory, 0, dataloop, offset * size, count * size, writable)


def _select(
    memory: Buffer, low: int, dataloop: Dataloop, start: int, size: int, writable: bool
) -> Buffer | None:
    """``size`` packed bytes from ``start`` on, of a dataloop that begins at byte ``low``."""
    if dataloop.contiguous:
        memory.cover(memory, low + start, size, 0)
        return memory
    if writable and overlapping(dataloop):
        return None
    memory.narrow(memory, low, dataloop.high - dataloop.low)
    buffer = NoncontiguousBuffer.__new__(NoncontiguousBuffer)
    buffer.setup(memory, dataloop, start, size, 0)
    return buffer
