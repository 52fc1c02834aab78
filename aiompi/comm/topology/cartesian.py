# cython: binding=True
"""The arithmetic of Cartesian topologies. Ranks are in row-major order."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from aiompi._util.arguments import at_least, below, counted, each_at_least, flag, integer, listed
from aiompi.core.constants import CART, PROC_NULL
from aiompi.errors import ArgumentValueError, ErrorClass
from aiompi.leaf import ints

DIMS = ErrorClass.DIMS
NO_INT = -(2**31)


def flags_of(values: Any, count: int, what: str) -> list[bool]:
    """A bool for each of ``count`` dimensions. A single bool stands for all."""
    if isinstance(values, bool):
        return [values] * count
    items = counted(values, count, what, "dimension")
    return [
        item if type(item) is bool else flag(item, f"{what}[{axis}]")
        for axis, item in enumerate(items)
    ]


def checked_grid(call: str, dims: Any, periods: Any, size: int) -> tuple[list[int], list[bool]]:
    """The dimensions and periods of a grid that fits ``size`` ranks."""
    lengths = each_at_least(1, dims, f"{call}: dims", DIMS)
    if math.prod(lengths) > size:
        raise ArgumentValueError(
            f"{call}: dims={lengths} needs {math.prod(lengths)} ranks, and the communicator has "
            f"{size}; Compute_dims({size}, {len(lengths)}) gives a grid that fits",
            ErrorClass.DIMS,
        )
    wraps = False if periods is None else periods
    return lengths, flags_of(wraps, len(lengths), f"{call}: periods")


class Grid:
    """A grid as one rank sees it. For each axis, its neighbours are the one below and one above."""

    def __init__(self, dims: list[int], periods: list[bool], rank: int) -> None:
        self.kind, self.cartesian = CART, True
        self.dims = dims
        self.periods = periods
        self.rank = rank
        self.strides = [1] * len(dims)
        self.size = 1
        for axis in range(len(dims) - 1, -1, -1):
            self.strides[axis] = self.size
            self.size *= dims[axis]
        self.coords = self._coords_of(rank)
        self.sources: list[int] = []
        self.destinations = self.sources
        for axis in range(len(dims)):
            self.sources += self._neighbour(axis, -1), self._neighbour(axis, 1)

    def _coords_of(self, rank: int) -> list[int]:
        coords = []
        for axis in range(len(self.dims)):
            stride, dim = self.strides[axis], self.dims[axis]
            coords.append(rank // stride % dim)
        return coords

    def _neighbour(self, axis: int, steps: int) -> int:
        """The rank that is ``steps`` along ``axis`` from ours, or ``PROC_NULL`` past an edge."""
        dim, here, stride = self.dims[axis], self.coords[axis], self.strides[axis]
        if not self.periods[axis] and not -here <= steps < dim - here:
            return PROC_NULL
        return self.rank + ((here + steps % dim) % dim - here) * stride

    def coords_of(self, rank: Any) -> list[int]:
        """`Cartcomm.Get_coords`."""
        number = ints.small_int(rank, NO_INT)
        if not 0 <= number < self.size:
            number = below(self.size, rank, "Get_coords: rank")
        return self._coords_of(number)

    def rank_at(self, coords: Any) -> int:
        """`Cartcomm.Get_cart_rank`."""
        what = "Get_cart_rank: coords"
        if not (type(coords) is list or type(coords) is tuple) or len(coords) != len(self.dims):
            coords = counted(coords, len(self.dims), what, "dimension")
        rank = 0
        for axis in range(len(self.dims)):
            dim, stride = self.dims[axis], self.strides[axis]
            place = ints.small_int(coords[axis], NO_INT)
            if not self.periods[axis] and not 0 <= place < dim:
                place = below(dim, coords[axis], f"{what}[{axis}]", ErrorClass.ARG)
            elif place == NO_INT:
                place = integer(coords[axis], f"{what}[{axis}]") % dim
            rank += place % dim * stride
        return rank

    def shift(self, direction: Any, disp: Any) -> tuple[int, int]:
        """`Cartcomm.Shift`."""
        axis, steps = ints.small_int(direction, NO_INT), ints.small_int(disp, NO_INT)
        if not 0 <= axis < len(self.dims):
            axis = below(len(self.dims), direction, "Shift: direction", ErrorClass.ARG)
        if steps == NO_INT:
            number, dim = integer(disp, "Shift: disp"), self.dims[axis]
            steps = number % dim if self.periods[axis] else max(-dim, min(number, dim))
        return self._neighbour(axis, -steps), self._neighbour(axis, steps)

    def slice(self, remain: Sequence[bool]) -> tuple[list[int], "Grid"]:
        """The ranks that differ from ours only on the axes that remain, and their grid."""
        axes = [axis for axis, kept in enumerate(remain) if kept]
        ranks = [self.rank - sum([self.coords[axis] * self.strides[axis] for axis in axes])]
        for axis in axes:
            stride = self.strides[axis]
            ranks = [rank + place * stride for rank in ranks for place in range(self.dims[axis])]
        dims, periods = [self.dims[axis] for axis in axes], [self.periods[axis] for axis in axes]
        return ranks, Grid(dims, periods, ranks.index(self.rank))


def Compute_dims(nnodes: int, dims: int | Sequence[int]) -> list[int]:
    """Return the most even grid of ``nnodes`` ranks: ``Compute_dims(360, 3)`` is ``[10, 6, 6]``.

    Args:
        nnodes: The number of ranks.
        dims: The number of dimensions, or their lengths with 0 for each that is to be chosen.

    Returns:
        The length of each dimension. The chosen lengths are in descending order, and the largest
        and the smallest differ as little as possible.

    Raises:
        ValueError: No grid of ``nnodes`` ranks has the given lengths.
    """
    total = at_least(1, nnodes, "Compute_dims: nnodes")
    what = "Compute_dims: dims"
    if isinstance(dims, Iterable):
        given = each_at_least(0, listed(dims, what), what, DIMS)
    else:
        given = [0] * at_least(0, dims, what, ErrorClass.DIMS)
    fixed, free = math.prod(filter(None, given)), given.count(0)
    if total % fixed or (not free and fixed != total):
        raise ArgumentValueError(
            f"Compute_dims: no grid of {total} ranks has dims={given}; give lengths whose product "
            f"{'divides' if free else 'is'} {total}, and 0 for each that is to be chosen",
            ErrorClass.DIMS,
        )
    chosen = iter(most_even_factors(total // fixed, free))
    return [dim or next(chosen) for dim in given]


def most_even_factors(number: int, count: int) -> list[int]:
    """``count`` factors of ``number``, in descending order, with the least spread."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    divisors = sorted({*small, *(number // each for each in small)})
    best = [number, *[1] * count][:count]

    def extend(start: list[int], rest: int) -> None:
        nonlocal best
        left = count - len(start)
        if rest == 1:
            best = min(best, start + [1] * left, key=unevenness)
            return
        # The last factor must reach this, or the spread exceeds the best one's.
        floor = max(start[0] - (best[0] - best[-1]), 1) if start else 1
        if floor**left > rest:
            return
        for factor in divisors:
            if factor > (start[-1] if start else rest):
                return
            if rest % factor == 0 and factor**left >= rest:
                extend([*start, factor], rest // factor)

    if count > 1:
        extend([], number)
    return best


def unevenness(factors: list[int]) -> tuple[int, list[int]]:
    """Orders descending factors by their spread, and then by how large the small ones are."""
    return factors[0] - factors[-1], [-factor for factor in reversed(factors)]
