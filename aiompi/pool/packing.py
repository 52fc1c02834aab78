"""Pickles each function, argument list and result by itself, so that a bad one fails only its task.

Plain pickle is tried first: it is faster, and names a function where cloudpickle would copy it.
"""

import io
import pickle
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pickle import PickleBuffer
from types import FunctionType
from typing import Any

import numpy as np

from aiompi.errors import ArgumentTypeError
from aiompi.pool.protocol import Packed

LARGE = 64 * 1024
"""From this many bytes on, a buffer travels beside its pickle, and is not copied through it."""

EXTRA = (
    "lambdas, local functions and a notebook's functions need cloudpickle: "
    "pip install 'aiompi[cloudpickle]'"
)


def pack(value: object, what: str, *, copy_main: bool = False) -> Packed:
    """Pickle ``value``, borrowing its large arrays, or raise a `TypeError` about ``what``.

    ``copy_main`` is for a receiver that runs another program, and so lacks our ``__main__``.
    """
    buffers: list[PickleBuffer] = []

    def keep_inside(buffer: PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE:
            buffers.append(PickleBuffer(raw))
        return raw.nbytes < LARGE

    try:
        data = pickle.dumps(value, 5, buffer_callback=keep_inside)
    except Exception:
        data = b""
    if not data or (copy_main and b"__main__" in data):
        buffers.clear()
        data = _pickle_with_code(value, what, copy_main, keep_inside)
    return [PickleBuffer(data), *buffers] if buffers or len(data) >= LARGE else data


def detached(packed: Packed) -> Packed:
    """``packed``, with copies of the arrays that it borrowed."""
    if isinstance(packed, bytes):
        return packed
    # numpy copies without the GIL, so a thread that does this leaves the loop running.
    copies: list[Any] = [np.frombuffer(part, np.uint8).copy() for part in packed[1:]]
    return [packed[0], *map(PickleBuffer, copies)]


def size_of(packed: Packed) -> int:
    """In bytes."""
    if isinstance(packed, bytes):
        return len(packed)
    return sum(memoryview(part).nbytes for part in packed)


def unpack(packed: Packed) -> Any:
    """The value again. Raises whatever unpickling it raises."""
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    return pickle.loads(packed[0], buffers=packed[1:])


def _pickle_with_code(
    value: object, what: str, copy_main: bool, keep_inside: Callable[[PickleBuffer], bool]
) -> bytes:
    file = io.BytesIO()
    has_extra = find_spec("cloudpickle") is not None
    kind = import_module("aiompi.pool.copying").CodePickler if has_extra else _NamingPickler
    pickler = kind(file, 5, buffer_callback=keep_inside)
    pickler.copy_main = copy_main
    try:
        pickler.dump(value)
    except Exception as error:
        advice = "" if has_extra else f" ({EXTRA})"
        raise ArgumentTypeError(f"Pool: {what} can't be pickled: {error}{advice}") from error
    return file.getvalue()


def is_of_main(value: Any) -> bool:
    """Whether this is a function or class of the script or notebook."""
    return isinstance(value, type | FunctionType) and value.__module__ == "__main__"


class _NamingPickler(pickle.Pickler):
    """Refuses here what the receiver would fail to find."""

    copy_main = False

    def reducer_override(self, value: Any) -> Any:
        if self.copy_main and is_of_main(value):
            raise pickle.PicklingError(f"spawned workers can't import {value.__qualname__}")
        return NotImplemented
