"""``MPI.pickle``, and pickle protocol 5 with long byte strings out of band as well as arrays.

`pickle.loads` takes the other parts as its ``buffers``, and puts each in its place as it is.
"""

import operator
import pickle
from collections.abc import Callable, Iterable
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy import ndarray

from aiompi.errors import ArgumentTypeError
from aiompi.serialization.framing import memory_of, view_of

FRAME_HEADER = 9
PROTOCOL_HEADER = pickle.PROTO + b"\x05"
DEFAULT_THRESHOLD = 256 * 1024
GPU_CLASSES = {"Tensor", "TypedStorage", "UntypedStorage", "DeviceNDArray"}
"""The names of the classes of torch and Numba whose objects may be on a GPU."""
CHOSEN: list["Pickle"] = []
"""Holds ``MPI.pickle`` while it is not the default. Compiled code tests a list without a call."""


class Pickle:
    """A serializer. ``MPI.pickle.__init__(dumps, loads)`` chooses that of all lower-case calls.

    The choice holds for the whole process, and every rank must make the same one before it sends or
    receives. ``MPI.pickle.__init__()`` goes back to aiompi's own format, which is faster. A rank
    with ``allow_pickle=False`` does not use the chosen serializer, and refuses its messages.

    Args:
        dumps: Takes an object, and `PROTOCOL` unless that is None, and returns ``bytes``. The
            default is `pickle.dumps`.
        loads: Takes those bytes and returns the object. The default is `pickle.loads`.
        protocol: Sets `PROTOCOL`.
        threshold: Sets `THRESHOLD`.

    Raises:
        TypeError: A function is not callable, or a number is not an integer.
    """

    __module__ = "aiompi"

    def __init__(
        self,
        dumps: Callable[..., bytes] | None = None,
        loads: Callable[..., Any] | None = None,
        protocol: int | None = None,
        threshold: int | None = None,
    ) -> None:
        for name, function in ("dumps", dumps), ("loads", loads):
            if not (function is None or callable(function)):
                raise ArgumentTypeError(f"Pickle: {name} is {function!r}, which is not callable")
        protocol = None if protocol is None else operator.index(protocol)
        self.THRESHOLD = threshold
        self._dumps: Callable[..., bytes] = pickle.dumps if dumps is None else dumps
        self._loads: Callable[..., Any] = pickle.loads if loads is None else loads
        self.PROTOCOL = protocol

    @property
    def PROTOCOL(self) -> int | None:
        """The protocol that `dumps` asks for. With `pickle.dumps`, None means the highest."""
        return self._protocol

    @PROTOCOL.setter
    def PROTOCOL(self, protocol: int | None) -> None:
        standard = pickle.HIGHEST_PROTOCOL if self._dumps is pickle.dumps else None
        self._protocol = standard if protocol is None else operator.index(protocol)
        if vars(self) is vars(PICKLE):  # `aiompi.blocking.pickle` shares its attributes
            default = (pickle.dumps, pickle.loads, pickle.HIGHEST_PROTOCOL)
            CHOSEN[:] = [] if (self._dumps, self._loads, self._protocol) == default else [self]

    @property
    def THRESHOLD(self) -> int:
        """The bytes from which `dumps_oob` leaves a buffer out. None means 256 KiB."""
        return self._threshold

    @THRESHOLD.setter
    def THRESHOLD(self, threshold: int | None) -> None:
        self._threshold = DEFAULT_THRESHOLD if threshold is None else operator.index(threshold)

    def dumps(self, obj: Any) -> bytes:
        """Serialize ``obj``."""
        return self._dumps(obj) if self._protocol is None else self._dumps(obj, self._protocol)

    def loads(self, data: Any) -> Any:
        """The object in ``data``, which `dumps` gave."""
        return self._loads(data)

    def dumps_oob(self, obj: Any) -> tuple[bytes, list[memoryview]]:
        """Serialize ``obj`` with protocol 5 or later, and return its long buffers uncopied."""
        buffers = []

        def keep_inside(buffer: PickleBuffer) -> bool:
            memory = buffer.raw()
            if memory.nbytes >= self._threshold:
                buffers.append(memory)
            return memory.nbytes < self._threshold

        protocol = max(self._protocol or 0, 5)
        return self._dumps(obj, protocol, buffer_callback=keep_inside), buffers

    def loads_oob(self, data: Any, buffers: Iterable[Any]) -> Any:
        """The object in ``data`` and ``buffers``, which `dumps_oob` gave."""
        return self._loads(data, buffers=buffers)


PICKLE = Pickle.__new__(Pickle)
Pickle.__init__(PICKLE)


class InternalMessage:
    """The base of messages that aiompi sends with lower-case calls, never with `PICKLE`."""


def is_users(value: Any, call: str) -> bool:
    """Whether `PICKLE` is for ``value``. Capitalised calls send only aiompi's own objects.

    None is also the last message of a pool, whose spawned workers have chosen no serializer.
    """
    return not (call[:1].isupper() or value is None or isinstance(value, InternalMessage))


def dump_with_chosen(value: Any) -> bytes:
    """``value`` in the format of ``MPI.pickle``."""
    data = PICKLE.dumps(value)
    if not isinstance(data, bytes):
        raise TypeError(f"the dumps of MPI.pickle returned {type(data).__name__}, not bytes")
    return bytes(data)


def reduce_device_array(value: Any) -> Any:
    """What ``__reduce__`` should give for a GPU array. NotImplemented for anything else."""
    if type(value).__name__ not in GPU_CLASSES:
        return NotImplemented
    from aiompi.serialization.device_arrays import reduce_array

    return reduce_array(value)


def dumps_with_device_arrays(value: Any, protocol: int) -> bytes:
    """`pickle.dumps`, in a process that has imported a library of GPU arrays."""
    from aiompi.serialization.device_arrays import dumps

    return dumps(value, protocol)


class Output(list[Any]):
    """The file of a pickler, which gives it each long `bytes` or `bytearray` without a copy.

    It has the writes in their order, and between them each buffer that is out of band, in a list.
    """

    __slots__ = ()
    write = list.append

    def parts(self) -> list[Any]:
        """The pickle, and then what it refers to."""
        stream: list[Any] = []
        parts: list[Any] = []
        unframed = b""
        for each in self:
            if type(each) is list:
                parts += each
            elif not unframed:
                stream.append(each)
                unframed = _after_frame(each)
            else:
                header = _header_of(each)
                if unframed.endswith(header):
                    stream[-1] = stream[-1][: -len(header)] + pickle.NEXT_BUFFER
                    parts.append(each)
                else:  # a long str
                    stream.append(each)
                unframed = b""
        return [b"".join(stream), *parts]


def _after_frame(chunk: bytes) -> bytes:
    """What follows the frame in one write. The opcode of a long string is outside every frame."""
    start = len(PROTOCOL_HEADER) if chunk.startswith(PROTOCOL_HEADER) else 0
    if chunk.startswith(pickle.FRAME, start):
        start += FRAME_HEADER + int.from_bytes(chunk[start + 1 : start + FRAME_HEADER], "little")
    return chunk[start:]


def _header_of(data: Any) -> bytes:
    """The opcode and length that come before a byte string."""
    if type(data) is bytearray:
        return pickle.BYTEARRAY8 + len(data).to_bytes(8, "little")
    if len(data) >> 32:
        return pickle.BINBYTES8 + len(data).to_bytes(8, "little")
    return pickle.BINBYTES + len(data).to_bytes(4, "little")


def encode(value: Any) -> list[Any]:
    """The parts of a message for ``value``. Raises whatever pickling it raises."""
    output = Output()
    memories: dict[PickleBuffer, Any] = {}

    def add_out_of_band(buffer: PickleBuffer) -> None:
        output.append([memories[buffer] if buffer in memories else buffer.raw()])

    pickler = ArrayPickler(output, 5, buffer_callback=add_out_of_band)
    pickler.memories = memories
    pickler.dump(value)
    return [*output] if len(output) == 1 else output.parts()


class ArrayPickler(pickle.Pickler):
    """numpy would copy strided arrays and dates, and restore a read-only array as read-only."""

    memories: dict[PickleBuffer, Any]
    """The part that each placeholder stands for."""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is ndarray and value.itemsize and not value.dtype.hasobject:
            fortran = value.flags.fnc
            placeholder = PickleBuffer(bytearray())
            self.memories[placeholder] = memory_of(value, fortran)
            dtype = value.dtype.char if value.dtype.isbuiltin == 1 else value.dtype
            return ndarray, (value.shape, dtype, placeholder, 0, None, "CF"[fortran])
        if kind is memoryview:
            return view_of, (np.asarray(value), value.readonly)
        if kind is np.longlong or kind is np.ulonglong:  # otherwise it would arrive as a long
            return kind, (int(value),)
        return reduce_device_array(value)
