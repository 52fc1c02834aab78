"""`TypeMap`: all that a datatype means, however it was constructed. It never changes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from aiompi.datatypes.building import EMPTY, check_range, join, repeat, run
from aiompi.datatypes.patterns import Pattern
from aiompi.datatypes.signatures import NO_SIGNATURE, Signature, concatenate

# The groups of types by which MPI says what an operation is defined for.
C_INTEGER, OTHER_INTEGER, FLOATING, COMPLEX, BOOLEAN, LOGICAL = "infcbl"
RAW, PAIR, DURATION, DATE, NO_GROUP = "ypmM-"


class Operand(NamedTuple):
    """What a predefined operation sees in the packed bytes."""

    dtype: np.dtype[Any]
    group: str


NO_OPERAND = Operand(np.dtype("V0"), NO_GROUP)


class TypeMap(NamedTuple):
    """One item is some whole repeats of ``signature``. ``marked`` bounds count without data."""

    pattern: Pattern = EMPTY
    signature: Signature = NO_SIGNATURE
    operand: Operand = NO_OPERAND
    lb: int = 0
    ub: int = 0
    alignment: int = 1
    marked: bool = False

    @property
    def extent(self) -> int:
        """The bytes from one item to the next."""
        return self.ub - self.lb

    @property
    def repeats(self) -> int:
        """How often the signature is in one item."""
        return self.pattern.size // max(1, self.signature.size)

    def repeated(self, count: int, stride: int) -> "TypeMap":
        """``count`` copies, ``stride`` bytes apart."""
        if count == 0:
            return NO_MAP
        reach = (count - 1) * stride if self.pattern.size or self.marked else 0
        lb, ub = self.lb + min(0, reach), self.ub + max(0, reach)
        check_range(lb, ub, ub - lb)
        return self._replace(pattern=repeat(self.pattern, count, stride), lb=lb, ub=ub)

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


def gathered(blocks: Sequence[tuple[int, TypeMap]]) -> TypeMap:
    """Each map in turn, at its displacement in bytes."""
    filled = [block for block in blocks if block[1].pattern.size]
    bounding = [block for block in blocks if block[1].pattern.size or block[1].marked]
    if not bounding:
        return NO_MAP
    lb = min(shift + each.lb for shift, each in bounding)
    ub = max(shift + each.ub for shift, each in bounding)
    check_range(lb, ub, ub - lb)
    operands = {each.operand for _, each in filled}
    return TypeMap(
        join((shift, each.pattern) for shift, each in filled),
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
    return gathered([(0, value), (offset, index)]).padded()._replace(operand=Operand(dtype, PAIR))
