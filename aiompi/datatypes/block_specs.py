"""Parses the buffer specs of collectives, where a buffer holds a block for each rank."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from aiompi._util.arguments import at_least, integers
from aiompi.datatypes.arrays import native
from aiompi.datatypes.base import DatatypeBase
from aiompi.datatypes.buffers import NOTHING, Buffer, items_of
from aiompi.datatypes.dataloop import ItemLayout
from aiompi.datatypes.decoder import decode, parse_buffer
from aiompi.datatypes.elements import FORTRAN, UNTYPED
from aiompi.datatypes.overlap import blocks_overlap
from aiompi.datatypes.specs import (
    SpecMemory,
    as_datatype,
    is_number,
    split_spec,
)
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf.memory import shape_code


class BlockSignature(NamedTuple):
    """What two ranks must agree on about a block."""

    size: int
    element: int


class BufferBlocks(NamedTuple):
    """A buffer's blocks, in this host's byte order. ``buffer`` covers at least all of them."""

    buffer: Buffer
    blocks: list[Buffer]
    starts: Sequence[int] | None = None
    """Each block's first item, if ``buffer`` is a bare array that has several axes."""
    equal: bool = False
    """Whether the spec is of a call whose blocks are all equal."""


NO_BLOCKS = BufferBlocks(NOTHING, [])


def _split_evenly(buffer: Buffer, number: int) -> list[Buffer]:
    whole, size = native(buffer), buffer.size // max(number, 1)
    return [whole.window(index * size, size, buffer.element) for index in range(number)]


def single(buffer: Buffer) -> BufferBlocks:
    """A buffer as one block."""
    return BufferBlocks(buffer, _split_evenly(buffer, 1))


def read_single(spec: Any, writable: bool) -> BufferBlocks:
    """An ordinary buffer spec, as one block."""
    return single(parse_buffer(spec, writable))


def read_blocks(spec: Any, blocks: int, writable: bool) -> Buffer:
    """A buffer of equal blocks. A count in the spec is that of one block."""
    if isinstance(spec, list | tuple):
        source, count, offset, datatype = split_spec(spec)
        if count is not None:
            total = at_least(0, count, "the count", ErrorClass.COUNT) * blocks
            spec = [source, total, offset, datatype]
    buffer = parse_buffer(spec, writable)
    count = buffer.size // max(1, buffer.datatype._size)
    if blocks and count % blocks:
        raise ArgumentValueError(
            f"the {'receive' if writable else 'send'} buffer has {count} elements, which is not "
            f"an equal block for each of {blocks} ranks; give a count, or use the v form",
            ErrorClass.COUNT,
        )
    return buffer


def read_equal(spec: Any, blocks: int, writable: bool) -> BufferBlocks:
    """As `read_blocks`, with the blocks."""
    buffer = read_blocks(spec, blocks, writable)
    if not (buffer.shape and buffer.size and blocks):
        return BufferBlocks(buffer, _split_evenly(buffer, blocks))
    count = buffer.array.size
    return BufferBlocks(
        buffer, _split_evenly(buffer, blocks), range(0, count, count // blocks), True
    )


def read_numbers(given: Any, blocks: int, what: str, error_class: int) -> tuple[int, ...]:
    """``blocks`` ints that are not negative."""
    numbers = tuple(integers(given, f"the {what}", error_class))
    if len(numbers) != blocks:
        raise ArgumentValueError(
            f"there are {len(numbers)} {what}; give {blocks}, one for each rank", error_class
        )
    if min(numbers, default=0) < 0:
        raise ArgumentValueError(f"the {what} hold {min(numbers)}; give 0 or more", error_class)
    return numbers


def _split_vector(spec: Any) -> tuple[Any, Any, Any, Any]:
    if not isinstance(spec, list | tuple):
        return spec, None, None, None
    if not 2 <= len(spec) <= 4 or is_number(spec[0]):
        raise ArgumentTypeError(
            f"a {type(spec).__name__} of {len(spec)} items is not a buffer spec: give buf, "
            "[buf, counts], [buf, counts, datatype] or [buf, counts, displacements, datatype]",
            ErrorClass.BUFFER,
        )
    source, *rest = spec
    typed = len(rest) == 3 or rest[-1] is None or isinstance(rest[-1], DatatypeBase | str)
    datatype = rest.pop() if typed else None
    if len(rest) == 1 and isinstance(rest[0], tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    counts, displacements = [*rest, None, None][:2]
    return source, counts, displacements, datatype


def read_vector(spec: Any, blocks: int, writable: bool) -> BufferBlocks:
    """The spec of a v form. One number is every count, or the stride of the displacements."""
    source, counts, displacements, datatype = _split_vector(spec)
    spec_memory = SpecMemory(source, writable)
    datatype = spec_memory.own_type if datatype is None else as_datatype(datatype)
    if counts is None:
        each, rest = divmod(spec_memory.count(datatype), max(blocks, 1))
        counts = [each + (index < rest) for index in range(blocks)]
    elif not _is_sequence(counts):
        counts = [counts] * blocks
    counts = read_numbers(counts, blocks, "counts", ErrorClass.COUNT)
    if displacements is None:
        displacements = list(accumulate(counts, initial=0))[:blocks]
    elif not _is_sequence(displacements):
        stride = at_least(0, displacements, "the stride", ErrorClass.DISP)
        displacements = [index * stride for index in range(blocks)]
    displacements = read_numbers(displacements, blocks, "displacements", ErrorClass.DISP)
    starts = [displacement * datatype.extent for displacement in displacements]
    vector, own_type = _take(spec_memory, starts, counts, [datatype] * blocks), spec_memory.own_type
    if spec_memory.array.ndim > 1 and blocks and _is_own_type(datatype, own_type):
        vector.buffer.shape = shape_code(spec_memory.array)
        vector.buffer.layout = FORTRAN if spec_memory.fortran else 0
        vector.buffer.datatype = own_type
        return BufferBlocks(vector.buffer, vector.blocks, displacements)
    return vector


def _is_own_type(datatype: DatatypeBase, own_type: DatatypeBase) -> bool:
    alike = datatype._element == own_type._element != UNTYPED
    return alike and datatype.is_predefined and datatype.extent == own_type.extent


def _is_sequence(given: Any) -> bool:
    return isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0


def read_mixed(spec: Any, blocks: int, writable: bool) -> BufferBlocks:
    """The spec of a w form: each block has its own datatype, and its displacement is in bytes."""
    if not (isinstance(spec, list | tuple) and 2 <= len(spec) <= 4):
        raise ArgumentTypeError(
            "the spec of a w form is [buf, counts, displacements in bytes, datatypes]",
            ErrorClass.BUFFER,
        )
    source, *rest, datatypes = spec
    if len(rest) == 1 and isinstance(rest[0], list | tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    counts, displacements = [*rest, None, None][:2]
    counts = [1] * blocks if counts is None else counts
    displacements = [0] * blocks if displacements is None else displacements
    if not (isinstance(datatypes, list | tuple) and len(datatypes) == blocks):
        raise ArgumentTypeError(
            f"the datatypes are {datatypes!r:.80}; give {blocks}, one for each rank",
            ErrorClass.TYPE,
        )
    starts = read_numbers(displacements, blocks, "displacements", ErrorClass.DISP)
    counts = read_numbers(counts, blocks, "counts", ErrorClass.COUNT)
    types = [as_datatype(each if n else "B") for each, n in zip(datatypes, counts, strict=True)]
    return _take(SpecMemory(source, writable), starts, counts, types)


def _take(
    spec_memory: SpecMemory,
    starts: Sequence[int],
    counts: Sequence[int],
    datatypes: list[DatatypeBase],
) -> BufferBlocks:
    side, nbytes = "receive" if spec_memory.writable else "send", spec_memory.array.nbytes
    wholes: dict[DatatypeBase, Buffer] = {}
    blocks, ranges = [], []
    for index, (start, count, datatype) in enumerate(zip(starts, counts, datatypes, strict=True)):
        item_layout, size = datatype._ready(), count * datatype._size
        end = start + max(0, (count - 1) * item_layout.extent) + item_layout.dataloop.high
        if size and end > nbytes and not spec_memory.absolute:
            raise ArgumentValueError(
                f"block {index} of the {side} buffer ends at byte {end}, but the buffer has "
                f"{nbytes}",
                ErrorClass.COUNT,
            )
        if (
            size
            and item_layout.dense
            and not spec_memory.absolute
            and start % item_layout.extent == 0
        ):
            if datatype not in wholes:
                whole = decode(spec_memory.array, datatype, -1, 0, spec_memory.writable)
                if whole is None:
                    whole = native(spec_memory.take(0, nbytes // item_layout.extent, datatype))
                wholes[datatype] = whole
            block = wholes[datatype].window(start, size, item_layout.element)
        else:
            block = native(spec_memory.take(size and start, count, datatype))
        blocks.append(block.window(0, size, item_layout.element) if block.layout else block)
        if size and spec_memory.writable:
            dataloop = items_of(item_layout, count)
            ranges.append((start + dataloop.low, start + dataloop.high, index))
    if any(stop > start for (_, stop, _), (start, _, _) in pairwise(sorted(ranges))):
        _check_disjoint({i: (starts[i], counts[i], datatypes[i]._ready()) for _, _, i in ranges})
    return BufferBlocks(spec_memory.bounds(blocks[0].element if blocks else UNTYPED), blocks)


def _check_disjoint(blocks: dict[int, tuple[int, int, ItemLayout]]) -> None:
    """Refuse interleaved receive blocks, each a start, a count and a layout, that share a byte."""
    listed, indices = tuple(blocks.values()), list(blocks)
    if blocks_overlap(listed):
        last = bisect_left(
            range(len(listed)), True, 1, key=lambda n: blocks_overlap(listed[: n + 1])
        )
        first = next(n for n in range(last) if blocks_overlap((listed[n], listed[last])))
        raise ArgumentValueError(
            f"blocks {indices[first]} and {indices[last]} of the receive buffer overlap; check the "
            "counts and displacements",
            ErrorClass.DISP,
        )
