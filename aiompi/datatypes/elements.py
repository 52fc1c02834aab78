"""Element codes: the kind and width of a message's elements, as one integer for the header."""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

UNTYPED = 0
WIDTH_BITS = 24
WIDTH_MASK = (1 << WIDTH_BITS) - 1
OBJECT = ord("O") << WIDTH_BITS
CHARACTER = ord("S") << WIDTH_BITS | 1
KIND_NAMES = {"V": "records", "U": "str", "S": "char", "M": "datetime64", "m": "timedelta64"}
PAIR_VALUES = [
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64, 128)),
]
"""A pair's kind is the place here of its value's type, from 1, where other kinds are letters."""


def element_of(dtype: np.dtype[Any]) -> int:
    """The code of a numpy dtype, whatever its byte order."""
    kind = PAIR_VALUES.index(dtype[0].name) + 1 if is_pair(dtype) else ord(dtype.kind)
    return kind << WIDTH_BITS | min(dtype.itemsize, WIDTH_MASK)


def is_pair(dtype: np.dtype[Any]) -> bool:
    """Whether it is a record of a number and an index, as ``MINLOC`` and ``MAXLOC`` take."""
    fields = len(dtype.names or ())
    return fields == 2 and dtype[0].name in PAIR_VALUES and dtype[1].kind in "iu"


def element_width(element: int) -> int:
    """The bytes in one element, or 0 for bytes and objects."""
    return element & WIDTH_MASK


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
    if ord(kind) <= len(PAIR_VALUES):
        return f"{width}-byte pairs of {PAIR_VALUES[ord(kind) - 1]} and index"
    if kind in "biufc" and width in (1, 2, 4, 8, 16, 32):
        prefix = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
        return prefix if kind == "b" else f"{prefix}{8 * width}"
    return f"{width}-byte {KIND_NAMES.get(kind, 'elements')}"
