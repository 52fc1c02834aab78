"""Reads mpi4py's buffer specs for collectives, where a buffer holds a block for each rank."""

import operator
from collections.abc import Iterable
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import UNTYPED
from aiompi.datatypes.specs import as_datatype, split_spec, whole_number
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass


class Cut(NamedTuple):
    """One block: ``size`` bytes of a buffer, from ``start`` on."""

    start: int
    size: int
    element: int


class Vector(NamedTuple):
    """A buffer and its blocks."""

    buffer: Buffer
    cuts: list[Cut]


EMPTY_CUT = Cut(0, 0, UNTYPED)
NO_BLOCKS = Vector(NOTHING, [])


def _parse(spec: Any, writable: bool) -> Buffer:
    buffer = Buffer()
    if not buffer.parse_plain(spec, writable):
        buffer.parse(spec, writable)
    return buffer


def read_single(spec: Any, writable: bool) -> Vector:
    """An ordinary buffer spec, as one block."""
    buffer = _parse(spec, writable)
    return Vector(buffer, [Cut(0, buffer.size, buffer.element)])


def read_blocks(spec: Any, blocks: int, writable: bool) -> Buffer:
    """A buffer of equal blocks. A count in the spec is that of one block."""
    if isinstance(spec, list | tuple):
        source, count, offset, datatype = split_spec(spec)
        if count is not None:
            total = whole_number(count, "count", ErrorClass.COUNT) * blocks
            spec = [source, total, offset, datatype]
    buffer = _parse(spec, writable)
    count = buffer.size // buffer.datatype._size
    if blocks and count % blocks:
        raise ArgumentValueError(
            f"the {'receive' if writable else 'send'} buffer has {count} elements, which is not "
            f"an equal block for each of {blocks} ranks; give a count, or use the v form",
            ErrorClass.COUNT,
        )
    return buffer


def read_equal(spec: Any, blocks: int, writable: bool) -> Vector:
    """As `read_blocks`, with the blocks."""
    buffer = read_blocks(spec, blocks, writable)
    size = buffer.size // max(blocks, 1)
    return Vector(buffer, [Cut(index * size, size, buffer.element) for index in range(blocks)])


def read_numbers(given: Any, blocks: int, what: str, error_class: int) -> tuple[int, ...]:
    """``blocks`` ints that are not negative."""
    try:
        numbers = tuple(map(operator.index, given))
    except TypeError:
        raise ArgumentTypeError(
            f"the {what} are {given!r:.80}; give a sequence of ints", error_class
        ) from None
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
    if not 2 <= len(spec) <= 4 or isinstance(spec[0], int | float):
        raise ArgumentTypeError(
            f"a {type(spec).__name__} of {len(spec)} items is not a buffer spec: give buf, "
            "[buf, counts], [buf, counts, datatype] or [buf, counts, displacements, datatype]",
            ErrorClass.BUFFER,
        )
    source, *rest = spec
    typed = len(rest) == 3 or rest[-1] is None or isinstance(rest[-1], Datatype | str)
    datatype = rest.pop() if typed else None
    if len(rest) == 1 and isinstance(rest[0], tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    counts, displacements = [*rest, None, None][:2]
    return source, counts, displacements, datatype


def read_vector(spec: Any, blocks: int, writable: bool) -> Vector:
    """The spec of a v form. One number is every count, or the stride of the displacements."""
    source, counts, displacements, datatype = _split_vector(spec)
    buffer = _parse(source if datatype is None else [source, datatype], writable)
    unit = buffer.datatype._size
    if counts is None:
        each, rest = divmod(buffer.size // unit, max(blocks, 1))
        counts = [each + (index < rest) for index in range(blocks)]
    elif not isinstance(counts, Iterable):
        counts = [counts] * blocks
    counts = read_numbers(counts, blocks, "counts", ErrorClass.COUNT)
    if displacements is None:
        displacements = list(accumulate(counts, initial=0))[:blocks]
    elif not isinstance(displacements, Iterable):
        stride = whole_number(displacements, "stride", ErrorClass.DISP)
        displacements = [index * stride for index in range(blocks)]
    displacements = read_numbers(displacements, blocks, "displacements", ErrorClass.DISP)
    cuts = [
        Cut(start * unit, count * unit, buffer.element)
        for start, count in zip(displacements, counts, strict=True)
    ]
    return _checked(buffer, cuts, writable)


def read_mixed(spec: Any, blocks: int, writable: bool) -> Vector:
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
    cuts = [
        Cut(start, count * datatype._size, datatype._element) if count else EMPTY_CUT
        for start, count, given in zip(
            read_numbers(displacements, blocks, "displacements", ErrorClass.DISP),
            read_numbers(counts, blocks, "counts", ErrorClass.COUNT),
            datatypes,
            strict=True,
        )
        for datatype in [as_datatype(given if count else "B")]
    ]
    return _checked(_parse(source, writable), cuts, writable)


def _checked(buffer: Buffer, cuts: list[Cut], writable: bool) -> Vector:
    filled = sorted((cut, index) for index, cut in enumerate(cuts) if cut.size)
    for cut, index in filled:
        if cut.start + cut.size > buffer.size:
            raise ArgumentValueError(
                f"block {index} of the {'receive' if writable else 'send'} buffer ends at byte "
                f"{cut.start + cut.size}, but the buffer has {buffer.size}",
                ErrorClass.COUNT,
            )
    for (cut, index), (following, other) in pairwise(filled if writable else []):
        if cut.start + cut.size > following.start:
            raise ArgumentValueError(
                f"blocks {index} and {other} of the receive buffer overlap; check the "
                "counts and displacements",
                ErrorClass.DISP,
            )
    return Vector(buffer, [cut if cut.size else cut._replace(start=0) for cut in cuts])
