"""Payloads in which any lost, misplaced or altered byte shows, and the checks on them.

Nothing here makes a large temporary, which would hide what the memory probes look for.
"""

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

ITEM_SIZE = 8
CHECKED_AT_ONCE = 1 << 15


class WrongDataError(Exception):
    """A workload received something other than what was sent."""


def ramp(size: int, first: int) -> Array:
    """``first, first + 1, ...`` in `size` bytes. Sums of ramps are exact in any order."""
    return np.arange(first, first + size // ITEM_SIZE, dtype=np.float64)


def blank(size: int) -> Array:
    """A receive buffer of `size` bytes, with every page touched."""
    array = np.empty(size // ITEM_SIZE)
    erase(array)
    return array


def erase(array: Array) -> None:
    """Fill `array` with a NaN, so that an earlier delivery cannot pass for the next one."""
    array.view(np.uint8).fill(0xFF)


def check_ramp(array: Array, size: int, first: int, step: int = 1) -> None:
    """Raise `WrongDataError` unless `array` is ``first, first + step, ...`` in `size` bytes."""
    check_equal((array.dtype, array.shape), (np.dtype(np.float64), (size // ITEM_SIZE,)))
    for start in range(0, len(array), CHECKED_AT_ONCE):
        part = array[start : start + CHECKED_AT_ONCE]
        expected = np.arange(start, start + len(part), dtype=np.float64) * step + first
        if not np.array_equal(part, expected):
            index = int(np.argmax(part != expected))
            raise WrongDataError(
                f"element {start + index} is {part[index]}, but should be {expected[index]}"
            )


def check_equal(received: object, expected: object) -> None:
    """Raise `WrongDataError` unless the two are equal."""
    if received != expected:
        raise WrongDataError(f"received {received!r}, but should have received {expected!r}")
