"""How one axis of an array is shared out: as a user says it, and as arithmetic on indices."""

from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiompi._util.arguments import as_int
from aiompi.darray.errors import BadValueError, integer, integers

Array = NDArray[Any]
Indices = NDArray[np.intp]


def _plain(value: Any) -> Any:
    """A whole number as an int, since ranks compare their axes as text. Checks come later."""
    number = as_int(value)
    return value if number is None else number


@dataclass(frozen=True)
class Block:
    """One run of indices for each position on a grid axis.

    The runs have ``sizes``, or else ``ceil(length / positions)`` indices until none are left.
    Without ``grid_axis``, it takes the first grid axis that is free.
    """

    sizes: Any = None
    _: KW_ONLY
    grid_axis: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid_axis", _plain(self.grid_axis))
        if np.iterable(self.sizes):
            object.__setattr__(self, "sizes", tuple(map(_plain, self.sizes)))


@dataclass(frozen=True)
class Cyclic:
    """Runs of ``k`` indices, dealt in turn to the positions on a grid axis."""

    k: int = 1
    _: KW_ONLY
    grid_axis: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", _plain(self.k))
        object.__setattr__(self, "grid_axis", _plain(self.grid_axis))


@dataclass(frozen=True)
class Whole:
    """An axis that is not divided."""


Axis = Block | Cyclic | Whole


class AxisMap(NamedTuple):
    """An axis in ``parts``, whose ranks are ``stride`` apart. Axes that are dealt alike are equal.

    Runs of ``run`` indices are dealt in turn, unless there are ``bounds`` between uneven blocks.
    """

    length: int
    parts: int
    stride: int
    run: int
    bounds: tuple[int, ...] = ()

    def part_of(self, rank: Any) -> Any:
        """The part that a rank holds, or those of an array of ranks."""
        return rank // self.stride % self.parts

    def extent(self, part: int) -> int:
        """How many indices a part has."""
        if self.bounds:
            return self.bounds[part + 1] - self.bounds[part]
        rounds, rest = divmod(self.length, self.run * self.parts)
        return rounds * self.run + min(max(rest - part * self.run, 0), self.run)

    def extents(self) -> Indices:
        """The `extent` of every part."""
        return np.array([self.extent(part) for part in range(self.parts)], np.intp)

    def locate(self, indices: Indices) -> tuple[Indices, Indices]:
        """The part that has each of ``indices``, and its index there."""
        if self.bounds:
            bounds = np.array(self.bounds, np.intp)
            parts = np.searchsorted(bounds, indices, side="right") - 1
            return parts, indices - bounds[parts]
        runs = indices // self.run
        if self.run * self.parts >= self.length:
            return runs, indices - runs * self.run
        rounds = runs // self.parts
        return runs - rounds * self.parts, indices - (runs - rounds) * self.run

    def globalize(self, part: int, indices: Indices) -> Indices:
        """The global indices of a part's ``indices``."""
        if self.bounds:
            return indices + self.bounds[part]
        return indices + (indices // self.run * (self.parts - 1) + part) * self.run

    def held(self, part: int) -> Indices:
        """All the global indices of a part, which ascend."""
        return self.globalize(part, np.arange(self.extent(part)))

    def describe(self) -> str:
        if self.parts == 1:
            return "whole"
        if self.bounds:
            return f"blocks of {self.extents().tolist()}"
        return f"runs of {self.run} over {self.parts}"


def map_of(axis: Axis, length: int, parts: int, stride: int) -> AxisMap:
    """``axis``, for ``length`` indices and a grid axis of ``parts``."""
    whole = max(length, 1)
    run = -(-whole // parts)
    if isinstance(axis, Cyclic):
        run = min(integer(axis.k, "the k of Cyclic", 1), whole)
    regular = AxisMap(length, parts, stride, run) if parts > 1 else AxisMap(length, 1, 1, whole)
    if not isinstance(axis, Block) or axis.sizes is None:
        return regular
    sizes = integers(axis.sizes, "the sizes of Block", 0)
    if len(sizes) != parts or sum(sizes) != length:
        raise BadValueError(
            f"Block has the sizes {list(sizes)}; give {parts} sizes that add up to {length}"
        )
    if list(sizes) == regular.extents().tolist():
        return regular
    return AxisMap(length, parts, stride, 0, tuple(accumulate(sizes, initial=0)))
