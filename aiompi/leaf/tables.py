"""A span as a table of 64-bit integers. Compiled code does it inline, through ``tables.pxd``."""

import sys

from aiompi.leaf.memory import Span


def get(table: Span, index: int) -> int:
    """The integer at ``index``, which the caller knows to be inside the span."""
    return table.word(8 * index)


def get32(table: Span, index: int) -> int:
    """As `get`, in a table of 32-bit integers."""
    return int.from_bytes(table.read(4 * index, 4), sys.byteorder, signed=True)


def put(table: Span, index: int, value: int) -> None:
    """Store an integer at ``index``, which the caller knows to be inside the span."""
    table.set_word(8 * index, value)
