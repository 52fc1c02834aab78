"""Pickles each function, argument list and result by itself, so that a bad one fails only its task.

Plain pickle is tried first: it is faster, and names a function where cloudpickle would copy it.
"""

import pickle
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pickle import PickleBuffer
from types import FunctionType
from typing import Any, cast

import numpy as np

from aiompi.datatypes.pickling import Output
from aiompi.errors import ArgumentTypeError
from aiompi.pool.protocol import Packed

LARGE = 64 * 1024
"""From this many bytes on, a buffer travels beside its pickle, and is not copied through it."""
COPY_STEP = 1 << 20

EXTRA = (
    "lambdas, local functions and a notebook's functions need cloudpickle: "
    "pip install 'aiompi[cloudpickle]'"
)


def pack(value: object, what: str, *, copy_main: bool = False) -> Packed:
    """Pickle ``value``, borrowing its large arrays, or raise a `TypeError` about ``what``.

    ``copy_main`` is for a receiver that runs another program, and so lacks our ``__main__``.
    """
    output = Output()

    def keep_inside(buffer: PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE:
            output.append([PickleBuffer(raw)])
        return raw.nbytes < LARGE

    try:
        pickle.Pickler(output, 5, buffer_callback=keep_inside).dump(value)
        data, *others = output if len(output) == 1 else output.parts()
    except Exception:
        data = b""
    if not data or (copy_main and b"__main__" in data):
        output.clear()
        _pickle_with_code(value, what, copy_main, output, keep_inside)
        data, *others = output.parts()
    if not others and len(data) < LARGE:
        return cast(bytes, data)
    # A bytearray is copied, or the tasks that were given one would share it.
    return [PickleBuffer(data), *(_copy(e) if type(e) is bytearray else e for e in others)]


def _copy(original: bytearray) -> bytearray:
    """In steps, between which a thread lets the loop run."""
    copy, view = bytearray(), memoryview(original)
    for start in range(0, len(view), COPY_STEP):
        copy += view[start : start + COPY_STEP]
    return copy


def detached(packed: Packed) -> Packed:
    """``packed``, with copies of the arrays that it borrowed."""
    if isinstance(packed, bytes):
        return packed
    return [packed[0], *(_copy_array(e) if type(e) is PickleBuffer else e for e in packed[1:])]


def _copy_array(buffer: Any) -> PickleBuffer:
    # numpy copies without the GIL, so a thread that does this leaves the loop running.
    return PickleBuffer(np.frombuffer(buffer, np.uint8).copy().data)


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
    value: object,
    what: str,
    copy_main: bool,
    output: Output,
    keep_inside: Callable[[PickleBuffer], bool],
) -> None:
    has_extra = find_spec("cloudpickle") is not None
    kind = import_module("aiompi.pool.copying").CodePickler if has_extra else _NamingPickler
    pickler = kind(output, 5, buffer_callback=keep_inside)
    pickler.copy_main = copy_main
    try:
        pickler.dump(value)
    except Exception as error:
        advice = "" if has_extra else f" ({EXTRA})"
        raise ArgumentTypeError(f"Pool: {what} can't be pickled: {error}{advice}") from error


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
