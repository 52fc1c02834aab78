"""`Buffer`: a message's memory and its type.

Code that may get any kind of buffer uses ``size``, `Buffer.write`, `Buffer.read_into`,
`Buffer.piece` and `Buffer.window`. A buffer is contiguous, and can be used as a plain span, only if
``nbytes == size``.
"""

from bisect import bisect_right
from itertools import accumulate
from typing import Any

import numpy as np

from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.dataloop import Dataloop, ItemLayout, VectorLoop, repeated
from aiompi.datatypes.dtypes import plain_datatype
from aiompi.datatypes.named import BYTE, NUMBER_TYPES
from aiompi.datatypes.overlap import overlaps_itself
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf.memory import (
    FORTRAN_ORDER,
    RAW_BYTES,
    Span,
    dtype_of,
    length_along,
    ndim_of,
    number_of,
    order_of,
    stride_along,
)

DATATYPES = [NUMBER_TYPES.get(number, BYTE) for number in range(RAW_BYTES + 1)]
OTHER_DATATYPES: dict[np.dtype[Any], DatatypeBase | None] = {}
MOST_DTYPES = 256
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
        return "IN_PLACE"

    def __int__(self) -> int:
        return -1


IN_PLACE = object.__new__(InPlace)


class Buffer(Span):
    """The bytes to send, or the memory to receive into.

    ``layout`` and ``shape`` say how its bytes differ from those of a flat, native array. ``array``
    is the spec's array. It may be None if there is nothing to know about that array: it is in C
    order, and has one axis or was given with a datatype that can't misread it.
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
        if other.nbytes == 0 and isinstance(other, NoncontiguousBuffer):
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
        position += self.start
        while nbytes:
            chunk = min(nbytes, CHUNK_SIZE)
            self.dataloop.copy_range(
                self.memory, 0, packed, offset, position, position + chunk, unpack
            )
            position += chunk
            offset += chunk
            nbytes -= chunk

    def _copy_directly(
        self, position: int, target: "NoncontiguousBuffer", offset: int, nbytes: int
    ) -> int:
        """Copy whole blocks, if both are vectors of blocks of one width. Return how many bytes."""
        if not (isinstance(self.dataloop, VectorLoop) and isinstance(target.dataloop, VectorLoop)):
            return 0
        ours: VectorLoop = self.dataloop
        theirs: VectorLoop = target.dataloop
        width, position, offset = ours.body.size, position + self.start, offset + target.start
        alike = ours.body.contiguous and theirs.body.contiguous and theirs.body.size == width
        if not alike or position % width or offset % width or self.memory.overlaps(target.memory):
            return 0
        to = theirs.first + offset // width * theirs.stride
        origin = ours.first + position // width * ours.stride
        target.memory.write_blocks(
            to, theirs.stride, self.memory, origin, ours.stride, nbytes // width, width, False
        )
        return nbytes - nbytes % width

    def write(self, offset: int, source: Span, source_offset: int, nbytes: int) -> None:
        self._copy(offset, source, source_offset, nbytes, True)

    def read_into(self, position: int, target: Span, offset: int, nbytes: int) -> None:
        if not isinstance(target, NoncontiguousBuffer):
            self._copy(position, target, offset, nbytes, False)
            return
        self._check(position, nbytes)
        other: NoncontiguousBuffer = target
        other._check(offset, nbytes)
        done = self._copy_directly(position, other, offset, nbytes)
        if done == nbytes:
            return
        piece = Span.__new__(Span)
        piece.allocate(min(nbytes - done, CHUNK_SIZE))
        while done < nbytes:
            chunk = min(nbytes - done, CHUNK_SIZE)
            self._copy(position + done, piece, 0, chunk, False)
            other._copy(offset + done, piece, 0, chunk, True)
            done += chunk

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
    if buffer.array is None or buffer.shape:
        return False
    own = own_datatype(buffer.array)
    if own is None or order_of(buffer.array) == FORTRAN_ORDER:
        return True
    return own._element != buffer.element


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
    if dataloop.overlapping or not dataloop.interleaved:
        return dataloop.overlapping
    return not dataloop.nests(dataloop) and overlaps_itself(dataloop)


def items_of(item_layout: ItemLayout, count: int) -> Dataloop:
    """The dataloop of ``count`` items."""
    return repeated(item_layout.dataloop, count, item_layout.extent)


def place(memory: Span, origin: int, count: int, item_layout: ItemLayout) -> Buffer:
    """``count`` items from byte ``origin`` of ``memory`` on, or an argument error."""
    extent = item_layout.extent
    fits = extent > 0 and origin >= 0 and 0 <= count <= (memory.nbytes - origin) // extent
    if not (fits and item_layout.dense):
        return over(memory, origin, items_of(item_layout, count), item_layout.element)
    flat = Buffer.__new__(Buffer)
    flat.clear()
    flat.cover(memory, origin, count * extent, item_layout.element)
    flat.borrowed = True
    return flat


def view_dataloop(item: Dataloop, array: Any) -> Dataloop:
    """The bytes that ``item`` selects in each item of ``array``, in index order."""
    for axis in range(ndim_of(array) - 1, -1, -1):
        item = repeated(item, length_along(array, axis), stride_along(array, axis))
    return item


def layout_of(datatype: DatatypeBase) -> ItemLayout:
    """The layout of one item, or an error if the type is null or is not committed."""
    item_layout = datatype._item_layout
    if item_layout is None:
        return datatype._ready()
    return item_layout


def own_datatype(array: Any) -> DatatypeBase | None:
    """The datatype of a bare array. None for objects, empty items and the other byte order."""
    number = number_of(array)
    if number >= 0:
        return DATATYPES[number]
    dtype = dtype_of(array)
    known = OTHER_DATATYPES.get(dtype)
    if known is None:
        if len(OTHER_DATATYPES) >= MOST_DTYPES:
            OTHER_DATATYPES.clear()
        known = OTHER_DATATYPES[dtype] = plain_datatype(dtype)
    return known
