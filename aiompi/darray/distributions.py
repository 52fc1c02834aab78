"""`Distribution`: which rank holds which element. All of it is local arithmetic."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Axis, Block, Indices, Whole, map_of
from aiompi.darray.errors import BadTypeError, BadValueError, integer, integers, rank_in


def listed_axes(axes: Any) -> tuple[Any, ...]:
    """``axes`` as a tuple, which it need not be if there is one."""
    return tuple(axes) if isinstance(axes, Sequence) and not isinstance(axes, str) else (axes,)


def checked_axes(axes: Any, ndim: int) -> tuple[Axis, ...]:
    """One of `Axis` for each of ``ndim`` axes. None is blocks of the first axis."""
    if axes is None:
        return tuple(Whole() if axis else Block() for axis in range(ndim))
    listed = listed_axes(axes)
    for axis in listed:
        if not isinstance(axis, Axis):
            raise BadTypeError(f"axes has {axis!r}; give Block(), Cyclic(k) or Whole()")
    if len(listed) != ndim:
        raise BadValueError(f"axes has {len(listed)} items; give {ndim}, one for each axis")
    return listed


def checked_grid(grid: Any, axes: Sequence[Axis], ranks: int) -> tuple[int, ...]:
    """The lengths of a grid of ``ranks``. None is as square as can be, without replicas."""
    if grid is None:
        divided = sum(not isinstance(axis, Whole) for axis in axes)
        return tuple(MPI.Compute_dims(ranks, max(divided, 1)))
    lengths = integers(grid, "grid", 1)
    if math.prod(lengths) != ranks:
        raise BadValueError(f"grid {lengths} has {math.prod(lengths)} places for {ranks} ranks")
    return lengths


def placed_on(grid: tuple[int, ...], axes: Sequence[Axis]) -> tuple[Axis, ...]:
    """``axes``, each divided one with its ``grid_axis``."""
    free = list(range(len(grid)))
    for axis in axes:
        if not isinstance(axis, Whole) and axis.grid_axis is not None:
            if integer(axis.grid_axis, "grid_axis", 0) not in free:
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
    """An array's ``shape``, with its ``axes`` laid over a ``grid`` of ``ranks`` ranks in C order.

    Ranks that differ only on grid axes which no array axis uses hold replicas.
    """

    def __init__(self, shape: Any, axes: Any, ranks: int, grid: Any = None) -> None:
        self.shape = integers(shape, "shape", 0)
        if math.prod(self.shape) >= 1 << 63:
            raise BadValueError(f"shape {self.shape} has 2**63 elements or more")
        self.ranks = integer(ranks, "ranks", 1)
        self.axes = checked_axes(axes, len(self.shape))
        self.grid = checked_grid(grid, self.axes, self.ranks)
        self._placed = placed_on(self.grid, self.axes)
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
        """Words that tell it from any other, for ranks to compare."""
        axes = ", ".join(
            each.describe()
            + ("" if isinstance(axis, Whole) or each.parts == 1 else f" on axis {axis.grid_axis}")
            for axis, each in zip(self._placed, self._maps, strict=True)
        )
        return f"{self.shape} as [{axes}] of grid {self.grid}"

    def local_shape(self, rank: int) -> tuple[int, ...]:
        """The shape of what ``rank`` holds."""
        rank = rank_in(rank, "rank", self.ranks)
        return tuple(each.extent(each.part_of(rank)) for each in self._maps)

    def global_indices(self, rank: int) -> tuple[Indices, ...]:
        """For each axis, the indices that ``rank`` holds, shaped as by ``np.ix_``."""
        rank = rank_in(rank, "rank", self.ranks)
        return np.ix_(*(each.held(each.part_of(rank)) for each in self._maps))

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
        """This with undivided axes of the lengths ``before`` and ``after`` added."""
        axes = (Whole(),) * len(before) + self._placed + (Whole(),) * len(after)
        return Distribution(before + self.shape + after, axes, self.ranks, self.grid)

    def _for_operand(self, shape: tuple[int, ...]) -> "Distribution":
        """That with which an array of ``shape`` broadcasts to this one without communication."""
        skipped = len(self.shape) - len(shape)
        ends = zip(shape, self.shape[skipped:], self._placed[skipped:], strict=True)
        axes = [axis if length == full else Whole() for length, full, axis in ends]
        return Distribution(shape, axes, self.ranks, self.grid)
