# cython: boundscheck=False, wraparound=False, cdivision=True
"""Parses the buffer specs of collectives, where a buffer holds a block for each rank.

The array is decoded once, and each block is a row of numbers. A wrong spec, or one that
`aiompi.datatypes.decoder` calls rare, goes block by block through `aiompi.datatypes.specs`.
"""

from bisect import bisect_left
from collections.abc import Iterable
from typing import Any

from numpy import dtype, ndarray

from aiompi._util.arguments import at_least, integers
from aiompi.datatypes.arrays import native
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import NOTHING, Buffer, items_of, layout_of, overlapping, place
from aiompi.datatypes.dataloop import DatatypeHandle, ItemLayout
from aiompi.datatypes.decoder import committed_datatype, decode_into, decode_spec, parse_buffer
from aiompi.datatypes.device import on_host
from aiompi.datatypes.elements import FORTRAN, UNCHECKED, UNTYPED
from aiompi.datatypes.named import BYTE
from aiompi.datatypes.overlap import blocks_overlap
from aiompi.datatypes.specs import SpecMemory, as_datatype, is_number, split_spec
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf import blocking, ints, tables
from aiompi.leaf.memory import Span, ndim_of, shape_code

DISPLACEMENT, COUNT, START, SIZE, ELEMENT, LAYOUT, SHAPE, COLUMNS = range(8)
LARGEST = (1 << 62) - 1
KEPT_TABLE = 4096
INT32, INT64 = dtype("i4").num, dtype("i8").num
COUNT_ERROR, DISP_ERROR = ErrorClass.COUNT, ErrorClass.DISP


def decode_equal(memory: Buffer, spec: Any, number: int, writable: bool) -> Buffer | None:
    """As `decode_spec`, for a buffer of ``number`` equal blocks. A count is that of one block."""
    if not _is_listed(spec) or (len(spec) == 2 and isinstance(spec[1], DatatypeHandle)):
        buffer = decode_spec(memory, spec, writable)
        if buffer is None or number == 0 or buffer.size == 0:
            return buffer
        return None if buffer.size // buffer.datatype._size % number else buffer
    if len(spec) != 3:
        return None
    count, datatype = ints.small_int(spec[1], -1), committed_datatype(spec[2])
    if count < 0 or datatype is None:
        return None
    return decode_into(memory, spec[0], datatype, number * count, 0, writable)


def parse_equal(spec: Any, number: int, writable: bool) -> Buffer:
    """`decode_equal` for any spec, or an argument error."""
    if spec is None and blocking.in_call():
        raise ArgumentTypeError("None is not a buffer", ErrorClass.BUFFER)
    if _is_listed(spec):
        source, given, offset, datatype = split_spec(spec)
        if given is not None:
            total = at_least(0, given, "the count", ErrorClass.COUNT) * number
            spec = [source, total, offset, datatype]
    buffer = on_host(parse_buffer(spec, writable))
    count = buffer.size // max(1, buffer.datatype._size)
    if number and count % number:
        raise ArgumentValueError(
            f"the {'receive' if writable else 'send'} buffer has {count} elements, which is not "
            f"an equal block for each of {number} ranks; give a count, or use the v form",
            ErrorClass.COUNT,
        )
    return buffer


def _is_listed(spec: Any) -> bool:
    return isinstance(spec, list) or isinstance(spec, tuple)  # noqa: SIM101 (compiles to less)


def _is_sequence(given: Any) -> bool:
    if type(given) is int or _is_listed(given):
        return type(given) is not int
    if type(given) is ndarray:
        return ndim_of(given) != 0
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0


def read_numbers(given: Any, number: int, what: str, error_class: int) -> list[int]:
    """``number`` ints that are not negative, or an argument error. The list may be ``given``."""
    listed = given.tolist() if type(given) is ndarray else given
    if type(listed) is tuple:
        listed = list(listed)
    if type(listed) is list and _are_counts(listed, number):
        return listed
    return _checked_numbers(given, number, what, error_class)


def _are_counts(items: list[Any], number: int) -> bool:
    for index in range(len(items)):
        if ints.small_int(items[index], -1) < 0:
            return False
    return len(items) == number


def _checked_numbers(given: Any, number: int, what: str, error_class: int) -> list[int]:
    numbers: list[int] = integers(given, f"the {what}", error_class)
    if len(numbers) != number:
        raise ArgumentValueError(
            f"there are {len(numbers)} {what}; give {number}, one for each rank", error_class
        )
    if numbers and not 0 <= min(numbers) <= max(numbers) <= LARGEST:
        wanted = "0 or more" if min(numbers) < 0 else "less than 2**62"
        worst = min(numbers) if min(numbers) < 0 else max(numbers)
        raise ArgumentValueError(f"the {what} hold {worst}; give {wanted}", error_class)
    return numbers


def _datatype(given: Any) -> DatatypeBase:
    datatype = committed_datatype(given)
    return as_datatype(given) if datatype is None else datatype


class BufferBlocks:
    """A buffer's blocks, in this host's byte order. One object can read spec after spec.

    Each block has a row in ``table``. It is ``size`` bytes of ``whole`` from ``start`` on, unless
    it has a buffer of its own in ``separate``. Its ``layout`` and ``shape`` are for the caller.
    """

    def __init__(self) -> None:
        self.memory = Buffer()
        self.table, self.numbers = Span(), Span()
        self.clear()

    def clear(self) -> None:
        """Have no blocks, and refer to nothing of the program's."""
        self.buffer = self.whole = NOTHING
        """``buffer`` covers at least all the blocks, and has the array's shape and layout."""
        self.separate: list[Any] | None = None
        self.number = 0
        self.has_axes = False
        """Whether it is a bare array that has several axes. Rows then count in its items."""
        self.equal = False
        """Whether the spec is of a call whose blocks are all equal."""
        Span.release(self.memory)
        self.memory.array = None
        if self.table.nbytes > KEPT_TABLE:
            self.table.release()

    def displacement(self, index: int) -> int:
        """A block's first item."""
        return tables.get(self.table, index * COLUMNS + DISPLACEMENT)

    def count(self, index: int) -> int:
        """A block's items."""
        return tables.get(self.table, index * COLUMNS + COUNT)

    def start(self, index: int) -> int:
        """Where a block begins in its `memory_of`."""
        return tables.get(self.table, index * COLUMNS + START)

    def size(self, index: int) -> int:
        """A block's bytes."""
        return tables.get(self.table, index * COLUMNS + SIZE)

    def element(self, index: int) -> int:
        """A block's element code."""
        return tables.get(self.table, index * COLUMNS + ELEMENT)

    def layout(self, index: int) -> int:
        """What `describe` was given."""
        return tables.get(self.table, index * COLUMNS + LAYOUT)

    def shape(self, index: int) -> int:
        """What `describe` was given."""
        return tables.get(self.table, index * COLUMNS + SHAPE)

    def describe(self, index: int, layout: int, shape: int) -> None:
        """Set the layout and the shape with which a block travels."""
        tables.put(self.table, index * COLUMNS + LAYOUT, layout)
        tables.put(self.table, index * COLUMNS + SHAPE, shape)

    def memory_of(self, index: int) -> Buffer:
        """The buffer in which a block lies."""
        if self.separate is None or self.separate[index] is None:
            return self.whole
        own: Buffer = self.separate[index]
        return own

    def block(self, index: int) -> Buffer:
        """A block as a new buffer, which has no layout."""
        return self.memory_of(index).window(
            self.start(index), self.size(index), self.element(index)
        )

    def set_block(self, index: int, block: Buffer) -> None:
        """Give a block a buffer of its own."""
        if self.separate is None:
            self.separate = [None] * self.number
        self.separate[index] = block
        self.set_row(index, 0, block.size, block.element)

    def set_row(self, index: int, start: int, size: int, element: int) -> None:
        """Say where a block is."""
        tables.put(self.table, index * COLUMNS + START, start)
        tables.put(self.table, index * COLUMNS + SIZE, size)
        tables.put(self.table, index * COLUMNS + ELEMENT, element)

    def _resize(self, number: int) -> None:
        """Have ``number`` rows, and room for one more."""
        if self.table.nbytes < 8 * COLUMNS * (number + 1):
            self.table.allocate(8 * COLUMNS * (number + 1))
        self.number = number

    def insert_empty(self) -> None:
        """Put an empty block before the first."""
        self.table.write(8 * COLUMNS, self.table, 0, 8 * COLUMNS * self.number)
        for column in range(COLUMNS):
            tables.put(self.table, column, 0)
        self.number += 1
        if self.separate is not None:
            self.separate.insert(0, None)

    def split(self, buffer: Buffer, number: int) -> None:
        """Become ``number`` equal blocks of ``buffer``."""
        self._resize(number)
        self.buffer, self.whole = buffer, native(buffer) if buffer.layout else buffer
        size = buffer.size // number if number > 1 else buffer.size
        for index in range(number):
            self.set_row(index, index * size, size, buffer.element)

    def read_equal(self, spec: Any, number: int, writable: bool) -> None:
        """Read a spec of ``number`` equal blocks."""
        buffer = decode_equal(self.memory, spec, number, writable)
        self.split(parse_equal(spec, number, writable) if buffer is None else buffer, number)
        if self.buffer.shape and self.buffer.size and number:
            self.has_axes = self.equal = True
            self._fill(COUNT, self.size(0) // self.buffer.datatype._size, 0)
            self._fill(DISPLACEMENT, 0, self.count(0))

    def read_vector(self, spec: Any, number: int, writable: bool) -> None:
        """Read the spec of a v form. One number is every count, or the displacements' stride."""
        source, counts, displacements, given = spec, None, None, None
        if _is_listed(spec):
            length = len(spec)
            if not 2 <= length <= 4 or (type(spec[0]) is not ndarray and is_number(spec[0])):
                raise ArgumentTypeError(
                    f"a {type(spec).__name__} of {length} items is not a buffer spec: give buf, "
                    "[buf, counts], [buf, counts, datatype] or "
                    "[buf, counts, displacements, datatype]",
                    ErrorClass.BUFFER,
                )
            source, last = spec[0], spec[length - 1]
            if length == 4 or last is None or isinstance(last, (DatatypeHandle, str)):
                given, length = last, length - 1
            if length == 3:
                counts, displacements = spec[1], spec[2]
            elif length == 2:
                counts = spec[1]
                if isinstance(counts, tuple) and len(counts) == 2:
                    counts, displacements = counts
        self._resize(number)
        own = self._hold(source, writable, given is not None)
        datatype = own if given is None else _datatype(given)
        if counts is None:
            self._share_out(self._count_items(source, datatype, writable))
        else:
            self._read_column(COUNT, counts if _is_sequence(counts) else [counts] * number)
        if displacements is None:
            self._lay_end_to_end()
        elif _is_sequence(displacements):
            self._read_column(DISPLACEMENT, displacements)
        else:
            stride = at_least(0, displacements, "the stride", ErrorClass.DISP)
            self._read_column(DISPLACEMENT, [index * stride for index in range(number)])
        self._place_blocks(source, writable, datatype, None)
        if self.buffer.shape and number and _is_own_type(datatype, own):
            self.has_axes = True
        else:
            self.buffer.shape = self.buffer.layout = 0

    def read_mixed(self, spec: Any, number: int, writable: bool) -> None:
        """Read the spec of a w form: a datatype for each block, and displacements in bytes."""
        if not (_is_listed(spec) and 2 <= len(spec) <= 4):
            raise ArgumentTypeError(
                "the spec of a w form is [buf, counts, displacements in bytes, datatypes]",
                ErrorClass.BUFFER,
            )
        counts, displacements, datatypes = None, None, spec[len(spec) - 1]
        if len(spec) == 4:
            counts, displacements = spec[1], spec[2]
        elif len(spec) == 3:
            counts = spec[1]
            if _is_listed(counts) and len(counts) == 2:
                counts, displacements = counts
        if not (_is_listed(datatypes) and len(datatypes) == number):
            raise ArgumentTypeError(
                f"the datatypes are {datatypes!r:.80}; give {number}, one for each rank",
                ErrorClass.TYPE,
            )
        self._resize(number)
        if displacements is None:
            self._fill(DISPLACEMENT, 0, 0)
        else:
            self._read_column(DISPLACEMENT, displacements)
        if counts is None:
            self._fill(COUNT, 1, 0)
        else:
            self._read_column(COUNT, counts)
        self._hold(spec[0], writable, True)
        self._place_blocks(spec[0], writable, BYTE, datatypes)
        self.buffer.shape = self.buffer.layout = 0

    def _fill(self, column: int, first: int, step: int) -> None:
        for index in range(self.number):
            tables.put(self.table, index * COLUMNS + column, first + index * step)

    def _share_out(self, items: int) -> None:
        for index in range(self.number):
            count = items // self.number + (index < items % self.number)
            tables.put(self.table, index * COLUMNS + COUNT, count)

    def _lay_end_to_end(self) -> None:
        displacement = 0
        for index in range(self.number):
            tables.put(self.table, index * COLUMNS + DISPLACEMENT, displacement)
            displacement = min(displacement + self.count(index), LARGEST)

    def _read_column(self, column: int, given: Any) -> None:
        if type(given) is ndarray:
            read = self._read_array(column, given)
            Span.release(self.numbers)
            if read:
                return
        if column == COUNT:
            numbers = read_numbers(given, self.number, "counts", COUNT_ERROR)
        else:
            numbers = read_numbers(given, self.number, "displacements", DISP_ERROR)
        for index in range(self.number):
            tables.put(self.table, index * COLUMNS + column, numbers[index])

    def _read_array(self, column: int, array: Any) -> bool:
        """`_read_column` for the usual arrays. False leaves any other, or a wrong one."""
        number = self.numbers.hold_numbers(array)
        width = 8 if number == INT64 else 4 if number == INT32 else 0
        if width == 0 or ndim_of(array) != 1 or self.numbers.nbytes != width * self.number:
            return False
        for index in range(self.number):
            value = (
                tables.get(self.numbers, index) if width == 8 else tables.get32(self.numbers, index)
            )
            if not 0 <= value <= LARGEST:
                return False
            tables.put(self.table, index * COLUMNS + column, value)
        return True

    def _hold(self, source: Any, writable: bool, typed: bool) -> DatatypeBase:
        """Set ``buffer``, and ``whole`` unless the memory is rare. Return its own datatype."""
        as_bytes = typed and blocking.in_call()
        whole = decode_into(self.memory, source, BYTE if as_bytes else None, -1, 0, writable)
        if whole is not None:
            own = whole.datatype
            if not layout_of(own).dense:  # records with padding
                flat = not whole.shape
                whole = decode_into(self.memory, source, BYTE, -1, 0, writable) if flat else None
        if whole is None:
            return self._hold_rare(source, writable)
        self.buffer = self.whole = whole
        return own

    def _hold_rare(self, source: Any, writable: bool) -> DatatypeBase:
        memory = SpecMemory(source, writable)
        self.buffer = memory.bounds(UNTYPED)
        self.buffer.datatype, self.buffer.shape = memory.own_type, shape_code(memory.array)
        self.buffer.layout = FORTRAN if memory.fortran else 0
        return self.buffer.datatype

    def _count_items(self, source: Any, datatype: DatatypeBase, writable: bool) -> int:
        extent = layout_of(datatype).extent
        if self.whole is not NOTHING and extent > 0 and self.whole.size % extent == 0:
            return self.whole.size // extent
        return SpecMemory(source, writable).count(datatype)

    def _place_blocks(
        self, source: Any, writable: bool, unit: DatatypeBase, datatypes: Any
    ) -> None:
        """Find blocks of ``datatypes``, or else of ``unit``, in which displacements are given."""
        item_layout, room = layout_of(unit), -1 if self.whole is NOTHING else self.whole.size
        step, in_order, end = item_layout.extent, True, 0
        for index in range(self.number):
            count = self.count(index)
            if datatypes is not None:
                item_layout = layout_of(_datatype(datatypes[index]) if count else BYTE)
            start = _product(self.displacement(index), step, room) if count else min(room, 0)
            size = _product(count, item_layout.extent, room - start) if start >= 0 else -1
            if size == 0 or (size > 0 and item_layout.dense):
                self.set_row(index, start, size, item_layout.element)
                if size:
                    in_order, end = in_order and start >= end, start + size
            else:
                datatype = unit if datatypes is None else datatypes[index] if count else BYTE
                self._place_apart(index, start, step, _datatype(datatype), source, writable)
                in_order = False
        if writable and not in_order:
            self._check_apart(layout_of(unit), datatypes)
        if blocking.in_call():
            self._fill(ELEMENT, UNCHECKED, 0)
        if self.number:
            self.buffer.element = self.element(0)

    def _place_apart(
        self, index: int, start: int, step: int, datatype: DatatypeBase, source: Any, writable: bool
    ) -> None:
        """Give a block a buffer of its own, or raise the error."""
        block = self._with_gaps(start, self.count(index), layout_of(datatype), writable)
        if block is None:
            memory, first = SpecMemory(source, writable), self.displacement(index)
            block = _rare_block(memory, index, first, step, self.count(index), datatype)
        self.set_block(index, block)

    def _with_gaps(
        self, start: int, count: int, item_layout: ItemLayout, writable: bool
    ) -> Buffer | None:
        if start < 0 or item_layout.dense or count > self.whole.nbytes:
            return None
        dataloop = items_of(item_layout, count)
        if dataloop.low < -start or dataloop.high > self.whole.nbytes - start:
            return None
        if writable and overlapping(dataloop):
            return None
        return place(self.whole, start, count, item_layout)

    def _check_apart(self, unit: ItemLayout, datatypes: Any) -> None:
        """Refuse receive blocks that share a byte."""
        if datatypes is None and self._items_are_apart(unit):
            return
        blocks: list[tuple[int, int, ItemLayout]] = []
        in_order, interleaved, low, high = True, False, 0, 0
        for index in range(self.number):
            if self.size(index):
                item_layout = unit if datatypes is None else layout_of(_datatype(datatypes[index]))
                start = self.displacement(index) * unit.extent
                dataloop = items_of(item_layout, self.count(index))
                if blocks and start + dataloop.low < high:
                    in_order, interleaved = False, interleaved or start + dataloop.high > low
                low, high = start + dataloop.low, start + dataloop.high
                blocks.append((start, self.count(index), item_layout))
        if not in_order and (interleaved or _ranges_overlap(blocks)):
            listed = tuple(blocks)
            if blocks_overlap(listed):
                raise _overlap_error(listed, self._filled())

    def _filled(self) -> list[int]:
        return [index for index in range(self.number) if self.size(index)]

    def _items_are_apart(self, item_layout: ItemLayout) -> bool:
        """Whether the blocks are in order, among items of one type of which no two share a byte."""
        end = 0
        for index in range(self.number):
            if self.count(index):
                if self.displacement(index) < end:
                    return False
                end = self.displacement(index) + self.count(index)
        return not overlapping(items_of(item_layout, end))


def _product(number: int, extent: int, limit: int) -> int:
    """``number * extent``, or -1 if that is above ``limit`` or the extent is not positive."""
    if extent <= 0 or limit < 0:
        return -1
    if (number | extent) >> 31:
        return number * extent if number <= limit // extent else -1
    return number * extent if number * extent <= limit else -1


def _is_own_type(datatype: Any, own_type: Any) -> bool:
    if datatype._element != own_type._element or datatype._element == UNTYPED:
        return False
    return datatype.is_predefined and layout_of(datatype).extent == layout_of(own_type).extent


def _rare_block(
    memory: SpecMemory, index: int, displacement: int, step: int, count: int, datatype: DatatypeBase
) -> Buffer:
    item_layout, start = layout_of(datatype), displacement * step
    size, nbytes = count * item_layout.size, memory.array.nbytes
    end = start + max(0, (count - 1) * item_layout.extent) + item_layout.dataloop.high
    if size and end > nbytes and not memory.absolute:
        raise ArgumentValueError(
            f"block {index} of the {'receive' if memory.writable else 'send'} buffer ends at byte "
            f"{end}, but the buffer has {nbytes}",
            ErrorClass.COUNT,
        )
    block: Buffer = native(memory.take(size and start, count, datatype))
    return block.window(0, size, item_layout.element)


def _ranges_overlap(blocks: list[tuple[int, int, ItemLayout]]) -> bool:
    """Whether a block begins between the first and the last byte of another."""
    ranges = []
    for start, count, item_layout in blocks:
        dataloop = items_of(item_layout, count)
        ranges.append((start + dataloop.low, start + dataloop.high))
    ranges.sort()
    for index in range(1, len(ranges)):  # noqa: SIM110 (a generator compiles to much more)
        if ranges[index - 1][1] > ranges[index][0]:
            return True
    return False


def _overlap_error(
    blocks: tuple[tuple[int, int, ItemLayout], ...], indices: list[int]
) -> ArgumentValueError:
    """Name two of the receive blocks, each a start, a count and a layout, that share a byte."""
    last = bisect_left(range(len(blocks)), True, 1, key=lambda n: blocks_overlap(blocks[: n + 1]))
    first = next(n for n in range(last) if blocks_overlap((blocks[n], blocks[last])))
    return ArgumentValueError(
        f"blocks {indices[first]} and {indices[last]} of the receive buffer overlap; check the "
        "counts and displacements",
        ErrorClass.DISP,
    )
