"""Which rank holds which element: `Block`, `Cyclic`, `Whole` and `Distribution`.

Nothing here communicates.
"""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI
from aiompi._util.arguments import as_int, at_least, below
from aiompi.darray.errors import BadTypeError, BadValueError, integers

Array = NDArray[Any]
Indices = NDArray[np.intp]


def _as_int_if_whole(value: Any) -> Any:
    """Normalise a whole number, since ranks compare their axes as text. It is checked later."""
    number = as_int(value)
    return value if number is None else number


@dataclass(frozen=True)
class Block:
    """Divides an axis into one contiguous block for each position on a grid axis.

    7 indices over 3 positions give ``0 1 2``, ``3 4 5`` and ``6``. The arguments are checked when a
    `Distribution` uses them.

    Args:
        sizes: The length of each block. By default each has ``ceil(length / positions)`` indices
            until none are left, so a block may be empty.
        grid_axis: The grid axis to divide over. By default it is the first free one.
    """

    __module__ = "aiompi.darray"
    sizes: Any = None
    _: KW_ONLY
    grid_axis: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "grid_axis", _as_int_if_whole(self.grid_axis))
        if np.iterable(self.sizes):
            object.__setattr__(self, "sizes", tuple(map(_as_int_if_whole, self.sizes)))


@dataclass(frozen=True)
class Cyclic:
    """Divides an axis round-robin over the positions on a grid axis, ``k`` indices at a time.

    7 indices over 3 positions give ``0 3 6``, ``1 4`` and ``2 5``. With ``k=2`` they give ``0 1
    6``, ``2 3`` and ``4 5``. The arguments are checked when a `Distribution` uses them.

    Args:
        k: The block size, 1 or more.
        grid_axis: The grid axis to divide over. By default it is the first free one.
    """

    __module__ = "aiompi.darray"
    k: int = 1
    _: KW_ONLY
    grid_axis: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", _as_int_if_whole(self.k))
        object.__setattr__(self, "grid_axis", _as_int_if_whole(self.grid_axis))


@dataclass(frozen=True)
class Whole:
    """Leaves an axis undivided. It uses no grid axis."""

    __module__ = "aiompi.darray"


Axis = Block | Cyclic | Whole


class AxisMap(NamedTuple):
    """The index arithmetic for one axis, divided into ``parts`` on ranks ``stride`` apart.

    The axis is block-cyclic with block size ``run``, unless ``bounds`` gives the edges of uneven
    blocks. Two axes that are divided in the same way have equal maps.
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

    def to_global(self, part: int, indices: Indices) -> Indices:
        """The global indices of a part's ``indices``."""
        if self.bounds:
            return indices + self.bounds[part]
        return indices + (indices // self.run * (self.parts - 1) + part) * self.run

    def global_indices(self, part: int) -> Indices:
        """All the global indices of a part, in ascending order."""
        return self.to_global(part, np.arange(self.extent(part)))

    def describe(self) -> str:
        if self.parts == 1:
            return "whole"
        if self.bounds:
            return f"blocks of {self.extents().tolist()}"
        return f"runs of {self.run} over {self.parts}"


def map_of(axis: Axis, length: int, parts: int, stride: int) -> AxisMap:
    """The map of ``axis``, for ``length`` indices over a grid axis of length ``parts``."""
    whole = max(length, 1)
    run = -(-whole // parts)
    if isinstance(axis, Cyclic):
        run = min(at_least(1, axis.k, "the k of Cyclic"), whole)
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


def as_tuple(axes: Any) -> tuple[Any, ...]:
    """``axes`` as a tuple. The user may give a single axis without one."""
    return tuple(axes) if isinstance(axes, Sequence) and not isinstance(axes, str) else (axes,)


def checked_axes(axes: Any, ndim: int) -> tuple[Axis, ...]:
    """One `Axis` for each of ``ndim`` axes. None means blocks along the first axis."""
    if axes is None:
        return tuple(Whole() if axis else Block() for axis in range(ndim))
    listed = as_tuple(axes)
    for axis in listed:
        if not isinstance(axis, Axis):
            raise BadTypeError(f"axes has {axis!r}; give Block(), Cyclic(k) or Whole()")
    if len(listed) != ndim:
        raise BadValueError(f"axes has {len(listed)} items; give {ndim}, one for each axis")
    return listed


def checked_grid(grid: Any, axes: Sequence[Axis], ranks: int) -> tuple[int, ...]:
    """The shape of a grid of ``ranks``. None means as square as possible, with no replicas."""
    if grid is None:
        divided = sum(not isinstance(axis, Whole) for axis in axes)
        return tuple(MPI.Compute_dims(ranks, max(divided, 1)))
    lengths = integers(grid, "grid", 1)
    if math.prod(lengths) != ranks:
        raise BadValueError(f"grid {lengths} has {math.prod(lengths)} places for {ranks} ranks")
    return lengths


def assign_grid_axes(grid: tuple[int, ...], axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """``axes``, with ``grid_axis`` set on each divided one."""
    free = list(range(len(grid)))
    for axis in axes:
        if not isinstance(axis, Whole) and axis.grid_axis is not None:
            if at_least(0, axis.grid_axis, "grid_axis") not in free:
                raise BadValueError(f"grid {grid} has no free axis {axis.grid_axis} for {axis}")
            free.remove(axis.grid_axis)
    placed: list[Axis] = []
    for axis in axes:
        if isinstance(axis, Whole) or axis.grid_axis is not None:
            placed.append(axis)
        elif free:
            placed.append(replace(axis, grid_axis=free.pop(0)))
        else:
            raise BadValueError(f"grid {grid} has no axis left for {axis}")
    return tuple(placed)


class Distribution:
    """Says which rank holds which element of an array. Making or using one is local.

    The ranks form a grid, in C order. Divided axes take the grid's axes in order, unless one names
    its own ``grid_axis``. Ranks along an unused grid axis hold replicas. So ``[Block()]`` on
    ``grid=(2, 3)`` gives two halves, each held by three ranks, and ``[Whole()]`` gives every rank a
    copy. Two distributions are equal if they divide every axis in the same way.

    Args:
        shape: The global shape.
        axes: `Block`, `Cyclic` or `Whole` for each axis. None means `Block()` for the first axis
            and `Whole()` for the rest.
        ranks: The number of ranks.
        grid: The shape of the process grid, whose product is ``ranks``. The default comes from
            ``Compute_dims``, with one axis for each divided array axis.

    Raises:
        MPIError: If the arguments do not fit together. It is also a `ValueError` or `TypeError`.
    """

    __module__ = "aiompi.darray"

    def __init__(self, shape: Any, axes: Any, ranks: int, grid: Any = None) -> None:
        self.shape = integers(shape, "shape", 0)
        if math.prod(self.shape) >= 1 << 63:
            raise BadValueError(f"shape {self.shape} has 2**63 elements or more")
        self.ranks = at_least(1, ranks, "ranks")
        self.axes = checked_axes(axes, len(self.shape))
        self.grid = checked_grid(grid, self.axes, self.ranks)
        self._placed = assign_grid_axes(self.grid, self.axes)
        self._maps = tuple(
            map_of(axis, length, *self._parts_and_stride(axis))
            for axis, length in zip(self._placed, self.shape, strict=True)
        )
        self.replicas = self.ranks // math.prod(each.parts for each in self._maps)
        """How many ranks hold each element."""

    def _parts_and_stride(self, axis: Axis) -> tuple[int, int]:
        if isinstance(axis, Whole) or axis.grid_axis is None:
            return 1, 1
        return self.grid[axis.grid_axis], math.prod(self.grid[axis.grid_axis + 1 :])

    def __getstate__(self) -> dict[str, Any]:
        derived = ("_placed", "_maps", "_text", "_all_replicas")
        return {name: value for name, value in vars(self).items() if name not in derived}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Distribution.__init__(self, self.shape, self.axes, self.ranks, self.grid)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Distribution):
            return NotImplemented
        return (self.ranks, self._maps) == (other.ranks, other._maps)

    def __hash__(self) -> int:
        return hash((self.ranks, self._maps))

    def __repr__(self) -> str:
        return f"<Distribution {self._text}>"

    @cached_property
    def _text(self) -> str:
        """A description that differs for different distributions, so ranks can compare it."""
        axes = ", ".join(
            each.describe()
            + ("" if isinstance(axis, Whole) or each.parts == 1 else f" on axis {axis.grid_axis}")
            for axis, each in zip(self._placed, self._maps, strict=True)
        )
        return f"{self.shape} as [{axes}] of grid {self.grid}"

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """Return the shape of the part that ``rank`` holds.

        Raises:
            ValueError: If there is no such rank.
        """
        rank = below(self.ranks, rank, "rank", MPI.ERR_ARG)
        return tuple(each.extent(each.part_of(rank)) for each in self._maps)

    def global_indices(self, rank: int) -> tuple[Indices, ...]:
        """Return, for each axis, the indices that ``rank`` holds, shaped as by ``np.ix_``.

        Raises:
            ValueError: If there is no such rank.
        """
        rank = below(self.ranks, rank, "rank", MPI.ERR_ARG)
        return np.ix_(*(each.global_indices(each.part_of(rank)) for each in self._maps))

    def _replica_of(self, rank: Any) -> Any:
        """How far ``rank`` is above the lowest rank that holds the same elements.

        Ranks for which this is equal hold one whole copy of the array between them.
        """
        return rank - sum(each.part_of(rank) * each.stride for each in self._maps)

    @cached_property
    def _all_replicas(self) -> list[int]:
        return [int(each) for each in np.unique(self._replica_of(np.arange(self.ranks)))]

    def _other_replicas(self, rank: int) -> set[int]:
        """The other ranks that hold the same elements as ``rank``."""
        if self.replicas == 1:
            return set()
        first = rank - self._replica_of(rank)
        return {first + each for each in self._all_replicas} - {rank}

    def _around(self, before: tuple[int, ...], after: tuple[int, ...]) -> "Distribution":
        """This distribution, with undivided axes of the lengths ``before`` and ``after`` added."""
        axes = (Whole(),) * len(before) + self._placed + (Whole(),) * len(after)
        return Distribution(before + self.shape + after, axes, self.ranks, self.grid)

    def _for_operand(self, shape: tuple[int, ...]) -> "Distribution":
        """The distribution that lets an array of ``shape`` broadcast to this one on each rank."""
        skipped = len(self.shape) - len(shape)
        ends = zip(shape, self.shape[skipped:], self._placed[skipped:], strict=True)
        axes = [axis if length == full else Whole() for length, full, axis in ends]
        return Distribution(shape, axes, self.ranks, self.grid)
