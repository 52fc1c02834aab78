"""The table of named datatypes. Each has a numpy dtype, a type group and a size in external32."""

from typing import Any

import numpy as np

from aiompi.datatypes.base import COMBINER_NAMED, NULL, DatatypeBase, DatatypeDefinition
from aiompi.datatypes.elements import BFLOAT16, UNTYPED, WIDTH_BITS, element_of
from aiompi.datatypes.typemap import (
    BOOLEAN,
    C_INTEGER,
    COMPLEX,
    FLOATING,
    LOGICAL,
    NO_GROUP,
    NO_MAP,
    OTHER_INTEGER,
    RAW,
    TypeMap,
    basic,
    paired,
)

NAMED = {"MPI_DATATYPE_NULL": DatatypeBase()}
HALF_COMPLEX = np.dtype([("real", "e"), ("imag", "e")], align=True)
HAS_QUAD = np.finfo(np.longdouble).nmant == 112


def _define(
    name: str, typemap: TypeMap, dtype: np.dtype[Any] | None, lack: str = ""
) -> DatatypeBase:
    definition = DatatypeDefinition(typemap, COMBINER_NAMED, [], {}).predefine(f"MPI_{name}", dtype)
    definition.name = NULL.name if lack else definition.key
    definition.unavailable, definition.committed = lack, not lack
    datatype = NAMED[definition.key] = DatatypeBase._on(definition)
    datatype._constant = True
    return datatype


def _basic(name: str, code: Any, group: str, external32: int, element: int = -1) -> DatatypeBase:
    dtype = np.dtype(code)
    typemap = basic(dtype, element_of(dtype) if element < 0 else element, group, external32)
    return _define(name, typemap, dtype)


def _unavailable(name: str, what: str) -> DatatypeBase:
    return _define(name, NO_MAP, None, f"numpy has no {what} on this platform")


def _quad(name: str, code: str, group: str, external32: int) -> DatatypeBase:
    return _basic(name, code, group, external32) if HAS_QUAD else _unavailable(name, "IEEE quad")


def _pair(name: str, value: str, index: str) -> None:
    _define(name, paired(NAMED[f"MPI_{value}"]._map(), NAMED[f"MPI_{index}"]._map()), None)


BYTE = _basic("BYTE", "u1", RAW, 1, UNTYPED)
_basic("PACKED", "u1", NO_GROUP, 1, UNTYPED)
CHAR = _basic("CHAR", "S1", NO_GROUP, 1)
WCHAR = _basic("WCHAR", "U1", NO_GROUP, 2)
_basic("SIGNED_CHAR", "b", C_INTEGER, 1)
_basic("SHORT", "h", C_INTEGER, 2)
_basic("INT", "i", C_INTEGER, 4)
_basic("LONG", "l", C_INTEGER, 4)
_basic("LONG_LONG_INT", "q", C_INTEGER, 8)
UNSIGNED_CHAR = _basic("UNSIGNED_CHAR", "B", C_INTEGER, 1)
_basic("UNSIGNED_SHORT", "H", C_INTEGER, 2)
_basic("UNSIGNED", "I", C_INTEGER, 4)
_basic("UNSIGNED_LONG", "L", C_INTEGER, 4)
_basic("UNSIGNED_LONG_LONG", "Q", C_INTEGER, 8)
_basic("INT8_T", "i1", C_INTEGER, 1)
_basic("INT16_T", "i2", C_INTEGER, 2)
_basic("INT32_T", "i4", C_INTEGER, 4)
_basic("INT64_T", "i8", C_INTEGER, 8)
_basic("UINT8_T", "u1", C_INTEGER, 1)
_basic("UINT16_T", "u2", C_INTEGER, 2)
_basic("UINT32_T", "u4", C_INTEGER, 4)
_basic("UINT64_T", "u8", C_INTEGER, 8)
_basic("AINT", "p", OTHER_INTEGER, 8)
_basic("OFFSET", "i8", OTHER_INTEGER, 8)
_basic("COUNT", "i8", OTHER_INTEGER, 8)
BFLOAT16_T = _basic("BFLOAT16_T", BFLOAT16, FLOATING, 2)
_basic("FLOAT16_T", "e", FLOATING, 2)
_basic("FLOAT", "f", FLOATING, 4)
_basic("DOUBLE", "d", FLOATING, 8)
_basic("LONG_DOUBLE", "g", FLOATING, 16)
_basic("C_BOOL", "?", BOOLEAN, 1)
_basic("C_COMPLEX", "F", COMPLEX, 8)
_basic("C_DOUBLE_COMPLEX", "D", COMPLEX, 16)
_basic("C_LONG_DOUBLE_COMPLEX", "G", COMPLEX, 32)
_basic("CXX_BOOL", "?", BOOLEAN, 1)
_basic("CXX_FLOAT_COMPLEX", "F", COMPLEX, 8)
_basic("CXX_DOUBLE_COMPLEX", "D", COMPLEX, 16)
_basic("CXX_LONG_DOUBLE_COMPLEX", "G", COMPLEX, 32)

_basic("CHARACTER", "S1", NO_GROUP, 1)
_basic("LOGICAL", "i4", LOGICAL, 4)
_basic("LOGICAL1", "i1", LOGICAL, 1)
_basic("LOGICAL2", "i2", LOGICAL, 2)
_basic("LOGICAL4", "i4", LOGICAL, 4)
_basic("LOGICAL8", "i8", LOGICAL, 8)
_unavailable("LOGICAL16", "128-bit integer")
_basic("INTEGER", "i4", OTHER_INTEGER, 4)
_basic("INTEGER1", "i1", OTHER_INTEGER, 1)
_basic("INTEGER2", "i2", OTHER_INTEGER, 2)
_basic("INTEGER4", "i4", OTHER_INTEGER, 4)
_basic("INTEGER8", "i8", OTHER_INTEGER, 8)
_unavailable("INTEGER16", "128-bit integer")
_basic("REAL", "f4", FLOATING, 4)
_basic("DOUBLE_PRECISION", "f8", FLOATING, 8)
_basic("REAL2", "f2", FLOATING, 2)
_basic("REAL4", "f4", FLOATING, 4)
_basic("REAL8", "f8", FLOATING, 8)
_quad("REAL16", "g", FLOATING, 16)
_basic("COMPLEX", "c8", COMPLEX, 8)
_basic("DOUBLE_COMPLEX", "c16", COMPLEX, 16)
_basic("COMPLEX4", HALF_COMPLEX, COMPLEX, 4, ord("c") << WIDTH_BITS | 4)
_basic("COMPLEX8", "c8", COMPLEX, 8)
_basic("COMPLEX16", "c16", COMPLEX, 16)
_quad("COMPLEX32", "G", COMPLEX, 32)

_pair("SHORT_INT", "SHORT", "INT")
_pair("2INT", "INT", "INT")
_pair("LONG_INT", "LONG", "INT")
_pair("FLOAT_INT", "FLOAT", "INT")
_pair("DOUBLE_INT", "DOUBLE", "INT")
_pair("LONG_DOUBLE_INT", "LONG_DOUBLE", "INT")
_pair("2INTEGER", "INTEGER", "INTEGER")
_pair("2REAL", "REAL", "REAL")
_pair("2DOUBLE_PRECISION", "DOUBLE_PRECISION", "DOUBLE_PRECISION")
_pair("2COMPLEX", "COMPLEX", "COMPLEX")
_pair("2DOUBLE_COMPLEX", "DOUBLE_COMPLEX", "DOUBLE_COMPLEX")

_NUMBERS = """SIGNED_CHAR SHORT INT LONG LONG_LONG_INT C_BOOL
    UNSIGNED_CHAR UNSIGNED_SHORT UNSIGNED UNSIGNED_LONG UNSIGNED_LONG_LONG
    FLOAT16_T FLOAT DOUBLE LONG_DOUBLE C_COMPLEX C_DOUBLE_COMPLEX C_LONG_DOUBLE_COMPLEX"""
NUMBER_TYPES: dict[int, DatatypeBase] = {
    datatype._dtype.num: datatype
    for datatype in (NAMED[f"MPI_{name}"] for name in _NUMBERS.split())
}
"""The datatype of a bare array of numbers, by numpy's ``dtype.num``."""
