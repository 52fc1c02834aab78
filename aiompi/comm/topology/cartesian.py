# cython: binding=True
"""Checks and chooses the dimensions of a Cartesian topology."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from aiompi._util.arguments import at_least, counted, each_at_least, flag, listed
from aiompi.collectives.plans.constructors import name_error
from aiompi.core.constants import UNDEFINED
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass
from aiompi.leaf import ints

DIMS = ErrorClass.DIMS


def plain_ints(values: Any, least: int, limit: int) -> list[int] | None:
    """A copy of a list or a tuple of small ints from ``least`` to below ``limit``.

    None means that it is something else, which needs the slower check that can name an error.
    """
    if type(values) is not list and type(values) is not tuple:
        return None
    items = list(values)
    for item in items:
        if not least <= ints.small_int(item, least - 1) < limit:
            return None
    return items


def flags_of(values: Any, count: int, what: str) -> list[bool]:
    """A bool for each of ``count`` dimensions. A single bool stands for all."""
    if values is True or values is False:
        return [values] * count
    if (type(values) is list or type(values) is tuple) and len(values) == count:
        items = list(values)
    else:
        items = counted(values, count, what, "dimension")
    for axis in range(count):
        if type(items[axis]) is not bool:
            items[axis] = flag(items[axis], f"{what}[{axis}]")
    return items


def checked_dims(dims: Any, size: int) -> list[int]:
    """The dimensions of a grid that fits ``size`` ranks."""
    lengths = plain_ints(dims, 1, size + 1) or each_at_least(1, dims, "dims", DIMS)
    count: Any = 1
    for length in lengths:
        count *= length
    if count > size:
        raise ArgumentValueError(
            f"dims={lengths} needs {count} ranks, and the communicator has "
            f"{size}; Compute_dims({size}, {len(lengths)}) gives a grid that fits",
            ErrorClass.DIMS,
        )
    return lengths


def cart_map(dims: Any, periods: Any, rank: int, size: int) -> int:
    """``Intracomm.Cart_map``."""
    try:
        lengths = checked_dims(dims, size)
        flags_of(False if periods is None else periods, len(lengths), "periods")
    except (ArgumentTypeError, ArgumentValueError) as error:
        name_error(error, "Cart_map")
        raise
    return rank if rank < math.prod(lengths) else UNDEFINED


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
