"""`DeviceArray`: what DLPack or ``__cuda_array_interface__`` says of an array on a GPU."""

import math
import mmap
import sys
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.format import descr_to_dtype

from aiompi.datatypes import dlpack
from aiompi.datatypes.cuda.driver import CU_STREAM_LEGACY, Device, Event, device_at, device_numbered
from aiompi.datatypes.elements import Array
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError

MAP_NORESERVE = 0x4000
"""Python has it only from 3.13 on."""
SPARSE = 1 << 20
"""A mirror with more bytes of gaps gets no huge pages, and does not count as committed memory."""


class Layout(NamedTuple):
    """Where an array's elements are. ``strides`` are in bytes, and None means C order."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None
    dtype: np.dtype[Any]
    readonly: bool


class ExportedArray(NamedTuple):
    """One answer of an array's producer. An empty array may have no ``device``."""

    layout: Layout
    device: Device | None
    ready: Event | None
    """The producer's work on the array so far."""
    owner: Any


def _from_dlpack(source: Any) -> ExportedArray:
    ordinal, torch = int(source.__dlpack_device__()[1]), sys.modules.get("torch")
    device = device_numbered(ordinal)
    # A producer uses the stream of its current device. For torch that may not be the driver's.
    is_tensor = torch is not None and isinstance(source, torch.Tensor)
    with torch.cuda.device(ordinal) if torch and is_tensor else nullcontext(), device:
        stream = device.consumer_stream()
        capsule, tensor, readonly = dlpack.export(source, stream)
        ready = Event(device, stream)
    dtype, shape = dlpack.dtype_of(tensor), tuple(tensor.shape[: tensor.ndim])
    strides = None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    return ExportedArray(Layout(address, shape, strides, dtype, readonly), device, ready, capsule)


def _has_records(source: Any) -> bool:
    """Whether its interface describes records, which DLPack can't."""
    dtype = getattr(source, "dtype", None)
    is_record = isinstance(dtype, np.dtype) and dtype.names is not None
    return is_record and hasattr(source, "__cuda_array_interface__")


def _from_interface(source: Any) -> ExportedArray:
    interface = source.__cuda_array_interface__
    if missing := {"data", "shape", "typestr"} - set(interface):
        raise BufferError(f"its __cuda_array_interface__ has no {min(missing)!r}")
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr") or ()):
        dtype = descr_to_dtype(interface["descr"])
    elif _has_records(source):  # Numba gives no "descr"
        dtype = source.dtype
    if dtype.hasobject:
        raise BufferError("it holds Python objects")
    (address, readonly), shape = interface["data"], tuple(interface["shape"])
    layout = Layout(address, shape, strides and tuple(strides), dtype, readonly)
    if 0 in shape:
        return ExportedArray(layout, None, None, source)
    device = device_at(address)
    if device is None:
        raise BufferError(f"its address, {address:#x}, is not in the memory of a GPU")
    # None should mean that no work is queued, but Numba also gives it for the default stream.
    stream = interface.get("stream")
    if stream == 0:
        raise BufferError("its stream is 0, which __cuda_array_interface__ does not allow")
    with device:
        return ExportedArray(layout, device, Event(device, stream or CU_STREAM_LEGACY), source)


def _uncommitted(nbytes: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)


def _mirror(layout: Layout, pipelined: bool) -> tuple[Array, Array]:
    """New host memory, and an array with this layout in it."""
    _, shape, strides, dtype, _ = layout
    if 0 in shape:
        return np.empty(0, np.uint8), np.empty(shape, dtype)
    nbytes = extent = math.prod(shape) * dtype.itemsize
    strides, origin = strides or None, 0
    if strides:
        reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
        extent = sum(map(abs, reaches)) + dtype.itemsize
        origin = -sum(reach for reach in reaches if reach < 0)
    try:
        memory = _uncommitted(extent) if extent - nbytes > SPARSE else np.empty(extent, np.uint8)
    except MemoryError:  # a GPU may have more memory than its host
        if not pipelined:
            raise
        memory = _uncommitted(extent)
    return memory, np.ndarray(shape, dtype, memory, origin, strides)


class DeviceArray:
    """An array on a GPU, and its ``mirror``. Make it in the thread of the program's call.

    That thread's current stream is the one that the producer has a transfer wait for.
    """

    def __init__(self, source: Any, pipelined: bool) -> None:
        self.source = source
        self.export = self._ask_producer()
        memory, self.mirror = _mirror(self.export.layout, pipelined)
        self.addresses = range(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        """Those of the mirror."""
        self.distance = self.export.layout.address - self.mirror.ctypes.data
        """From a byte of the mirror to that byte on the device."""

    def _ask_producer(self) -> ExportedArray:
        try:
            has_dlpack = hasattr(self.source, "__dlpack__") and not _has_records(self.source)
            return (_from_dlpack if has_dlpack else _from_interface)(self.source)
        except MPIError:
            raise
        except Exception as error:  # each producer refuses in a way of its own
            raise self.refusal(str(error)) from error

    def refusal(self, cause: str) -> MPIError:
        """The error for an array that can't be used."""
        kind = type(self.source).__name__
        return ArgumentValueError(
            f"this {kind} on a GPU can't be a buffer: {cause}", ErrorClass.BUFFER
        )

    def export_again(self) -> None:
        """For a persistent request: have transfers wait for the producer's work up to now."""
        export = self._ask_producer()
        if export.layout != self.export.layout:
            raise self.refusal("it has moved or changed its shape since the request was made")
        self.export = export
