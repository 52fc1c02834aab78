"""Reads mpi4py's buffer specs: checks them, and finds their memory, type and layout."""

import inspect
import operator
from typing import Any, NamedTuple

import numpy as np

from aiompi.datatypes.datatype import Datatype
from aiompi.datatypes.elements import Array
from aiompi.datatypes.layout import FORTRAN, STRIDED, SWAPPED
from aiompi.datatypes.predefined import BYTE, datatype_of
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, UnsupportedError

DLPACK_CPU = 1
SPEC_FORMS = "buf, [buf, datatype], [buf, count, datatype] or [buf, count, offset, datatype]"


class InPlace:
    """The type of ``IN_PLACE``."""

    def __repr__(self) -> str:
        return "aiompi.IN_PLACE"


IN_PLACE = InPlace()


class Described(NamedTuple):
    """The fields of a `Buffer`. ``shape`` is a hash, or 0 for flat or explicitly typed data."""

    memory: Any
    datatype: Datatype
    array: Array | None = None
    layout: int = 0
    shape: int = 0


def describe_spec(spec: Any, writable: bool) -> Described:
    """Check a buffer spec and find its memory."""
    source, count, offset, datatype = split_spec(spec)
    array, natural = as_array(source, writable)
    if count is None and offset == 0 and datatype is None:
        return _describe_bare(array, natural, writable)
    datatype = natural if datatype is None else datatype
    if not array.flags.forc:
        if writable and datatype._size != array.itemsize:
            raise ArgumentValueError(
                f"a strided {array.dtype} array can't receive {datatype.name}; "
                "pass the array alone, or a contiguous one",
                ErrorClass.BUFFER,
            )
        if writable and (offset or count not in (None, array.size)):
            raise ArgumentValueError(
                "a strided array can't receive with a count or an offset; slice it instead",
                ErrorClass.BUFFER,
            )
        if writable:
            layout = STRIDED | (0 if array.dtype.isnative else SWAPPED)
            return Described(b"", datatype, array, layout)
        array = np.ascontiguousarray(array)
    memory = _cut(_bytes_of(array), count, offset, datatype)
    if array.dtype.isnative or datatype._element != natural._element:
        return Described(memory, datatype)
    return _describe_bare(memory.view(array.dtype), datatype, writable)


def split_spec(spec: Any) -> tuple[Any, Any, Any, Datatype | None]:
    """The buffer, count, offset and datatype that a spec gives, unchecked but for the type."""
    if not isinstance(spec, list | tuple):
        return spec, None, 0, None
    if not 2 <= len(spec) <= 4 or isinstance(spec[0], int | float):
        raise ArgumentTypeError(
            f"a {type(spec).__name__} of {len(spec)} items is not a buffer spec: give "
            f"{SPEC_FORMS}, or use the lower-case method for Python objects",
            ErrorClass.BUFFER,
        )
    source, *rest = spec
    typed = len(rest) > 1 or isinstance(rest[-1], Datatype | str)
    given = rest.pop() if typed else None
    datatype = None if given is None else as_datatype(given)
    if len(rest) == 1 and isinstance(rest[0], list | tuple) and len(rest[0]) == 2:
        rest = list(rest[0])
    count, offset = [*rest, None, None][:2]
    return source, count, 0 if offset is None else offset, datatype


def as_datatype(given: Any) -> Datatype:
    """A datatype or a type code as a datatype, or an argument error."""
    if isinstance(given, str):
        try:
            given = datatype_of(np.dtype(given)) if given != "O" else given
        except TypeError:
            raise ArgumentValueError(
                f"{given!r} is not a type code such as 'd' or 'i4'", ErrorClass.TYPE
            ) from None
    if isinstance(given, Datatype) and given:
        return given
    raise ArgumentTypeError(
        f"the datatype is {given!r}; give one such as aiompi.DOUBLE", ErrorClass.TYPE
    )


def as_array(source: Any, writable: bool) -> tuple[Array, Datatype]:
    """An array over the memory of ``source``, and the datatype that it has by itself."""
    array, untyped = _view_as_array(source)
    if array.dtype.hasobject:
        raise ArgumentTypeError(
            f"an array of dtype {array.dtype} holds Python objects; use the lower-case method",
            ErrorClass.BUFFER,
        )
    if writable and not array.flags.writeable and array.size:
        raise ArgumentValueError(
            f"the receive buffer, a {type(source).__name__}, is read-only; "
            "give a writable array or a bytearray",
            ErrorClass.BUFFER,
        )
    return array, BYTE if untyped or not array.itemsize else datatype_of(array.dtype)


def _view_as_array(source: Any) -> tuple[Array, bool]:
    if isinstance(source, np.ndarray):
        return np.asarray(source), False
    if source is None:
        return np.empty(0, np.uint8), True
    if source is IN_PLACE:
        raise ArgumentValueError("IN_PLACE is not allowed for this buffer", ErrorClass.BUFFER)
    if isinstance(source, np.generic):
        array = np.asarray(source)
        array.flags.writeable = False
        return array, False
    try:
        view = memoryview(source)
    except TypeError:
        return _from_dlpack(source), False
    return np.asarray(view), view.format in ("B", "c")


def _from_dlpack(source: Any) -> Array:
    on_host = hasattr(source, "__dlpack__") and source.__dlpack_device__()[0] == DLPACK_CPU
    if on_host:
        try:
            return np.from_dlpack(source)
        except (BufferError, RuntimeError) as error:
            raise ArgumentValueError(
                f"this {type(source).__name__} can't be a buffer: {error}", ErrorClass.BUFFER
            ) from error
    if hasattr(source, "__dlpack__") or hasattr(source, "__cuda_array_interface__"):
        raise UnsupportedError("GPU buffers are not offered yet; copy the array to the host")
    hint = "await it first" if inspect.isawaitable(source) else "use the lower-case method"
    raise ArgumentTypeError(
        f"a {type(source).__name__} is not a buffer; give an array or bytes, or {hint}",
        ErrorClass.BUFFER,
    )


def _bytes_of(array: Array) -> Array:
    return array.ravel("K").view(np.uint8) if array.nbytes else np.empty(0, np.uint8)


def _describe_bare(array: Array, datatype: Datatype, writable: bool) -> Described:
    shape = hash(array.shape) | 1 if array.ndim > 1 else 0
    # A record's fields may each have their own byte order, which one flag can't tell.
    if not writable and not (array.flags.forc and (array.dtype.isnative or not array.dtype.names)):
        array = array.astype(array.dtype.newbyteorder("="), "A" if array.flags.forc else "C")
    layout = 0 if array.dtype.isnative else SWAPPED
    if not array.flags.forc:
        return Described(b"", datatype, array, layout | STRIDED, shape)
    layout |= 0 if array.flags.c_contiguous else FORTRAN
    return Described(_bytes_of(array), datatype, array, layout, shape)


def whole_number(value: Any, what: str, error_class: int) -> int:
    """``value`` as an int that is not negative, or an argument error that calls it ``what``."""
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"the {what} is {value!r}; give an int", error_class) from None
    if number < 0:
        raise ArgumentValueError(f"the {what} is {number}; give 0 or more", error_class)
    return number


def _cut(memory: Array, count: Any, offset: Any, datatype: Datatype) -> Array:
    start = whole_number(offset, "offset", ErrorClass.DISP) * datatype.extent
    room = memory.size - start
    if count is None and room > 0 and room % datatype.extent:
        raise ArgumentValueError(
            f"{room} bytes are not a whole number of {datatype.name}, of {datatype.extent} bytes "
            "each; give a count",
            ErrorClass.COUNT,
        )
    nbytes = max(room, 0)
    if count is not None:
        nbytes = whole_number(count, "count", ErrorClass.COUNT) * datatype.extent
    if nbytes > room:
        raise ArgumentValueError(
            f"count {count} at offset {offset} reaches outside the buffer, which holds "
            f"{memory.size // datatype.extent} of {datatype.name}",
            ErrorClass.COUNT,
        )
    return memory[start : start + nbytes]
