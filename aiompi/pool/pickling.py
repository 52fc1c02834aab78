"""Pickles each function, argument list and result separately, so a bad one fails only its task.

Plain pickle is tried first. It is faster, and sends a function by name where cloudpickle copies it.
"""

import pickle
from importlib.util import find_spec
from pickle import PickleBuffer
from types import FunctionType
from typing import Any

import numpy as np

from aiompi.errors import ArgumentTypeError
from aiompi.pool.protocol import Packed
from aiompi.serialization.pickling import Output

LARGE = 64 * 1024
"""A buffer of this many bytes or more is sent beside its pickle, and is not copied into it."""
SMALL = 1024
COPY_STEP = 1 << 20

EXTRA = (
    "lambdas, local functions and a notebook's functions need cloudpickle: "
    "pip install 'aiompi[cloudpickle]'"
)


class _Output(Output):
    __slots__ = ()

    def keep_inside(self, buffer: PickleBuffer) -> bool:
        raw = buffer.raw()
        if raw.nbytes >= LARGE:
            self.append([PickleBuffer(raw)])
        return raw.nbytes < LARGE


_idle: list[tuple[_Output, pickle.Pickler]] = []
"""Picklers for reuse, from any thread. Making one costs more than a `SMALL` pickle does."""


def pack(value: object, what: str, *, copy_main: bool = False) -> Packed:
    """Pickle ``value``, borrowing its large arrays, or raise a `TypeError` about ``what``.

    ``copy_main`` is for a receiver that runs another program, and so lacks our ``__main__``.
    """
    try:
        output, pickler = _idle.pop()
    except IndexError:
        output = _Output()
        pickler = pickle.Pickler(output, 5, buffer_callback=output.keep_inside)
    try:
        pickler.dump(value)
    except Exception:
        parts = None
    else:
        data: bytes = output[-1]
        if len(output) == 1 and len(data) < SMALL and not (copy_main and b"__main__" in data):
            output.clear()
            pickler.clear_memo()
            _idle.append((output, pickler))
            return data
        parts = output.parts()
    if parts is None or (copy_main and b"__main__" in parts[0]):
        parts = _pickle_with_code(value, what, copy_main)
    stream: bytes = parts[0]
    if len(parts) == 1 and len(stream) < LARGE:
        return stream
    # A bytearray is copied, or the tasks that were given one would share it.
    return [PickleBuffer(stream), *(_copy(e) if type(e) is bytearray else e for e in parts[1:])]


def _copy(original: bytearray) -> bytearray:
    """Copy in steps, so that a thread that does this lets the event loop run."""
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
    """The size of ``packed`` in bytes."""
    if isinstance(packed, bytes):
        return len(packed)
    return sum(memoryview(part).nbytes for part in packed)


def unpack(packed: Packed) -> Any:
    """Undo `pack`. Raises whatever unpickling raises."""
    if isinstance(packed, bytes):
        return pickle.loads(packed)
    return pickle.loads(packed[0], buffers=packed[1:])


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
        return NotImplemented
