"""Packs each function, argument list and result separately, so a bad one fails only its task.

Plain data is packed without pickle, so any worker can take it. For the rest, `pickle` is tried
before cloudpickle. It is faster, and sends a function by name where cloudpickle copies it.
"""

import pickle
import weakref
from collections.abc import Sequence
from importlib.util import find_spec
from pickle import PickleBuffer
from sys import modules
from types import FunctionType
from typing import Any

import numpy as np
from numpy import ndarray

from aiompi.datatypes.buffers import length_of, piece_of
from aiompi.errors import ArgumentTypeError
from aiompi.leaf import objects
from aiompi.leaf.memory import Span
from aiompi.serialization.framing import REFUSED
from aiompi.serialization.markers import MarkerDecoder, MarkerEncoder, NeedsPickle
from aiompi.serialization.pickling import PROTOCOL_HEADER, Output, reduce_device_array

Packed = bytes | list[Any]
"""A msgpack stream or a pickle; or one of those, followed by the long parts that it refers to.

A part is a ``str``, ``bytes``, a ``bytearray``, or a flat ``uint8`` view of an array.
"""

LARGE = 64 * 1024
"""A buffer of this many bytes or more is sent beside its pickle, and is not copied into it."""
SMALL = 1024
COPY_STEP = 1 << 20
PICKLE_HEADER = PROTOCOL_HEADER
"""No msgpack stream starts so: the first byte is an empty map, which is a whole value."""
COMPILED = not __file__.endswith(".py")

EXTRA = (
    "lambdas, local functions and a notebook's functions need cloudpickle: "
    "pip install 'aiompi[cloudpickle]'"
)


class _Output(Output):
    __slots__ = ()

    def keep_inside(self, buffer: PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE:
            self.append([raw])
        return raw.nbytes < LARGE


# For reuse, from any thread. Making one costs more than a small value does.
_encoders: list[MarkerEncoder] = []
_decoders: list[MarkerDecoder] = []
_picklers: list[tuple[_Output, pickle.Pickler]] = []


def pack(value: object, what: str, allow_pickle: bool = True, copy_main: bool = False) -> Packed:
    """Serialize ``value``, borrowing its large arrays, or raise a `TypeError` about ``what``.

    ``copy_main`` is for a receiver that runs another program, and so lacks our ``__main__``.
    """
    try:
        return _encode(value)
    except NeedsPickle as reason:
        if not allow_pickle:
            raise ArgumentTypeError(
                f"Pool: {what} has {reason}, which needs pickle; without it, send only numbers, "
                "strings, bytes, arrays and the built-in containers"
            ) from None
    return pickled(value, what, copy_main)


def _encode(value: object) -> Packed:
    try:
        encoder = _encoders.pop()
    except IndexError:
        encoder = MarkerEncoder()
    stream = Span.__new__(Span)
    try:
        parts = encoder.run(value, False, stream)
    finally:
        _encoders.append(encoder)
    data = stream.read(0, stream.nbytes)
    return data if parts is None else [data, *[_plain_part(part) for part in parts]]


def _plain_part(part: Any) -> Any:
    if isinstance(part, Span):
        span: Any = part
        if COMPILED and type(span.owner) is ndarray and span.owner.nbytes == span.nbytes:
            return span.owner.reshape(-1).view(np.uint8)
        span = piece_of(span, 0, length_of(span))  # a copy, if the array is strided
        part = span.view(0, span.nbytes)
    return _part(part)


def _part(part: Any) -> Any:
    if type(part) is bytearray:  # the tasks that were given one must not share it
        return _copy(part)
    if type(part) is not memoryview:
        return part
    array: Any = part.obj
    if type(array) is ndarray and array.nbytes == part.nbytes and array.flags.c_contiguous:
        return array.reshape(-1).view(np.uint8)
    return np.frombuffer(part, np.uint8)


def _copy(original: bytearray) -> bytearray:
    """Copy in steps, so that a thread that does this lets the event loop run."""
    copy, view = bytearray(), memoryview(original)
    for start in range(0, len(view), COPY_STEP):
        copy += view[start : start + COPY_STEP]
    return copy


def pickled(value: object, what: str, copy_main: bool) -> Packed:
    """As `pack`, for a value that is known to need pickle."""
    try:
        output, pickler = _picklers.pop()
    except IndexError:
        output = _Output()
        pickler = pickle.Pickler(output, 5, buffer_callback=output.keep_inside)
    if ("torch.cuda" in modules or "numba.cuda" in modules) and type(pickler) is pickle.Pickler:
        from aiompi.serialization import device_arrays

        if device_arrays.may_exist():
            pickler = device_arrays.Pickler(output, 5, buffer_callback=output.keep_inside)
    try:
        pickler.dump(value)
    except Exception:
        parts = None
    else:
        data: bytes = output[-1]
        if len(output) == 1 and len(data) < SMALL and not (copy_main and b"__main__" in data):
            output.clear()
            pickler.clear_memo()
            _picklers.append((output, pickler))
            return data
        parts = output.parts()
    if parts is None or (copy_main and b"__main__" in parts[0]):
        parts = _pickle_with_code(value, what, copy_main)
    stream: bytes = parts[0]
    return stream if len(parts) == 1 else [_part(part) for part in parts]


def is_pickle(packed: Packed) -> bool:
    """Whether `unpack` needs pickle for ``packed``."""
    stream: bytes = packed if isinstance(packed, bytes) else packed[0]
    return stream.startswith(PICKLE_HEADER)


def with_main_copied(packed: Packed, what: str) -> Packed:
    """What ``copy_main`` would have given in place of ``packed``."""
    if is_pickle(packed) and b"__main__" in (packed if isinstance(packed, bytes) else packed[0]):
        return pickled(unpack(packed), what, True)
    return packed


def arrays_of(parts: list[Any]) -> Sequence["weakref.ref[Any]"]:
    """The arrays that a received value brought, for `detached`."""
    return [weakref.ref(part) for part in parts if type(part) is ndarray]


def detached(packed: Packed, own: Sequence["weakref.ref[Any]"] = ()) -> Packed:
    """``packed``, with copies of the borrowed arrays that other code could still change.

    An array that nothing else refers to is not copied. Its memory must be its own, or in ``own``.
    """
    if isinstance(packed, bytes):
        return packed
    # numpy copies without the GIL, so a thread that does this leaves the loop running.
    return [e.copy() if type(e) is ndarray and not _is_private(e, own) else e for e in packed]


def _is_private(part: Any, own: Sequence["weakref.ref[Any]"]) -> bool:
    array = part.base
    while type(array) is ndarray and objects.references(array) == 2:  # its view, and this variable
        if array.flags.owndata:
            return True
        for reference in own:
            if reference() is array:
                return True
        array = array.base
    return False


def size_of(packed: Packed) -> int:
    """The size of ``packed`` in bytes, about."""
    return len(packed) if isinstance(packed, bytes) else sum(map(len, packed))


def unpack(packed: Packed, allow_pickle: bool = True) -> Any:
    """Undo `pack`. Raises whatever unpickling raises."""
    if not is_pickle(packed):
        return _decode(packed, None) if isinstance(packed, bytes) else _decode(packed[0], packed)
    if not allow_pickle:
        raise TypeError(REFUSED)
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    return pickle.loads(packed[0], buffers=packed[1:])


def _decode(data: bytes, parts: list[Any] | None) -> Any:
    try:
        decoder = _decoders.pop()
    except IndexError:
        decoder = MarkerDecoder()
    stream = Span.__new__(Span)
    stream.hold(data)
    try:
        return decoder.run(stream, parts, False)
    finally:
        _decoders.append(decoder)


def _pickle_with_code(value: object, what: str, copy_main: bool) -> list[Any]:
    output = _Output()
    has_extra = find_spec("cloudpickle") is not None
    kind = _NamingPickler
    if has_extra:
        from aiompi.pool.code_pickler import CodePickler

        kind = CodePickler
    pickler = kind(output, 5, buffer_callback=output.keep_inside)
    pickler.copy_main = copy_main
    try:
        pickler.dump(value)
    except Exception as error:
        advice = "" if has_extra else f" ({EXTRA})"
        raise ArgumentTypeError(f"Pool: {what} can't be pickled: {error}{advice}") from error
    return output.parts()


class _NamingPickler(pickle.Pickler):
    """Used without cloudpickle. Raises early for names that the receiver could not import."""

    copy_main = False

    def reducer_override(self, value: Any) -> Any:
        if (
            self.copy_main
            and isinstance(value, type | FunctionType)
            and value.__module__ == "__main__"
        ):
            raise pickle.PicklingError(f"spawned workers can't import {value.__qualname__}")
        return reduce_device_array(value)
