"""Element codes: what a message's elements are, as one integer for the header.

The top 7 of its 31 bits are numpy's letter for the kind. The rest is the width; for times also the
unit; and for a mix of types, a hash of their signature.
"""

from typing import Any

import numpy as np

Array = np.ndarray[Any, Any]

UNTYPED = 0
WIDTH_BITS = 24
WIDTH_MASK = (1 << WIDTH_BITS) - 1
OBJECT = ord("O") << WIDTH_BITS
UNCHECKED = ord("B") << WIDTH_BITS
"""What a blocking call sends or receives. It matches anything, and as an object it is a pickle."""
MIXED = ord("R") << WIDTH_BITS
PARTLY_UNTYPED = MIXED
"""A mix of types that includes untyped bytes. It matches any other type."""
CHARACTER = ord("S") << WIDTH_BITS | 1
WIDE_CHARACTER = ord("U") << WIDTH_BITS | 4
BFLOAT = ord("E") << WIDTH_BITS | 2
BFLOAT16 = np.dtype([("bfloat16", "u2")])
"""It stands for bfloat16, which numpy lacks."""
KIND_NAMES = {"V": "void", "U": "str", "S": "char", "M": "datetime64", "m": "timedelta64"}
UNITS = ["generic", "Y", "M", "W", "D", "h", "m", "s", "ms", "us", "ns", "ps", "fs", "as"]
MIXED_NAMES: dict[int, str] = {}
"""The fields of the first few mixes that this process has made, for error messages."""


def is_bfloat(dtype: np.dtype[Any]) -> bool:
    """Whether it is `BFLOAT16`, or the bfloat16 that a package such as ml_dtypes adds to numpy."""
    return dtype == BFLOAT16 or dtype.type.__name__ == "bfloat16"


def element_of(dtype: np.dtype[Any]) -> int:
    """The code of a numpy dtype without fields, whatever its byte order."""
    if is_bfloat(dtype):
        return BFLOAT
    if dtype.kind in "mM":
        unit, multiple = np.datetime_data(dtype)
        return ord(dtype.kind) << WIDTH_BITS | multiple % 1048573 << 4 | UNITS.index(unit)
    return ord(dtype.kind) << WIDTH_BITS | min(dtype.itemsize, WIDTH_MASK)


def is_mixed(element: int) -> bool:
    """Whether the code stands for several basic types."""
    return element & ~WIDTH_MASK == MIXED


def element_width(element: int) -> int:
    """The bytes in one element, or 0 for bytes, objects and mixes."""
    kind = chr(element >> WIDTH_BITS)
    return 8 if kind in "mM" else 0 if kind == "R" else element & WIDTH_MASK


def word_of(element: int) -> int:
    """How many bytes are reversed together when the byte order changes."""
    kind, width = chr(element >> WIDTH_BITS), element_width(element)
    return width if kind in "iufmME" else width // 2 if kind == "c" else 4 if kind == "U" else 1


def compatible(sent: int, expected: int) -> bool:
    """Whether elements of one code may be received as another."""
    if sent == expected or expected == UNTYPED or UNCHECKED in (sent, expected):
        return True
    if OBJECT in (sent, expected):
        return False
    if PARTLY_UNTYPED in (sent, expected):
        return True
    if CHARACTER in (sent, expected):  # C's char is text and a one-byte integer alike
        other = sent + expected - CHARACTER
        if element_width(other) == 1 or other >> WIDTH_BITS == ord("S"):
            return True
    if WIDE_CHARACTER in (sent, expected):
        return sent == UNTYPED or sent >> WIDTH_BITS == expected >> WIDTH_BITS
    return sent == UNTYPED


def element_name(element: int) -> str:
    """A code in numpy's words, for error messages."""
    if element in (UNTYPED, UNCHECKED, OBJECT):
        return "a Python object" if element == OBJECT else "bytes"
    kind, width = chr(element >> WIDTH_BITS), element & WIDTH_MASK
    if element == BFLOAT:
        return "bfloat16"
    if element == PARTLY_UNTYPED:
        return "records with untyped bytes"
    if kind == "R":
        return f"records of {MIXED_NAMES.get(element, f'signature {width:06x}')}"
    if kind in "mM":
        multiple = "" if width >> 4 == 1 else width >> 4
        return f"{KIND_NAMES[kind]}[{multiple}{UNITS[(width & 15) % len(UNITS)]}]"
    if kind in "biufc" and width in (1, 2, 4, 8, 16, 32):
        prefix = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}[kind]
        return prefix if kind == "b" else f"{prefix}{8 * width}"
    return f"{width}-byte {KIND_NAMES.get(kind, 'elements')}"


# Flags in `Buffer.layout`: Fortran order, and the other byte order.
FORTRAN = 1
SWAPPED = 2
FOREIGN_FIELDS = 4
"""Never on the wire: a receiving record has fields of the other byte order, and converts them."""
