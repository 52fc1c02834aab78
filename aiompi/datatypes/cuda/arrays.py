"""`DeviceArray`: what DLPack or ``__cuda_array_interface__`` says of an array on a GPU."""

import mmap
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


class Export(NamedTuple):
    """One answer of an array's producer. An empty array may have no ``device``."""

    layout: Layout
    device: Device | None
    ready: Event | None
    """The producer's work on the array so far."""
    owner: Any


def _from_dlpack(source: Any) -> Export:
    device = device_numbered(int(source.__dlpack_device__()[1]))
    with device:  # torch exports only from the current device
        stream = device.consumer_stream()
        capsule, tensor, readonly = dlpack.export(source, stream)
        ready = Event(device, stream)
    dtype, shape = dlpack.dtype_of(tensor), tuple(tensor.shape[: tensor.ndim])
    strides = None
    if tensor.strides:
        strides = tuple(stride * dtype.itemsize for stride in tensor.strides[: tensor.ndim])
    address = (tensor.data or 0) + tensor.byte_offset
    return Export(Layout(address, shape, strides, dtype, readonly), device, ready, capsule)


def _from_interface(source: Any) -> Export:
    interface = source.__cuda_array_interface__
    if missing := {"data", "shape", "typestr"} - set(interface):
        raise BufferError(f"its __cuda_array_interface__ has no {min(missing)!r}")
    if interface.get("mask") is not None:
        raise BufferError("it has a mask")
    dtype, strides = np.dtype(interface["typestr"]), interface.get("strides")
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr") or ()):
        dtype = descr_to_dtype(interface["descr"])
    if dtype.hasobject:
        raise BufferError("it holds Python objects")
    (address, readonly), shape = interface["data"], tuple(interface["shape"])
    layout = Layout(address, shape, strides and tuple(strides), dtype, readonly)
    if 0 in shape:
        return Export(layout, None, None, source)
    device = device_at(address)
    if device is None:
        raise BufferError(f"its address, {address:#x}, is not in the memory of a GPU")
    # Before version 3 a producer can't name its stream. It most likely uses the default one.
    stream = interface.get("stream", None if interface.get("version", 0) >= 3 else CU_STREAM_LEGACY)
    if stream == 0:
        raise BufferError("its stream is 0, which __cuda_array_interface__ does not allow")
    with device:
        return Export(layout, device, None if stream is None else Event(device, stream), source)


def _mirror(layout: Layout) -> tuple[Array, Array]:
    """New host memory, and an array with this layout in it."""
    _, shape, strides, dtype, _ = layout
    if not strides or 0 in shape:
        array = np.empty(shape, dtype)
        return array.reshape(-1).view(np.uint8), array
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    extent = sum(map(abs, reaches)) + dtype.itemsize
    if extent - np.prod(shape) * dtype.itemsize > SPARSE:
        memory = np.frombuffer(mmap.mmap(-1, extent, mmap.MAP_PRIVATE | MAP_NORESERVE), np.uint8)
    else:
        memory = np.empty(extent, np.uint8)
    origin = -sum(reach for reach in reaches if reach < 0)
    return memory, np.ndarray(shape, dtype, memory, origin, strides)


class DeviceArray:
    """An array on a GPU, and its ``mirror``. Make it in the thread of the program's call.

    That thread's current stream is the one that the producer has a transfer wait for.
    """

    def __init__(self, source: Any) -> None:
        self.source = source
        self.export = self._ask_producer()
        memory, self.mirror = _mirror(self.export.layout)
        self.addresses = range(memory.ctypes.data, memory.ctypes.data + memory.nbytes)
        """Those of the mirror."""
        self.distance = self.export.layout.address - self.mirror.ctypes.data
        """From a byte of the mirror to that byte on the device."""

    def _ask_producer(self) -> Export:
        try:
            has_dlpack = hasattr(self.source, "__dlpack__")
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
