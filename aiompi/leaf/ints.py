"""Reads an ``int`` argument. Compiled code does it through ``ints.pxd``, with no Python compare."""

from typing import Any


def small_int(value: Any, otherwise: int) -> int:
    """``value`` if it is exactly an ``int`` that fits in 32 bits, else ``otherwise``."""
    return value if type(value) is int and -(2**31) <= value < 2**31 else otherwise
