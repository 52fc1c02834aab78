"""Converts between numpy's dtypes and MPI's datatypes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from .. import MPI

__all__ = ["from_numpy_dtype", "to_numpy_dtype"]

DType = np.dtype[Any]
_PAIRS = {
    "SHORT_INT": "h,i",
    "INT_INT": "i,i",
    "LONG_INT": "l,i",
    "FLOAT_INT": "f,i",
    "DOUBLE_INT": "d,i",
    "LONG_DOUBLE_INT": "g,i",
}


def from_numpy_dtype(dtype: DTypeLike | None) -> MPI.Datatype:
    """A new datatype, not yet committed, for one item of ``dtype``.

    Raises `ValueError` for objects, raw bytes and the other byte order.
    """
    dtype = np.dtype(dtype)
    if dtype.hasobject:
        raise ValueError("NumPy datatype with object entries")
    if not dtype.isnative:
        raise ValueError("NumPy datatype with non-native byteorder")
    if dtype.fields and dtype.names:
        fields = [dtype.fields[name] for name in dtype.names]
        with _freed([]) as members:
            members.extend(from_numpy_dtype(field[0]) for field in fields)
            offsets = [field[1] for field in fields]
            members.append(MPI.Datatype.Create_struct([1] * len(fields), offsets, members))
            return members[-1].Create_resized(0, dtype.itemsize)
    if dtype.subdtype is not None:
        with _freed([from_numpy_dtype(dtype.base)]) as (item,):
            if len(dtype.shape) == 1:
                return item.Create_contiguous(dtype.shape[0])
            return item.Create_subarray(dtype.shape, dtype.shape, [0] * len(dtype.shape))
    if dtype.kind == "V":
        raise ValueError("cannot map code 'V' to MPI datatype")
    unit = MPI.INT64_T if dtype.kind in "mM" else MPI.Datatype.fromcode(dtype.char)
    count = dtype.itemsize // unit.size
    return unit.Create_contiguous(count) if count > 1 else unit.Dup()


def to_numpy_dtype(datatype: MPI.Datatype) -> DType:
    """The dtype with the layout of ``datatype``. Raises `ValueError` if there is none."""
    if datatype == MPI.DATATYPE_NULL:
        raise ValueError("cannot convert null MPI datatype to NumPy")
    if datatype.is_predefined:
        for name, codes in _PAIRS.items():
            if datatype == getattr(MPI, name):
                return np.dtype(codes, align=True)
        if not datatype.typestr:
            raise ValueError("cannot convert MPI datatype to NumPy")
        return np.dtype(datatype.typestr if datatype.typechar in "SU" else datatype.typechar)
    base, combiner, given = datatype.decode()
    with _freed(given.get("datatypes", [base])) as members:
        if combiner == "RESIZED" and given["lb"] == 0 and base.combiner == MPI.COMBINER_STRUCT:
            return _resized_struct(base, given["extent"])
        return _derived(combiner, given, members, datatype.ub)


def _resized_struct(struct: MPI.Datatype, itemsize: int) -> DType:
    _, combiner, given = struct.decode()
    with _freed(given["datatypes"]) as members:
        return _derived(combiner, given, members, itemsize)


def _derived(
    combiner: str, given: dict[str, Any], members: list[MPI.Datatype], itemsize: int
) -> DType:
    items = [to_numpy_dtype(member) for member in members]
    match combiner:
        case "DUP":
            return items[0]
        case "CONTIGUOUS" if members[0] in (MPI.CHAR, MPI.WCHAR) and given["count"]:
            return np.dtype((items[0].char, given["count"]))
        case "CONTIGUOUS":
            return np.dtype((items[0], (given["count"],)))
        case "SUBARRAY" if list(given["sizes"]) == list(given["subsizes"]):
            step = -1 if given["order"] == MPI.ORDER_FORTRAN else 1
            return np.dtype((items[0], tuple(given["sizes"][::step])))
        case "STRUCT":
            blocks = zip(items, given["blocklengths"], strict=True)
            formats = [item if length == 1 else (item, (length,)) for item, length in blocks]
            return _record(formats, given["displacements"], itemsize)
        case "VECTOR" | "HVECTOR":
            places = [index * given["stride"] for index in range(given["count"])]
        case "INDEXED" | "HINDEXED" | "INDEXED_BLOCK" | "HINDEXED_BLOCK":
            places = given["displacements"]
        case _:
            raise ValueError(f"cannot convert {combiner.lower()} MPI datatype to NumPy")
    unit = 1 if combiner.startswith("H") else members[0].extent
    lengths = (
        given["blocklengths"] if "blocklengths" in given else [given["blocklength"]] * len(places)
    )
    formats = [(items[0], (length,)) for length in lengths]
    return _record(formats, [place * unit for place in places], itemsize)


def _record(formats: Sequence[Any], offsets: Sequence[int], itemsize: int) -> DType:
    """A dtype with these fields. It is marked as aligned if it is."""
    names = [f"f{index}" for index in range(len(formats))]
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": itemsize}
    with contextlib.suppress(ValueError):
        return np.dtype(layout, align=True)  # type: ignore[no-any-return]
    return np.dtype(layout)  # type: ignore[no-any-return]


@contextlib.contextmanager
def _freed(datatypes: list[MPI.Datatype]) -> Iterator[list[MPI.Datatype]]:
    try:
        yield datatypes
    finally:
        for datatype in datatypes:
            datatype.free()
