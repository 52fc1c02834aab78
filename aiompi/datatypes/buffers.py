"""`Buffer`: a message's memory and its type, and the fast parser for common buffer specs.

Code that may get any kind of buffer uses ``size``, `Buffer.write`, `Buffer.read_into`,
`Buffer.piece` and `Buffer.window`. A buffer is contiguous, and can be used as a plain span, only if
``nbytes == size``.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np
from numpy import ndarray

from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.dataloop import CopyState, Dataloop, ItemLayout
from aiompi.datatypes.dataloop_builder import array_dataloop, repeat
from aiompi.datatypes.named import BYTE, NUMBER_TYPES
from aiompi.datatypes.overlap import overlaps_itself
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.memory import Span

DATATYPES = [NUMBER_TYPES.get(number, BYTE) for number in range(max(NUMBER_TYPES) + 1)]
ELEMENTS = [datatype._element for datatype in DATATYPES]
CHUNK_SIZE = 256 * 1024
"""A copy may pass over its memory once for each field, so it works in cache-sized chunks."""
OVERLAP_WORK = 1000


class InPlace:
    """The type of ``IN_PLACE``."""

    __module__ = "aiompi"

    def __new__(cls) -> "InPlace":
        return IN_PLACE  # it is compared by identity

    def __reduce__(self) -> str:
        return "IN_PLACE"

    def __repr__(self) -> str:
        return "aiompi.IN_PLACE"


IN_PLACE = object.__new__(InPlace)


class Buffer(Span):
    """The bytes to send, or the memory to receive into.

    ``layout`` and ``shape`` say how its bytes differ from those of a flat, native array. ``array``
    is the spec's array. It is None if there is nothing to know about that array: it is in C order,
    and has one axis or was given with its own datatype.
    """

    datatype: DatatypeBase
    array: Any
    size: int
    element: int
    layout: int
    shape: int
    borrowed: bool
    """Whether the caller could still change these bytes."""

    def __init__(self) -> None:
        self.release()
        self.clear()

    def clear(self) -> None:
        """Reset every field but the memory. Call it after ``__new__`` in place of ``__init__``."""
        self.datatype = BYTE
        self.array = None
        self.size = self.element = self.layout = self.shape = 0
        self.borrowed = False

    def parse_plain(self, spec: Any, writable: bool) -> bool:
        """Refer to ``spec`` if it is a flat array of native numbers. Return whether it is."""
        number = self.hold_numbers(spec) if type(spec) is ndarray else -1
        if number < 0 or (writable and self.readonly):
            return False
        self.datatype, self.element = DATATYPES[number], ELEMENTS[number]
        self.array = None
        self.size = self.nbytes
        self.layout = self.shape = 0
        self.borrowed = True
        return True

    def cover(self, span: Span, offset: int, nbytes: int, element: int) -> None:
        """Refer to a part of ``span``."""
        self.narrow(span, offset, nbytes)
        self.size = nbytes
        self.element = element

    def piece(self, position: int, limit: int) -> Span:
        """Some bytes of the message from ``position`` on: at least one, at most ``limit``."""
        piece = Span.__new__(Span)
        piece.narrow(self, position, min(limit, self.size - position))
        return piece

    def read_into(self, position: int, target: Span, offset: int, nbytes: int) -> None:
        """Copy bytes of the message into ``target``, which may be noncontiguous."""
        target.write(offset, self, position, nbytes)

    def window(self, position: int, nbytes: int, element: int) -> "Buffer":
        """A part of the message, as a message with no layout."""
        window = Buffer.__new__(Buffer)
        window.clear()
        window.cover(self, position, nbytes, element)
        window.borrowed = True
        return window

    def overlaps(self, other: Span) -> bool:
        """Whether the two share a byte. If either is noncontiguous, whether they may."""
        if isinstance(other, NoncontiguousBuffer):
            return other.overlaps(self)
        return Span.overlaps(self, other)


class NoncontiguousBuffer(Buffer):
    """The packed bytes of ``dataloop`` from ``start`` on. As a span, it is empty.

    ``memory`` reaches from the dataloop's lowest byte to its highest. ``raw`` is the same memory
    without the conversion of byte order that a record's dataloop makes.
    """

    memory: Span
    dataloop: Dataloop
    start: int
    raw: Buffer | None

    def setup(self, memory: Span, dataloop: Dataloop, start: int, size: int, element: int) -> None:
        """Set every field. Call it after ``__new__`` in place of ``__init__``."""
        self.release()
        self.clear()
        self.memory, self.dataloop, self.raw = memory, dataloop, None
        self.start, self.size, self.element = start, size, element
        self.borrowed = True

    def _check(self, position: int, nbytes: int) -> None:
        if position < 0 or nbytes < 0 or nbytes > self.size - position:
            raise IndexError(f"{nbytes} bytes at {position} are outside a message of {self.size}")

    def _copy(self, position: int, packed: Span, offset: int, nbytes: int, unpack: bool) -> None:
        self._check(position, nbytes)
        copy = CopyState.__new__(CopyState)
        copy.memory, copy.packed, copy.unpacking = self.memory, packed, unpack
        position += self.start
        while nbytes:
            chunk = min(nbytes, CHUNK_SIZE)
            self.dataloop.copy_range(copy, 0, position, position + chunk, offset)
            position += chunk
            offset += chunk
            nbytes -= chunk

    def write(self, offset: int, source: Span, source_offset: int, nbytes: int) -> None:
        self._copy(offset, source, source_offset, nbytes, True)

    def read_into(self, position: int, target: Span, offset: int, nbytes: int) -> None:
        if not isinstance(target, NoncontiguousBuffer):
            self._copy(position, target, offset, nbytes, False)
            return
        self._check(position, nbytes)
        while nbytes:
            piece = self.piece(position, min(nbytes, CHUNK_SIZE))
            target.write(offset, piece, 0, piece.nbytes)
            position += piece.nbytes
            offset += piece.nbytes
            nbytes -= piece.nbytes

    def piece(self, position: int, limit: int) -> Span:
        """A packed copy of as many bytes as there are, up to ``limit``."""
        piece = Span.__new__(Span)
        piece.allocate(min(limit, self.size - position))
        self._copy(position, piece, 0, piece.nbytes, False)
        return piece

    def window(self, position: int, nbytes: int, element: int) -> Buffer:
        self._check(position, nbytes)
        window = NoncontiguousBuffer.__new__(NoncontiguousBuffer)
        window.setup(self.memory, self.dataloop, self.start + position, nbytes, element)
        return window

    def overlaps(self, other: Span) -> bool:
        if not isinstance(other, NoncontiguousBuffer):
            return self.memory.overlaps(other)
        second: NoncontiguousBuffer = other
        if not self.memory.overlaps(second.memory):
            return False
        if self.array is None or second.array is None:
            return True
        return bool(np.may_share_memory(self.array, second.array, OVERLAP_WORK))  # type: ignore[arg-type]


class BufferChain(Buffer):
    """A message to send that lies in several spans, none of them empty."""

    def __init__(self, parts: list[Span], element: int, borrowed: bool) -> None:
        Buffer.__init__(self)
        self.parts = parts
        self.starts = list(accumulate([length_of(part) for part in parts], initial=0))
        self.size = self.starts[-1]
        self.element = element
        self.borrowed = borrowed

    def piece(self, position: int, limit: int) -> Span:
        index = bisect_right(self.starts, position) - 1
        nbytes = min(limit, self.starts[index + 1] - position)
        return piece_of(self.parts[index], position - self.starts[index], nbytes)


NOTHING = Buffer()


def names_in_place(spec: Any) -> bool:
    """Whether ``spec`` is ``IN_PLACE``, alone or with a count or a datatype that is ignored."""
    if type(spec) is list or type(spec) is tuple:
        return len(spec) > 0 and spec[0] is IN_PLACE
    return spec is IN_PLACE


def may_be_retyped(buffer: Buffer) -> bool:
    """Whether its datatype or its order may differ from those of the spec's array."""
    return buffer.array is not None and buffer.shape == 0


def length_of(span: Span) -> int:
    """The number of bytes in a span, or in a noncontiguous buffer."""
    if isinstance(span, NoncontiguousBuffer):
        noncontiguous: NoncontiguousBuffer = span
        return noncontiguous.size
    return span.nbytes


def piece_of(span: Span, position: int, nbytes: int) -> Span:
    """These bytes of a span or of a noncontiguous buffer, as contiguous memory to read."""
    if isinstance(span, NoncontiguousBuffer):
        noncontiguous: NoncontiguousBuffer = span
        return noncontiguous.piece(position, nbytes)
    piece = Span.__new__(Span)
    piece.narrow(span, position, nbytes)
    return piece


def over(memory: Span, origin: int, dataloop: Dataloop, element: int) -> Buffer:
    """A buffer for ``dataloop``, whose displacement 0 is at byte ``origin`` of ``memory``."""
    low = origin + dataloop.low if dataloop.size else 0
    if low < 0 or dataloop.high - dataloop.low > memory.nbytes - low:
        raise ArgumentValueError(
            f"the data reach outside the buffer: from byte {low} to byte "
            f"{low + dataloop.high - dataloop.low}, where it has {memory.nbytes}",
            ErrorClass.COUNT,
        )
    if dataloop.contiguous:
        flat = Buffer.__new__(Buffer)
        flat.clear()
        flat.cover(memory, low, dataloop.size, element)
        flat.borrowed = True
        return flat
    reach = Span.__new__(Span)
    reach.narrow(memory, low, dataloop.high - dataloop.low)
    noncontiguous = NoncontiguousBuffer.__new__(NoncontiguousBuffer)
    noncontiguous.setup(reach, dataloop, 0, dataloop.size, element)
    return noncontiguous


def overlapping(dataloop: Dataloop) -> bool:
    """Whether a receive into ``dataloop`` would write some byte twice."""
    return dataloop.overlapping or (dataloop.interleaved and overlaps_itself(dataloop))


def items_of(item_layout: ItemLayout, count: int) -> Dataloop:
    """The dataloop of ``count`` items. The last is cached, since counts often repeat."""
    if count != item_layout.recent_count:
        item_layout.recent = repeat(item_layout.dataloop, count, item_layout.extent)
        item_layout.recent_count = count
    return item_layout.recent


def place(memory: Span, origin: int, count: int, item_layout: ItemLayout) -> Buffer:
    """``count`` items from byte ``origin`` of ``memory`` on, or an argument error."""
    return over(memory, origin, items_of(item_layout, count), item_layout.element)


def shape_code(array: Any) -> int:
    """A hash of the shape, or 0 for a flat array."""
    return hash(array.shape) | 1 if array.ndim > 1 else 0


def _parse_view(array: Any, datatype: Any, writable: bool) -> Buffer | None:
    dtype = array.dtype
    number = dtype.num
    if number not in NUMBER_TYPES or not dtype.isnative or array.flags.f_contiguous:
        return None
    own = DATATYPES[number]
    if not (datatype is None or datatype is own):
        return None
    item_layout = own._item_layout
    memory = Span.__new__(Span)
    origin = memory.hold_extent(array)
    dataloop = array_dataloop(item_layout.dataloop, array.shape, array.strides)
    if writable and (memory.readonly or overlapping(dataloop)):
        return None
    buffer = over(memory, origin, dataloop, item_layout.element)
    buffer.datatype = own
    if datatype is None:
        buffer.array, buffer.shape = array, shape_code(array)
    return buffer


def parse_common(spec: Any, writable: bool) -> Buffer | None:
    """The buffer for the usual specs of an array of native numbers. None for any other spec."""
    listed = (type(spec) is list or type(spec) is tuple) and 2 <= len(spec) <= 3
    array = spec[0] if listed else spec
    if type(array) is not ndarray:
        return None
    whole = Buffer.__new__(Buffer)
    number = whole.hold_block(array)
    if number < 0:
        if not listed:
            return _parse_view(array, None, writable)
        typed = len(spec) == 2 and isinstance(spec[1], DatatypeBase)
        return _parse_view(array, spec[1], writable) if typed else None
    if writable and whole.readonly:
        return None
    if not listed:
        whole.clear()
        whole.datatype, whole.element = DATATYPES[number], ELEMENTS[number]
        whole.array, whole.size, whole.shape = array, whole.nbytes, shape_code(array)
        whole.borrowed = True
        return whole
    datatype = spec[-1]
    item_layout = datatype._item_layout if isinstance(datatype, DatatypeBase) else None
    if item_layout is None:
        return None
    if len(spec) == 3 and type(spec[1]) is int and 0 <= spec[1] <= whole.nbytes:
        count = spec[1]
    elif len(spec) == 2 and item_layout.extent > 0 and whole.nbytes % item_layout.extent == 0:
        count = whole.nbytes // item_layout.extent
    else:
        return None
    if item_layout.dense and item_layout.extent and count <= whole.nbytes // item_layout.extent:
        buffer = whole.window(0, count * item_layout.extent, item_layout.element)
    else:
        dataloop = items_of(item_layout, count)
        if dataloop.low < 0 or dataloop.high > whole.nbytes or (writable and overlapping(dataloop)):
            return None
        buffer = over(whole, 0, dataloop, item_layout.element)
    buffer.datatype = datatype
    if item_layout.element != ELEMENTS[number]:
        buffer.array = array
    return buffer
