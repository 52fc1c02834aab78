"""`TypeMap`: the immutable layout and type signature of a datatype, however it was built."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiompi.datatypes.dataloop import EMPTY, Dataloop, check_range
from aiompi.datatypes.dataloop_builder import join, repeat, run
from aiompi.datatypes.elements import (
    MIXED,
    MIXED_NAMES,
    PARTLY_UNTYPED,
    UNTYPED,
    WIDTH_MASK,
    element_name,
    is_mixed,
)

# Type signatures: the basic types of a datatype in order, without their places.
#
# A mix of types has a polynomial hash, the sum of each element's code times ``BASE`` to the power
# of its packed position. Divided by ``BASE ** size - 1``, that is the same for any number of
# repeats, and however the sequence was bracketed. So two types with one signature have one element
# code.

PRIME = (1 << 61) - 1
BASE = 0x0123456789ABCE01
NAMES_KEPT = 256
Parts = list[tuple["Signature", int]]


class Signature:
    """A basic type of ``dtype``, or else ``parts``, each with its number of repeats."""

    def __init__(self, dtype: np.dtype[Any], element: int, external_size: int) -> None:
        self.dtype = dtype
        self.element = element
        self.size = dtype.itemsize
        self.external_size = external_size
        self.elements = 1
        self.parts: Parts = []
        self._hash: int | None = None

    def hash(self) -> int:
        """A hash that is the same for any number of repeats."""
        if self._hash is None:
            self._hash = _normalised(self.element, self.size)
        return self._hash

    def prefix(self, nbytes: int) -> Parts | None:
        """The first ``nbytes`` of endless repeats, or None if they end inside a basic element."""
        found: Parts = []
        parts = [(self, nbytes + 1)] if self.size else []
        while nbytes:
            for part, count in parts:
                whole = min(count, nbytes // part.size)
                found.append((part, whole))
                nbytes -= whole * part.size
                if whole < count:
                    parts = part.parts
                    break
            else:
                return None
        return found

    def bytes_in(self, elements: int) -> int:
        """The packed length of the first ``elements`` basic elements of endless repeats."""
        nbytes = 0
        parts = [(self, elements)]
        while elements and self.size:
            for part, count in parts:
                whole = min(count, elements // part.elements)
                nbytes += whole * part.size
                elements -= whole * part.elements
                if whole < count:
                    parts = part.parts
                    break
        return nbytes

    def runs(self, count: int, largest_whole: int = 0) -> Iterator[tuple["Signature", int]]:
        """``count`` repeats as runs of basic types, or of parts up to ``largest_whole`` bytes."""
        stack = [iter([(self, count)])]
        while stack:
            entry = next(stack[-1], None)
            if entry is None:
                stack.pop()
            elif not entry[0].parts or entry[0].size <= largest_whole:
                yield entry
            else:
                stack.append(_repeated(entry[0].parts, entry[1]))


def _repeated(parts: Parts, count: int) -> Iterator[tuple[Signature, int]]:
    for _ in range(count):
        yield from parts


def _normalised(total: int, size: int) -> int:
    return total * pow(pow(BASE, size, PRIME) - 1 or 1, -1, PRIME) % PRIME


NO_SIGNATURE = Signature(np.dtype("V0"), UNTYPED, 0)


def concatenate(given: Iterable[tuple[Signature, int]]) -> Signature:
    """A signature that, repeated often enough, is these parts in turn."""
    parts: Parts = []
    for part, count in given:
        if parts and parts[-1][0] is part:
            parts[-1] = part, parts[-1][1] + count
        elif count and part.size:
            parts.append((part, count))
    if len(parts) < 2:
        return parts[0][0] if parts else NO_SIGNATURE
    external_size = sum(part.external_size * count for part, count in parts)
    made = Signature(NO_SIGNATURE.dtype, UNTYPED, external_size)
    made.parts, made.elements = parts, sum(part.elements * count for part, count in parts)
    total = 0
    for part, count in parts:
        start, made.size = made.size, made.size + part.size * count
        total += part.hash() * (pow(BASE, made.size, PRIME) - pow(BASE, start, PRIME))
    made._hash = _normalised(total, made.size)
    codes = {part.element for part, _ in parts}
    if len(codes) == 1 and not is_mixed(parts[0][0].element):
        made.element = parts[0][0].element
    elif UNTYPED in codes or PARTLY_UNTYPED in codes:
        made.element = PARTLY_UNTYPED
    else:
        made.element = MIXED | made._hash % WIDTH_MASK + 1
        if len(MIXED_NAMES) < NAMES_KEPT:
            MIXED_NAMES.setdefault(made.element, _fields(parts))
    return made


def _fields(parts: Parts) -> str:
    names = [
        (f"{count} x " if count > 1 else "") + element_name(part.element)
        for part, count in parts[:8]
    ]
    return f"({', '.join(names):.160}{', ...' if len(parts) > 8 else ''})"


# The groups of types by which MPI says what an operation is defined for.
C_INTEGER, OTHER_INTEGER, FLOATING, COMPLEX, BOOLEAN, LOGICAL = "infcbl"
RAW, PAIR, DURATION, DATE, NO_GROUP = "ypmM-"


class Operand(NamedTuple):
    """The element type and the type group that a predefined operation uses."""

    dtype: np.dtype[Any]
    group: str


NO_OPERAND = Operand(np.dtype("V0"), NO_GROUP)
_operand_numbers: dict[Operand, int] = {}


def operand_number(operand: Operand) -> int:
    """A small number for the operand, in this process. It is 0 if no operation takes it."""
    if operand.group == NO_GROUP:
        return 0
    return _operand_numbers.setdefault(operand, len(_operand_numbers) + 1)


class TypeMap(NamedTuple):
    """One item is whole repeats of ``signature``. ``marked``: the bounds were set explicitly."""

    dataloop: Dataloop = EMPTY
    signature: Signature = NO_SIGNATURE
    operand: Operand = NO_OPERAND
    lb: int = 0
    ub: int = 0
    alignment: int = 1
    marked: bool = False

    @property
    def size(self) -> int:
        """The bytes of data in one item."""
        return self.dataloop.size

    @property
    def extent(self) -> int:
        """The bytes from one item to the next."""
        return self.ub - self.lb

    @property
    def repeats(self) -> int:
        """How often the signature is in one item."""
        return self.dataloop.size // max(1, self.signature.size)

    def repeated(self, count: int, stride: int) -> "TypeMap":
        """``count`` copies, ``stride`` bytes apart."""
        if count == 0:
            return NO_MAP
        reach = (count - 1) * stride if self.dataloop.size or self.marked else 0
        lb, ub = self.lb + min(0, reach), self.ub + max(0, reach)
        check_range(lb, ub, ub - lb)
        return self._replace(dataloop=repeat(self.dataloop, count, stride), lb=lb, ub=ub)

    def resized(self, lb: int, extent: int) -> "TypeMap":
        """The same data between explicit bounds."""
        check_range(lb, extent, lb + extent)
        return self._replace(lb=lb, ub=lb + extent, marked=True)

    def padded(self) -> "TypeMap":
        """With the extent rounded up as C rounds a struct's."""
        return self._replace(ub=self.ub + -self.extent % self.alignment)


NO_MAP = TypeMap()


def basic(dtype: np.dtype[Any], element: int, group: str, external_size: int) -> TypeMap:
    """One element."""
    signature, size = Signature(dtype, element, external_size), dtype.itemsize
    return TypeMap(run(0, size), signature, Operand(dtype, group), 0, size, dtype.alignment)


def struct_of(blocks: Sequence[tuple[int, TypeMap]]) -> TypeMap:
    """Each map in turn, at its displacement in bytes."""
    filled = [block for block in blocks if block[1].dataloop.size]
    bounding = [block for block in blocks if block[1].dataloop.size or block[1].marked]
    if not bounding:
        return NO_MAP
    lb = min(shift + each.lb for shift, each in bounding)
    ub = max(shift + each.ub for shift, each in bounding)
    check_range(lb, ub, ub - lb)
    operands = {each.operand for _, each in filled}
    return TypeMap(
        join((shift, each.dataloop) for shift, each in filled),
        concatenate((each.signature, each.repeats) for _, each in filled),
        operands.pop() if len(operands) == 1 else NO_OPERAND,
        lb,
        ub,
        max((each.alignment for _, each in filled), default=1),
        any(each.marked for _, each in bounding),
    )


def paired(value: TypeMap, index: TypeMap) -> TypeMap:
    """A value and an index, laid out as C lays them out."""
    offset = value.extent + -value.extent % index.alignment
    dtype = np.dtype([("value", value.operand.dtype), ("index", index.operand.dtype)])
    return struct_of([(0, value), (offset, index)]).padded()._replace(operand=Operand(dtype, PAIR))
