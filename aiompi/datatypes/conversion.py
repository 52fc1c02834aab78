"""Between numpy's dtypes and derived datatypes, with the same layout on both sides."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from aiompi.datatypes import base
from aiompi.datatypes.base import COMBINERS, DatatypeBase, DatatypeDefinition
from aiompi.datatypes.constructors import construct
from aiompi.datatypes.dtypes import UNITS, DType, fields_of, from_code
from aiompi.datatypes.elements import BFLOAT16, is_bfloat
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass

MOST_FIELDS = 1 << 16
Fields = list[tuple[DType, int]]


def from_numpy(given: Any) -> DatatypeBase:
    """A new, committed datatype for anything that `numpy.dtype` accepts."""
    try:
        dtype = np.dtype(given)
    except (TypeError, ValueError, SyntaxError) as error:
        raise ArgumentTypeError(f"from_numpy_dtype: {error}", ErrorClass.TYPE) from None
    if dtype.hasobject:
        raise ArgumentTypeError(f"from_numpy_dtype: {dtype} holds Python objects", ErrorClass.TYPE)
    if dtype != dtype.newbyteorder("="):
        raise ArgumentValueError(
            f"from_numpy_dtype: {dtype} is not in this host's byte order, and a datatype has none; "
            "pass such an array without a datatype",
            ErrorClass.TYPE,
        )
    made = _built(dtype)
    if made.is_predefined:
        made = _derived(base.COMBINER_DUP, [made])
    return made.Commit()


def _derived(combiner: int, inputs: list[DatatypeBase], **arguments: Any) -> DatatypeBase:
    return DatatypeBase._on(construct(combiner, inputs, arguments))


def _built(dtype: DType) -> DatatypeBase:
    if is_bfloat(dtype):
        return from_code("E")
    if dtype.subdtype is not None:
        item, shape = dtype.subdtype
        whole = {"sizes": shape, "subsizes": shape, "starts": [0] * len(shape)}
        made = _derived(base.COMBINER_SUBARRAY, [_built(item)], **whole, order=base.ORDER_C)
    elif dtype.names is not None:
        fields = fields_of(dtype)
        record = _derived(
            base.COMBINER_STRUCT,
            [_built(field) for field, _ in fields],
            blocklengths=[1] * len(fields),
            displacements=[offset for _, offset in fields],
        )
        made = _derived(base.COMBINER_RESIZED, [record], lb=0, extent=dtype.itemsize)
    elif dtype.kind in UNITS:
        unit = UNITS[dtype.kind]
        made = _derived(base.COMBINER_CONTIGUOUS, [unit], count=dtype.itemsize // unit.size)
    else:
        return from_code(dtype.str[1:])  # by width, since external32 narrows a C long
    made._definition.dtype = dtype
    return made


def to_numpy(definition: DatatypeDefinition) -> DType:
    """The dtype of one item, or an argument error that says why numpy has none."""
    try:
        return _dtype(definition, {})
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise ArgumentValueError(
            f"to_numpy_dtype: numpy has no dtype with this layout: {error}", ErrorClass.TYPE
        ) from None


def _dtype(definition: DatatypeDefinition, known: dict[DatatypeDefinition, DType]) -> DType:
    if definition.dtype is BFLOAT16:
        return np.dtype("bfloat16")  # numpy knows it once ml_dtypes is imported
    if definition.dtype is not None:
        return definition.dtype
    if definition not in known:
        known[definition] = _derive(definition, known)
    return known[definition]


def _derive(definition: DatatypeDefinition, known: dict[DatatypeDefinition, DType]) -> DType:
    combiner, arguments, typemap = definition.combiner, definition.arguments, definition.typemap
    if definition.key:  # a pair
        pair = typemap.operand.dtype
        return np.dtype([("f0", pair[0]), ("f1", pair[1])], align=True)
    if combiner == base.COMBINER_DUP:
        return _dtype(definition.inputs[0], known)
    if combiner == base.COMBINER_CONTIGUOUS:
        return np.dtype((_dtype(definition.inputs[0], known), (arguments["count"],)))
    if combiner == base.COMBINER_SUBARRAY and arguments["sizes"] == arguments["subsizes"]:
        shape = arguments["sizes"][:: 1 if arguments["order"] == base.ORDER_C else -1]
        return np.dtype((_dtype(definition.inputs[0], known), tuple(shape)))
    if typemap.lb != 0 or typemap.dataloop.low < 0 or typemap.dataloop.high > typemap.ub:
        raise ValueError("its lower bound is not 0, or its data lie outside its bounds")
    fields = _fields(definition, known)
    return np.dtype(
        {
            "names": [f"f{index}" for index in range(len(fields))],
            "formats": [field for field, _ in fields],
            "offsets": [offset for _, offset in fields],
            "itemsize": typemap.extent,
        }
    )


def _fields(definition: DatatypeDefinition, known: dict[DatatypeDefinition, DType]) -> Fields:
    while definition.combiner == base.COMBINER_RESIZED:
        definition = definition.inputs[0]
    name, arguments = COMBINERS[definition.combiner].name, definition.arguments
    if name == "DARRAY" or (name == "SUBARRAY" and arguments["sizes"] != arguments["subsizes"]):
        raise ValueError("it is only a part of an array")
    if "stride" not in arguments and "displacements" not in arguments:
        return [(_dtype(definition, known), 0)]
    count = arguments["count"] if "stride" in arguments else len(arguments["displacements"])
    if count > MOST_FIELDS:
        raise ValueError(f"it would have {count} fields; the limit is {MOST_FIELDS}")
    places: Iterable[int] = arguments.get("displacements") or (
        index * arguments["stride"] for index in range(count)
    )
    in_bytes = name.startswith("H") or name == "STRUCT"
    scale = 1 if in_bytes else definition.inputs[0].typemap.extent
    olds = definition.inputs if name == "STRUCT" else definition.inputs * count
    lengths = arguments.get("blocklengths") or [arguments.get("blocklength", 0)] * count
    return [
        (np.dtype((_dtype(old, known), () if length == 1 else (length,))), place * scale)
        for old, length, place in zip(olds, lengths, places, strict=True)
        if length
    ]
