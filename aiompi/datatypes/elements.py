"""Element codes: the kind and width of a message's elements, as one integer for the header."""

from typing import Any

import numpy as np

UNTYPED = 0
WIDTH_BITS = 24
WIDTH_MASK = (1 << WIDTH_BITS) - 1
OBJECT = ord("O") << WIDTH_BITS
CHARACTER = ord("S") << WIDTH_BITS | 1
KIND_NAMES = {"V": "records", "U": "str", "S": "char", "M": "datetime64", "m": "timedelta64"}


def element_of(dtype: np.dtype[Any]) -> int:
    """The code of a numpy dtype, whatever its byte order."""
    return ord(dtype.kind) << WIDTH_BITS | min(dtype.itemsize, WIDTH_MASK)


def compatible(sent: int, expected: int) -> bool:
    """Whether elements of one code may be received as another."""
    if sent == expected or expected == UNTYPED:
        return True
    if OBJECT in (sent, expected):
        return False
    if CHARACTER in (sent, expected):  # C's char is text and a one-byte integer alike
        other = sent + expected - CHARACTER
        if other & WIDTH_MASK == 1 or other >> WIDTH_BITS == ord("S"):
            return True
    return sent == UNTYPED


def element_name(element: int) -> str:
    """A code in numpy's words, for error messages."""
    if element in (UNTYPED, OBJECT):
        return "a Python object" if element == OBJECT else "bytes"
    kind, width = chr(element >> WIDTH_BITS), element & WIDTH_MASK
    if kind in "biufc" and width in (1, 2, 4, 8, 16, 32):
        prefix = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
        return prefix if kind == "b" else f"{prefix}{8 * width}"
    return f"{width}-byte {KIND_NAMES.get(kind, 'elements')}"
