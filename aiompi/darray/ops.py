"""The operations of a scatter: checking values for them, and applying them."""

from enum import Enum
from typing import Any, NamedTuple

import numpy as np

import aiompi as MPI
from aiompi.darray.distribution import Array, Indices
from aiompi.darray.errors import BadTypeError, BadValueError
from aiompi.darray.steps import Steps, copy, spans


class ArrayOp(Enum):
    """The operations that MPI has no name for."""

    __module__ = "aiompi.darray"
    COUNT = "COUNT"

    def __reduce_ex__(self, protocol: object) -> Any:
        return self.name


COUNT = ArrayOp.COUNT
"""The scatter operation that adds the number of true values."""
COPY = MPI.REPLACE
"""The scatter operation that stores the last value. It is ``MPI.REPLACE``."""

Op = MPI.Op | ArrayOp


class ScatterOp(NamedTuple):
    """An operation as a numpy ufunc. Without a ``function``, it overwrites."""

    name: str
    function: np.ufunc | None
    is_logical: bool = False


SCATTER_OPS: dict[Op, ScatterOp] = {
    MPI.SUM: ScatterOp("SUM", np.add),
    MPI.PROD: ScatterOp("PROD", np.multiply),
    MPI.MAX: ScatterOp("MAX", np.maximum),
    MPI.MIN: ScatterOp("MIN", np.minimum),
    MPI.BAND: ScatterOp("BAND", np.bitwise_and),
    MPI.BOR: ScatterOp("BOR", np.bitwise_or),
    MPI.BXOR: ScatterOp("BXOR", np.bitwise_xor),
    MPI.LAND: ScatterOp("LAND", np.logical_and, is_logical=True),
    MPI.LOR: ScatterOp("LOR", np.logical_or, is_logical=True),
    MPI.LXOR: ScatterOp("LXOR", np.logical_xor, is_logical=True),
    COUNT: ScatterOp("darray.COUNT", np.add, is_logical=True),
    COPY: ScatterOp("REPLACE", None),
}


def scatter_op_for(op: Any, dtype: np.dtype[Any]) -> ScatterOp:
    """The `ScatterOp` for ``op``. Raises if it cannot combine elements of ``dtype``."""
    scatter_op = SCATTER_OPS.get(op) if isinstance(op, Op) else None
    if scatter_op is None:
        names = ", ".join(each.name for each in SCATTER_OPS.values())
        raise BadTypeError(f"op is {op!r}; give one of {names}", MPI.ERR_OP)
    if scatter_op.function is None or dtype.kind == "O":
        return scatter_op
    suits = dtype.kind in (
        "iufc" if op is COUNT else "biufc" if scatter_op.is_logical else "biufcmM"
    )
    try:
        scatter_op.function(np.zeros(1, dtype), np.zeros(1, dtype))
    except TypeError:
        suits = False
    if not suits:
        raise BadTypeError(f"{scatter_op.name} can't combine elements of {dtype}", MPI.ERR_OP)
    return scatter_op


def checked_values(
    values: Any, shape: tuple[int, ...], dtype: np.dtype[Any], scatter_op: ScatterOp
) -> Array:
    """``values`` broadcast to ``shape``, if they can become ``dtype`` without a change of kind."""
    from_python = not isinstance(values, np.ndarray | np.generic) and not scatter_op.is_logical
    array = np.asarray(values, dtype if from_python and dtype.kind in "OV" else None)
    if scatter_op.is_logical:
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


def converted(values: Array, dtype: np.dtype[Any], scatter_op: ScatterOp) -> Steps[Array]:
    """``values`` as a C-contiguous array of ``dtype``."""
    for wanted in (np.dtype(bool), dtype) if scatter_op.is_logical else (dtype,):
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


def merge(scatter_op: ScatterOp, target: Array, rows: Indices, values: Array) -> Steps[None]:
    """Combine ``values`` into ``rows`` of the matrix ``target``, which are all different."""
    function = scatter_op.function
    for span in spans(*values.shape):
        if function is None:
            target[rows[span]] = values[span]
        elif target.shape[1] == 1:
            fold(function, target, rows[span], values[span])
        else:
            with np.errstate(all="ignore"):
                target[rows[span]] = function(target.take(rows[span], 0), values[span])
        yield
