"""The operations of a scatter, and how values are checked for them and folded."""

from enum import Enum
from typing import Any, NamedTuple

import numpy as np

import aiompi as MPI
from aiompi.darray.axes import Array, Indices
from aiompi.darray.errors import BadTypeError, BadValueError
from aiompi.darray.slicing import Steps, copy, spans


class ArrayOp(Enum):
    """The operations that MPI has no name for."""

    COUNT = "COUNT"


COUNT = ArrayOp.COUNT
"""Adds the number of true values."""
COPY = MPI.REPLACE
"""Stores the last value."""

Op = MPI.Op | ArrayOp


class Combiner(NamedTuple):
    """An operation. One without a ``function`` copies."""

    name: str
    function: np.ufunc | None
    takes_truths: bool = False


COMBINERS: dict[Op, Combiner] = {
    MPI.SUM: Combiner("SUM", np.add),
    MPI.PROD: Combiner("PROD", np.multiply),
    MPI.MAX: Combiner("MAX", np.maximum),
    MPI.MIN: Combiner("MIN", np.minimum),
    MPI.BAND: Combiner("BAND", np.bitwise_and),
    MPI.BOR: Combiner("BOR", np.bitwise_or),
    MPI.BXOR: Combiner("BXOR", np.bitwise_xor),
    MPI.LAND: Combiner("LAND", np.logical_and, takes_truths=True),
    MPI.LOR: Combiner("LOR", np.logical_or, takes_truths=True),
    MPI.LXOR: Combiner("LXOR", np.logical_xor, takes_truths=True),
    COUNT: Combiner("darray.COUNT", np.add, takes_truths=True),
    COPY: Combiner("REPLACE", None),
}


def combiner_for(op: Any, dtype: np.dtype[Any]) -> Combiner:
    """``op``, if it can combine elements of ``dtype``."""
    combiner = COMBINERS.get(op) if isinstance(op, Op) else None
    if combiner is None:
        names = ", ".join(each.name for each in COMBINERS.values())
        raise BadTypeError(f"op is {op!r}; give one of {names}", MPI.ERR_OP)
    if combiner.function is None or dtype.kind == "O":
        return combiner
    suits = dtype.kind in (
        "iufc" if op is COUNT else "biufc" if combiner.takes_truths else "biufcmM"
    )
    try:
        combiner.function(np.zeros(1, dtype), np.zeros(1, dtype))
    except TypeError:
        suits = False
    if not suits:
        raise BadTypeError(f"{combiner.name} can't combine elements of {dtype}", MPI.ERR_OP)
    return combiner


def checked_values(
    values: Any, shape: tuple[int, ...], dtype: np.dtype[Any], combiner: Combiner
) -> Array:
    """``values`` broadcast to ``shape``, if they can become ``dtype`` without a change of kind."""
    from_python = not isinstance(values, np.ndarray | np.generic) and not combiner.takes_truths
    array = np.asarray(values, dtype if from_python and dtype.kind in "OV" else None)
    if combiner.takes_truths:
        suits = array.dtype.kind in "biufcO"
    elif array.dtype.kind in "iu" and dtype.kind in "iu":
        suits = True
        for value in (int(array.min()), int(array.max())) if from_python and array.size else ():
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise BadValueError(f"the values have {value}, which is out of range for {dtype}")
    else:
        suits = np.can_cast(array.dtype, dtype, "same_kind")
    if array.size and not suits:
        raise BadTypeError(
            f"the values have {array.item(0)!r} ({array.dtype}), but the array holds {dtype}; "
            "convert them with astype"
        )
    try:
        return np.broadcast_to(array, shape)
    except ValueError:
        raise BadValueError(
            f"the values have shape {array.shape}, but the index selects {shape}"
        ) from None


def converted(values: Array, dtype: np.dtype[Any], combiner: Combiner) -> Steps[Array]:
    """``values`` as a C-contiguous array of ``dtype``."""
    for wanted in (np.dtype(bool), dtype) if combiner.takes_truths else (dtype,):
        if values.dtype != wanted or not (values.flags.c_contiguous and values.flags.aligned):
            source, values = values, np.empty(values.shape, wanted)
            yield from copy(source, values)
    return values


def fold(function: np.ufunc, target: Array, rows: Indices, values: Array) -> None:
    """``function.at(target, rows, values)`` for matrices, by numpy's fast path for vectors."""
    width = target.shape[1]
    if width > 1:
        rows = (rows[:, None] * width + np.arange(width)).reshape(-1)
    with np.errstate(all="ignore"):  # an error here would leave the replicas different
        function.at(target.reshape(-1), rows, values.reshape(-1))


def merge(combiner: Combiner, target: Array, rows: Indices, values: Array) -> Steps[None]:
    """Combine ``values`` into ``rows`` of the matrix ``target``, which are all different."""
    function = combiner.function
    for span in spans(*values.shape):
        if function is None:
            target[rows[span]] = values[span]
        elif target.shape[1] == 1:
            fold(function, target, rows[span], values[span])
        else:
            with np.errstate(all="ignore"):
                target[rows[span]] = function(target.take(rows[span], 0), values[span])
        yield
