"""Type signatures: the basic types of a datatype in order, without their places.

A mix of types has a polynomial hash, the sum of each element's code times ``BASE`` to the power of
its packed position. Divided by ``BASE ** size - 1``, that is the same for any number of repeats,
and however the sequence was bracketed. So two types with one signature have one element code.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from aiompi.datatypes.elements import (
    LOOSE,
    MIXED,
    MIXED_NAMES,
    UNTYPED,
    WIDTH_MASK,
    element_name,
    is_mixed,
)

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
        """The hash that repeating leaves alone."""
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
    elif UNTYPED in codes or LOOSE in codes:
        made.element = LOOSE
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
