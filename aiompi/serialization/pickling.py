"""Pickle protocol 5, with long byte strings out of band as well as arrays.

`pickle.loads` takes the other parts as its ``buffers``, and puts each in its place as it is.
"""

import pickle
from pickle import PickleBuffer
from typing import Any

import numpy as np
from numpy import ndarray

from aiompi.serialization.framing import memory_of

FRAME_HEADER = 9
PROTOCOL_HEADER = pickle.PROTO + b"\x05"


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
        if kind is np.longlong or kind is np.ulonglong:  # otherwise it would arrive as a long
            return kind, (int(value),)
        return NotImplemented
