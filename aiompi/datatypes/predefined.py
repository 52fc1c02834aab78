"""The predefined datatypes, and the one that stands for each numpy dtype."""

from functools import lru_cache
from typing import Any

import numpy as np

from aiompi.datatypes.datatype import Datatype

DATATYPE_NULL = Datatype()
BYTE = Datatype("MPI_BYTE", "u1", typed=False)
PACKED = Datatype("MPI_PACKED", "u1", typed=False)
CHAR = Datatype("MPI_CHAR", "S1")
WCHAR = Datatype("MPI_WCHAR", "U1")
SIGNED_CHAR = Datatype("MPI_SIGNED_CHAR", "b")
SHORT = Datatype("MPI_SHORT", "h")
INT = Datatype("MPI_INT", "i")
LONG = Datatype("MPI_LONG", "l")
LONG_LONG = Datatype("MPI_LONG_LONG", "q")
UNSIGNED_CHAR = Datatype("MPI_UNSIGNED_CHAR", "B")
UNSIGNED_SHORT = Datatype("MPI_UNSIGNED_SHORT", "H")
UNSIGNED = Datatype("MPI_UNSIGNED", "I")
UNSIGNED_LONG = Datatype("MPI_UNSIGNED_LONG", "L")
UNSIGNED_LONG_LONG = Datatype("MPI_UNSIGNED_LONG_LONG", "Q")
FLOAT16_T = Datatype("MPI_FLOAT16_T", "e")
FLOAT = Datatype("MPI_FLOAT", "f")
DOUBLE = Datatype("MPI_DOUBLE", "d")
LONG_DOUBLE = Datatype("MPI_LONG_DOUBLE", "g")
C_BOOL = Datatype("MPI_C_BOOL", "?")
C_FLOAT_COMPLEX = Datatype("MPI_C_FLOAT_COMPLEX", "F")
C_DOUBLE_COMPLEX = Datatype("MPI_C_DOUBLE_COMPLEX", "D")
C_LONG_DOUBLE_COMPLEX = Datatype("MPI_C_LONG_DOUBLE_COMPLEX", "G")
INT8_T = Datatype("MPI_INT8_T", "i1")
INT16_T = Datatype("MPI_INT16_T", "i2")
INT32_T = Datatype("MPI_INT32_T", "i4")
INT64_T = Datatype("MPI_INT64_T", "i8")
UINT8_T = Datatype("MPI_UINT8_T", "u1")
UINT16_T = Datatype("MPI_UINT16_T", "u2")
UINT32_T = Datatype("MPI_UINT32_T", "u4")
UINT64_T = Datatype("MPI_UINT64_T", "u8")
AINT = Datatype("MPI_AINT", "p")
OFFSET = Datatype("MPI_OFFSET", "i8")
COUNT = Datatype("MPI_COUNT", "i8")
INTEGER = Datatype("MPI_INTEGER", "i4")
REAL = Datatype("MPI_REAL", "f4")
DOUBLE_PRECISION = Datatype("MPI_DOUBLE_PRECISION", "f8")
COMPLEX = Datatype("MPI_COMPLEX", "c8")
DOUBLE_COMPLEX = Datatype("MPI_DOUBLE_COMPLEX", "c16")


def _pair(name: str, value: str) -> Datatype:
    return Datatype(name, np.dtype([("value", value), ("index", "i")], align=True))


SHORT_INT = _pair("MPI_SHORT_INT", "h")
TWOINT = INT_INT = _pair("MPI_2INT", "i")
LONG_INT = _pair("MPI_LONG_INT", "l")
FLOAT_INT = _pair("MPI_FLOAT_INT", "f")
DOUBLE_INT = _pair("MPI_DOUBLE_INT", "d")
LONG_DOUBLE_INT = _pair("MPI_LONG_DOUBLE_INT", "g")

SIGNED_SHORT, SIGNED_INT, SIGNED_LONG, SIGNED_LONG_LONG = SHORT, INT, LONG, LONG_LONG
UNSIGNED_INT, BOOL, C_COMPLEX = UNSIGNED, C_BOOL, C_FLOAT_COMPLEX
SINT8_T, SINT16_T, SINT32_T, SINT64_T = INT8_T, INT16_T, INT32_T, INT64_T

NUMBER_TYPES: dict[int, Datatype] = {
    datatype._dtype.num: datatype
    for datatype in (
        *(SIGNED_CHAR, SHORT, INT, LONG, LONG_LONG, C_BOOL),
        *(UNSIGNED_CHAR, UNSIGNED_SHORT, UNSIGNED, UNSIGNED_LONG, UNSIGNED_LONG_LONG),
        *(FLOAT16_T, FLOAT, DOUBLE, LONG_DOUBLE),
        *(C_FLOAT_COMPLEX, C_DOUBLE_COMPLEX, C_LONG_DOUBLE_COMPLEX),
    )
}
"""By numpy's ``dtype.num``."""


@lru_cache(maxsize=256)
def datatype_of(dtype: np.dtype[Any]) -> Datatype:
    """The datatype of a bare array. Strings, times and records get one of their own."""
    native = dtype.newbyteorder("=")
    return NUMBER_TYPES.get(dtype.num) or Datatype(str(native), native)
