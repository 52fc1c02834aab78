# cython: binding=True
"""Checks and chooses the dimensions of a Cartesian topology."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from aiompi._util.arguments import at_least, counted, each_at_least, flag, listed
from aiompi.errors import ArgumentValueError, ErrorClass

DIMS = ErrorClass.DIMS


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
