"""The one table of predefined datatypes. A size and an alignment come from the numpy dtype."""

from typing import Any

import numpy as np

from aiompi.datatypes import typemap as typemaps
from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.definitions import COMBINER_NAMED, DatatypeDefinition
from aiompi.datatypes.elements import UNTYPED, WIDTH_BITS, element_of
from aiompi.datatypes.typemap import (
    BOOLEAN,
    C_INTEGER,
    FLOATING,
    NO_GROUP,
    NO_MAP,
    OTHER_INTEGER,
    RAW,
    TypeMap,
    basic,
    paired,
)

DATATYPE_NULL = Datatype()
NAMED = {DATATYPE_NULL.name: DATATYPE_NULL}
HALF_COMPLEX = np.dtype([("real", "e"), ("imag", "e")], align=True)
HAS_QUAD = np.finfo(np.longdouble).nmant == 112


def _name(name: str, typemap: TypeMap, dtype: np.dtype[Any] | None, lack: str = "") -> Datatype:
    definition = DatatypeDefinition(typemap, COMBINER_NAMED, [], {}).predefine(f"MPI_{name}", dtype)
    definition.name, definition.unavailable, definition.committed = definition.key, lack, not lack
    datatype = NAMED[definition.key] = Datatype._on(definition)
    datatype._constant = True
    return datatype


def _basic(name: str, code: Any, group: str, external32: int, element: int = -1) -> Datatype:
    dtype = np.dtype(code)
    typemap = basic(dtype, element_of(dtype) if element < 0 else element, group, external32)
    return _name(name, typemap, dtype)


def _unavailable(name: str, what: str) -> Datatype:
    return _name(name, NO_MAP, None, f"numpy has no {what} on this platform")


def _quad(name: str, code: str, group: str, external32: int) -> Datatype:
    return _basic(name, code, group, external32) if HAS_QUAD else _unavailable(name, "IEEE quad")


def _pair(name: str, value: Datatype, index: Datatype) -> Datatype:
    return _name(name, paired(value._map(), index._map()), None)


BYTE = _basic("BYTE", "u1", RAW, 1, UNTYPED)
PACKED = _basic("PACKED", "u1", NO_GROUP, 1, UNTYPED)
CHAR = _basic("CHAR", "S1", NO_GROUP, 1)
WCHAR = _basic("WCHAR", "U1", NO_GROUP, 2)
SIGNED_CHAR = _basic("SIGNED_CHAR", "b", C_INTEGER, 1)
SHORT = _basic("SHORT", "h", C_INTEGER, 2)
INT = _basic("INT", "i", C_INTEGER, 4)
LONG = _basic("LONG", "l", C_INTEGER, 4)
LONG_LONG = _basic("LONG_LONG_INT", "q", C_INTEGER, 8)
UNSIGNED_CHAR = _basic("UNSIGNED_CHAR", "B", C_INTEGER, 1)
UNSIGNED_SHORT = _basic("UNSIGNED_SHORT", "H", C_INTEGER, 2)
UNSIGNED = _basic("UNSIGNED", "I", C_INTEGER, 4)
UNSIGNED_LONG = _basic("UNSIGNED_LONG", "L", C_INTEGER, 4)
UNSIGNED_LONG_LONG = _basic("UNSIGNED_LONG_LONG", "Q", C_INTEGER, 8)
INT8_T = _basic("INT8_T", "i1", C_INTEGER, 1)
INT16_T = _basic("INT16_T", "i2", C_INTEGER, 2)
INT32_T = _basic("INT32_T", "i4", C_INTEGER, 4)
INT64_T = _basic("INT64_T", "i8", C_INTEGER, 8)
UINT8_T = _basic("UINT8_T", "u1", C_INTEGER, 1)
UINT16_T = _basic("UINT16_T", "u2", C_INTEGER, 2)
UINT32_T = _basic("UINT32_T", "u4", C_INTEGER, 4)
UINT64_T = _basic("UINT64_T", "u8", C_INTEGER, 8)
AINT = _basic("AINT", "p", OTHER_INTEGER, 8)
OFFSET = _basic("OFFSET", "i8", OTHER_INTEGER, 8)
COUNT = _basic("COUNT", "i8", OTHER_INTEGER, 8)
BFLOAT16_T = _unavailable("BFLOAT16_T", "bfloat16")
FLOAT16_T = _basic("FLOAT16_T", "e", FLOATING, 2)
FLOAT = _basic("FLOAT", "f", FLOATING, 4)
DOUBLE = _basic("DOUBLE", "d", FLOATING, 8)
LONG_DOUBLE = _basic("LONG_DOUBLE", "g", FLOATING, 16)
C_BOOL = _basic("C_BOOL", "?", BOOLEAN, 1)
C_FLOAT_COMPLEX = _basic("C_COMPLEX", "F", typemaps.COMPLEX, 8)
C_DOUBLE_COMPLEX = _basic("C_DOUBLE_COMPLEX", "D", typemaps.COMPLEX, 16)
C_LONG_DOUBLE_COMPLEX = _basic("C_LONG_DOUBLE_COMPLEX", "G", typemaps.COMPLEX, 32)
CXX_BOOL = _basic("CXX_BOOL", "?", BOOLEAN, 1)
CXX_FLOAT_COMPLEX = _basic("CXX_FLOAT_COMPLEX", "F", typemaps.COMPLEX, 8)
CXX_DOUBLE_COMPLEX = _basic("CXX_DOUBLE_COMPLEX", "D", typemaps.COMPLEX, 16)
CXX_LONG_DOUBLE_COMPLEX = _basic("CXX_LONG_DOUBLE_COMPLEX", "G", typemaps.COMPLEX, 32)

CHARACTER = _basic("CHARACTER", "S1", NO_GROUP, 1)
LOGICAL = _basic("LOGICAL", "i4", typemaps.LOGICAL, 4)
LOGICAL1 = _basic("LOGICAL1", "i1", typemaps.LOGICAL, 1)
LOGICAL2 = _basic("LOGICAL2", "i2", typemaps.LOGICAL, 2)
LOGICAL4 = _basic("LOGICAL4", "i4", typemaps.LOGICAL, 4)
LOGICAL8 = _basic("LOGICAL8", "i8", typemaps.LOGICAL, 8)
LOGICAL16 = _unavailable("LOGICAL16", "128-bit integer")
INTEGER = _basic("INTEGER", "i4", OTHER_INTEGER, 4)
INTEGER1 = _basic("INTEGER1", "i1", OTHER_INTEGER, 1)
INTEGER2 = _basic("INTEGER2", "i2", OTHER_INTEGER, 2)
INTEGER4 = _basic("INTEGER4", "i4", OTHER_INTEGER, 4)
INTEGER8 = _basic("INTEGER8", "i8", OTHER_INTEGER, 8)
INTEGER16 = _unavailable("INTEGER16", "128-bit integer")
REAL = _basic("REAL", "f4", FLOATING, 4)
DOUBLE_PRECISION = _basic("DOUBLE_PRECISION", "f8", FLOATING, 8)
REAL2 = _basic("REAL2", "f2", FLOATING, 2)
REAL4 = _basic("REAL4", "f4", FLOATING, 4)
REAL8 = _basic("REAL8", "f8", FLOATING, 8)
REAL16 = _quad("REAL16", "g", FLOATING, 16)
COMPLEX = _basic("COMPLEX", "c8", typemaps.COMPLEX, 8)
DOUBLE_COMPLEX = _basic("DOUBLE_COMPLEX", "c16", typemaps.COMPLEX, 16)
COMPLEX4 = _basic("COMPLEX4", HALF_COMPLEX, typemaps.COMPLEX, 4, ord("c") << WIDTH_BITS | 4)
COMPLEX8 = _basic("COMPLEX8", "c8", typemaps.COMPLEX, 8)
COMPLEX16 = _basic("COMPLEX16", "c16", typemaps.COMPLEX, 16)
COMPLEX32 = _quad("COMPLEX32", "G", typemaps.COMPLEX, 32)

SHORT_INT = _pair("SHORT_INT", SHORT, INT)
TWOINT = INT_INT = _pair("2INT", INT, INT)
LONG_INT = _pair("LONG_INT", LONG, INT)
FLOAT_INT = _pair("FLOAT_INT", FLOAT, INT)
DOUBLE_INT = _pair("DOUBLE_INT", DOUBLE, INT)
LONG_DOUBLE_INT = _pair("LONG_DOUBLE_INT", LONG_DOUBLE, INT)
TWOINTEGER = _pair("2INTEGER", INTEGER, INTEGER)
TWOREAL = _pair("2REAL", REAL, REAL)
TWODOUBLE_PRECISION = _pair("2DOUBLE_PRECISION", DOUBLE_PRECISION, DOUBLE_PRECISION)
TWOCOMPLEX = _pair("2COMPLEX", COMPLEX, COMPLEX)
TWODOUBLE_COMPLEX = _pair("2DOUBLE_COMPLEX", DOUBLE_COMPLEX, DOUBLE_COMPLEX)

SIGNED_SHORT, SIGNED_INT, SIGNED_LONG, SIGNED_LONG_LONG = SHORT, INT, LONG, LONG_LONG
UNSIGNED_INT, BOOL, C_COMPLEX = UNSIGNED, C_BOOL, C_FLOAT_COMPLEX
SINT8_T, SINT16_T, SINT32_T, SINT64_T = INT8_T, INT16_T, INT32_T, INT64_T
FLOAT32_T, FLOAT64_T, C_FLOAT16_COMPLEX = FLOAT, DOUBLE, COMPLEX4
F_BOOL, F_INT, F_FLOAT, F_DOUBLE = LOGICAL, INTEGER, REAL, DOUBLE_PRECISION
F_COMPLEX, F_FLOAT_COMPLEX, F_DOUBLE_COMPLEX = COMPLEX, COMPLEX, DOUBLE_COMPLEX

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
