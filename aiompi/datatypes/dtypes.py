"""The datatype and the dataloop of a numpy dtype, for arrays that are given without a type."""

import math
from functools import lru_cache
from typing import Any

import numpy as np

from aiompi.datatypes.base import COMBINER_NAMED, DatatypeBase, DatatypeDefinition
from aiompi.datatypes.dataloop import Dataloop
from aiompi.datatypes.dataloop_builder import join, repeat, run, swapped
from aiompi.datatypes.elements import element_of, is_bfloat, word_of
from aiompi.datatypes.named import BFLOAT16_T, BYTE, CHAR, NUMBER_TYPES, WCHAR
from aiompi.datatypes.typemap import (
    DATE,
    DURATION,
    NO_GROUP,
    PAIR,
    Operand,
    TypeMap,
    basic,
    struct_of,
)
from aiompi.errors import ArgumentValueError, ErrorClass

DType = np.dtype[Any]
UNITS = {"S": CHAR, "U": WCHAR, "V": BYTE}
"""The element type of a string or void field of a record."""


def fields_of(dtype: DType) -> list[tuple[DType, int]]:
    """The dtype and the offset of each field, in order."""
    fields: Any = dtype.fields
    return [fields[name][:2] for name in dtype.names or ()]


@lru_cache(maxsize=256)
def datatype_of(dtype: DType) -> DatatypeBase:
    """The datatype of a bare array. Strings, times and records get one of their own."""
    if dtype.num in NUMBER_TYPES:
        return NUMBER_TYPES[dtype.num]
    if is_bfloat(dtype):
        return BFLOAT16_T
    native = dtype.newbyteorder("=")
    if native != dtype:
        return datatype_of(native)
    if dtype.names is not None or dtype.subdtype is not None:
        typemap = _map_of(dtype)
    else:
        group = {"m": DURATION, "M": DATE}.get(dtype.kind, NO_GROUP)
        external_size = dtype.itemsize // (2 if dtype.kind == "U" else 1)
        typemap = basic(dtype, element_of(dtype), group, external_size)
    definition = DatatypeDefinition(typemap, COMBINER_NAMED, [], {}).predefine(str(dtype), dtype)
    definition.name = definition.key
    datatype = DatatypeBase._on(definition)
    datatype._constant = True
    return datatype


def plain_datatype(dtype: DType) -> DatatypeBase | None:
    """As `datatype_of`, but None for objects, empty items and the other byte order."""
    if dtype.hasobject or not dtype.itemsize or not dtype.isnative or has_foreign_fields(dtype):
        return None
    return datatype_of(dtype)


def _map_of(dtype: DType) -> TypeMap:
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return _map_of(base).repeated(math.prod(shape), base.itemsize)
    if is_bfloat(dtype):
        return BFLOAT16_T._map()
    if dtype.names is None:
        unit = UNITS[dtype.kind] if dtype.kind in UNITS else datatype_of(dtype)
        return unit._map().repeated(dtype.itemsize // unit._size, unit._size)
    fields = fields_of(dtype)
    record = struct_of([(offset, _map_of(field)) for field, offset in fields])
    if len(fields) == 2 and dtype[0].kind in "iuf" and dtype[1].kind in "iu":
        pair = np.dtype([("value", dtype[0]), ("index", dtype[1])])
        record = record._replace(operand=Operand(pair, PAIR))
    return record.resized(0, dtype.itemsize)


@lru_cache(maxsize=256)
def native_dataloop(dtype: DType) -> Dataloop:
    """The data of one item, with each field turned to this host's byte order."""
    if dtype.subdtype is not None:
        base, shape = dtype.subdtype
        return repeat(native_dataloop(base), math.prod(shape), base.itemsize)
    if dtype.names is not None:
        return join((offset, native_dataloop(field)) for field, offset in fields_of(dtype))
    return swapped(run(0, dtype.itemsize), 1 if dtype.isnative else word_of(element_of(dtype)))


@lru_cache(maxsize=256)
def has_foreign_fields(dtype: DType) -> bool:
    """Whether it is a record with a field of the other byte order, even one in a subarray."""
    return dtype.names is not None and dtype != dtype.newbyteorder("=")


@lru_cache(maxsize=256)
def whole_item(itemsize: int) -> Dataloop:
    """All the bytes of an item, its padding too."""
    return run(0, itemsize)


STRUCT_CODES = {"s": "S1", "1s": "S1", "w": "U1", "1w": "U1", "u": "u2", "1u": "u2"}
STRUCT_CODES |= {"Zf": "F", "Zd": "D", "Zg": "G"}
"""numpy's code for each of the buffer protocol's that it does not know."""


def from_code(code: Any) -> DatatypeBase:
    """The datatype for a type code, or an argument error."""
    if isinstance(code, str) and code in ("E", "bfloat16"):
        return BFLOAT16_T
    try:
        code = STRUCT_CODES.get(code, code)
        dtype = np.dtype(code) if isinstance(code, str) else None
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None and code in ("S", "U", "S1", "U1", "c"):
        return UNITS[dtype.kind]
    if dtype is None or dtype.hasobject or not dtype.itemsize or dtype != dtype.newbyteorder("="):
        raise ArgumentValueError(
            f"{code!r} is not a type code such as 'd' or 'i4', in this host's byte order",
            ErrorClass.TYPE,
        )
    return datatype_of(dtype)
