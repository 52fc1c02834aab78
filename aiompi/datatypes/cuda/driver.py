"""The CUDA driver API through ctypes, and `Device`: the streams and pinned memory of one GPU.

Any thread may poll, and the program's threads have current contexts of their own. So a device's
primary context, which torch, CuPy and Numba use too, is pushed for each use and popped after it.

The streams that copy never wait for the program's streams, or one long kernel would hold up every
transfer. A copy is queued only once an `Event` shows that the array's producer is done.
"""

import ctypes
import weakref
from collections import deque
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

import numpy as np

from aiompi.datatypes.elements import Array
from aiompi.errors import ErrorClass, MPIError

LIBRARY = "libcuda.so.1"
CHUNK_SIZE, CHUNKS = 1 << 20, 16
"""The pinned memory of each device."""
MOST_CONSUMER_STREAMS = 16

CUDA_ERROR_NOT_READY = 600
CU_DEVICE_ATTRIBUTE_MAX_PITCH = 11
CU_EVENT_DISABLE_TIMING = 2
CU_MEMHOSTALLOC_PORTABLE = 1
CU_MEMORYTYPE_UNIFIED = 4
CU_POINTER_ATTRIBUTE_CONTEXT = 1
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1

_SIDE: dict[str, Any] = {
    "XInBytes": c_size_t,
    "Y": c_size_t,
    "MemoryType": c_uint,
    "Host": c_void_p,
    "Device": c_uint64,
    "Array": c_void_p,
    "Pitch": c_size_t,
}


class CUDA_MEMCPY2D(ctypes.Structure):
    """The arguments of a copy of rows."""

    _fields_ = (
        *[(side + name, kind) for side in ("src", "dst") for name, kind in _SIDE.items()],
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuGetErrorName": [c_uint, POINTER(c_char_p)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGetAttribute": [POINTER(c_int), c_uint, c_int],
    "cuDevicePrimaryCtxRetain": [POINTER(c_void_p), c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [POINTER(c_void_p)],
    "cuThreadExchangeStreamCaptureMode": [POINTER(c_uint)],
    "cuPointerGetAttributes": [c_uint, POINTER(c_uint), POINTER(c_void_p), c_uint64],
    "cuStreamCreate": [POINTER(c_void_p), c_uint],
    "cuStreamQuery": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuEventCreate": [POINTER(c_void_p), c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemHostAlloc": [POINTER(c_void_p), c_size_t, c_uint],
    "cuMemcpyAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuMemcpy2DAsync_v2": [POINTER(CUDA_MEMCPY2D), c_void_p],
}
"""By exported name. Each returns a ``CUresult``. Only the benchmark allocates, or synchronises."""


@cache
def _library() -> dict[str, Any]:
    try:
        library = ctypes.CDLL(LIBRARY)
        functions = {name: library[name] for name in PROTOTYPES}
    except (OSError, AttributeError) as error:
        raise MPIError(
            f"GPU buffers need the CUDA driver, which can't be loaded: {error}",
            ErrorClass.UNSUPPORTED_OPERATION,
        ) from None
    for name, function in functions.items():
        function.argtypes = PROTOTYPES[name]
    if result := functions["cuInit"](0):
        raise _failure(functions, "cuInit", result)
    return functions


def _failure(functions: dict[str, Any], name: str, result: int) -> MPIError:
    text = c_char_p()
    functions["cuGetErrorName"](result, byref(text))
    cause = text.value.decode() if text.value else f"error {result}"
    return MPIError(f"the GPU driver's {name} failed with {cause}", ErrorClass.OTHER)


def call(name: str, *arguments: Any) -> bool:
    """Call the driver, and raise its error. False means that the work asked about is not done."""
    result = _library()[name](*arguments)
    if result not in (0, CUDA_ERROR_NOT_READY):
        raise _failure(_library(), name, result)
    return not result


def output(kind: Any, name: str, *arguments: Any) -> int:
    """`call` a function whose first parameter is its result, of the ctypes type ``kind``."""
    result = kind()
    call(name, byref(result), *arguments)
    return result.value or 0


class Event:
    """The work that a stream has now. The device's context must be current to make one."""

    def __init__(self, device: "Device", stream: int) -> None:
        self.device, self.done = device, False
        self.handle = device.free_events.pop() if device.free_events else 0
        if not self.handle:
            self.handle = output(c_void_p, "cuEventCreate", CU_EVENT_DISABLE_TIMING)
        call("cuEventRecord", self.handle, stream)

    def __del__(self) -> None:
        self.device.free_events.append(self.handle)

    def is_done(self) -> bool:
        """Whether that work is complete. It never waits."""
        if not self.done:
            with self.device:
                self.done = call("cuEventQuery", self.handle)
        return self.done


class Device:
    """One GPU. In a ``with`` block, its primary context is current. It needs the engine lock."""

    def __init__(self, ordinal: int) -> None:
        handle = output(c_int, "cuDeviceGet", ordinal)
        self.max_pitch = output(
            c_int, "cuDeviceGetAttribute", CU_DEVICE_ATTRIBUTE_MAX_PITCH, handle
        )
        self.context = output(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self.capture_modes: list[c_uint] = []
        with self:
            self.to_host, self.to_device = _new_stream(), _new_stream()
            size = CHUNKS * CHUNK_SIZE
            pinned = output(c_void_p, "cuMemHostAlloc", size, CU_MEMHOSTALLOC_PORTABLE)
        self.free_chunks = list(range(pinned, pinned + size, CHUNK_SIZE))
        self.free_events: list[int] = []
        self.consumer_streams: deque[int] = deque()
        self.in_flight: deque[tuple[Event, Any]] = deque()
        """The end of each copy, with the memory that it uses. A transfer may end before them."""

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self.context)
        # In the default mode, a query fails while any thread captures a CUDA graph, and spoils it.
        self.capture_modes.append(c_uint(CU_STREAM_CAPTURE_MODE_RELAXED))
        call("cuThreadExchangeStreamCaptureMode", self.capture_modes[-1])

    def __exit__(self, *error: object) -> None:
        call("cuThreadExchangeStreamCaptureMode", self.capture_modes.pop())
        output(c_void_p, "cuCtxPopCurrent_v2")

    def consumer_stream(self) -> int:
        """A stream for a DLPack producer to hold up: if possible, one that no other holds up."""
        streams = self.consumer_streams
        for _ in range(len(streams)):
            streams.rotate()
            if call("cuStreamQuery", streams[0]):
                return streams[0]
        if len(streams) < MOST_CONSUMER_STREAMS:
            streams.append(_new_stream())
        streams.rotate()
        return streams[0]

    def chunk(self, nbytes: int) -> Array:
        """Pinned memory, which is free again once nothing refers to it.

        If all is in use, this is ordinary memory. Waiting instead could deadlock, since a chunk may
        be held for a peer that does not read.
        """
        self.release_finished()
        if not self.free_chunks:
            return np.empty(nbytes, np.uint8)
        address = self.free_chunks.pop()
        memory: Any = (ctypes.c_char * CHUNK_SIZE).from_address(address)
        weakref.finalize(memory, self.free_chunks.append, address)
        return np.frombuffer(memory, np.uint8, nbytes)

    def release_finished(self) -> None:
        """Let go of the memory of the copies that are done."""
        while self.in_flight and self.in_flight[0][0].is_done():
            self.in_flight.popleft()


def _new_stream() -> int:
    return output(c_void_p, "cuStreamCreate", CU_STREAM_NON_BLOCKING)


def copy_rows(
    target: tuple[int, int], source: tuple[int, int], width: int, height: int, stream: int
) -> None:
    """Queue a copy of rows. Each side is an address and a pitch. The driver finds the direction."""
    if height == 1:
        call("cuMemcpyAsync", target[0], source[0], width, stream)
        return
    rows = CUDA_MEMCPY2D(WidthInBytes=width, Height=height)
    rows.dstMemoryType = rows.srcMemoryType = CU_MEMORYTYPE_UNIFIED
    (rows.dstDevice, rows.dstPitch), (rows.srcDevice, rows.srcPitch) = target, source
    call("cuMemcpy2DAsync_v2", byref(rows), stream)


device_numbered = cache(Device)


def device_at(address: int) -> Device | None:
    """The device of this memory, or None if the driver does not know it."""
    context, kind, ordinal = c_void_p(), c_uint(), c_int()
    asked = (c_uint * 3)(
        CU_POINTER_ATTRIBUTE_CONTEXT,
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    )
    answers = (c_void_p * 3)(*map(ctypes.addressof, (context, kind, ordinal)))
    call("cuPointerGetAttributes", 3, asked, answers, address)
    if not kind.value:
        return None
    device = device_numbered(ordinal.value)
    if context.value not in (None, device.context):  # memory from a pool has no context
        raise BufferError("its memory does not belong to the primary context of its GPU")
    return device
