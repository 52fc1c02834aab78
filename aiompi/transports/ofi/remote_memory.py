"""Native RMA: writes, reads and atomics on a peer's memory, without the peer's core."""

import ctypes
import struct
from collections.abc import Callable
from ctypes import byref, c_size_t, c_void_p
from functools import partial

import numpy as np

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Endpoint
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import MessageConnection, MessageTransport
from aiompi.transports.ofi.operations import MemoryOperation, RegisteredMemory
from aiompi.transports.remote import Done, Region, RemoteRegion

KEY = struct.Struct("2Q")
CHUNKS_IN_FLIGHT = 4
ELEMENTS = {
    "int8": abi.FI_INT8,
    "uint8": abi.FI_UINT8,
    "int16": abi.FI_INT16,
    "uint16": abi.FI_UINT16,
    "int32": abi.FI_INT32,
    "uint32": abi.FI_UINT32,
    "int64": abi.FI_INT64,
    "uint64": abi.FI_UINT64,
    "float32": abi.FI_FLOAT,
    "float64": abi.FI_DOUBLE,
    "complex64": abi.FI_FLOAT_COMPLEX,
    "complex128": abi.FI_DOUBLE_COMPLEX,
}
OPERATIONS = {
    "MIN": abi.FI_MIN,
    "MAX": abi.FI_MAX,
    "SUM": abi.FI_SUM,
    "PROD": abi.FI_PROD,
    "LOR": abi.FI_LOR,
    "LAND": abi.FI_LAND,
    "LXOR": abi.FI_LXOR,
    "BOR": abi.FI_BOR,
    "BAND": abi.FI_BAND,
    "BXOR": abi.FI_BXOR,
    "NO_OP": abi.FI_ATOMIC_READ,
    "REPLACE": abi.FI_ATOMIC_WRITE,
    "COMPARE_AND_SWAP": abi.FI_CSWAP,
}


def query_atomics(endpoint: Endpoint) -> dict[tuple[str, str], int]:
    """The largest count for each element and operation that the provider can do."""
    limits: dict[tuple[str, str], int] = {}
    if "atomics" not in endpoint.capabilities.features:
        return limits
    count = c_size_t()
    for op, code in OPERATIONS.items():
        valid = endpoint.calls[f"fi_{'compare' if code == abi.FI_CSWAP else 'fetch'}_atomicvalid"]
        for element, datatype in ELEMENTS.items():
            if valid(endpoint.fid, datatype, code, byref(count)) == 0:
                limits[element, op] = count.value
    return limits


class OfiRegion(Region):
    """Registered memory of this process."""

    def __init__(self, endpoint: Endpoint, span: Span) -> None:
        access = abi.FI_REMOTE_READ | (0 if span.readonly else abi.FI_REMOTE_WRITE)
        self.memory: RegisteredMemory | None = RegisteredMemory(endpoint, span, access)
        self.key = KEY.pack(self.memory.key, self.memory.base)

    def close(self) -> None:
        if self.memory is not None:
            self.memory.close()
            self.memory = None


class ChunkedAccess:
    """One call on an `OfiRemoteRegion`, as ``count`` operations with a few in flight at a time.

    ``start`` is given the registered ``spans``, the index of an operation, and its context.
    """

    def __init__(
        self,
        region: "OfiRemoteRegion",
        spans: list[Span],
        count: int,
        start: Callable[[list[RegisteredMemory], int, int], int],
        done: Done,
    ) -> None:
        self.transport, self.vc = region.transport, region.vc
        self.count, self.start, self.done = count, start, done
        self.started = self.in_flight = 0
        self.failure: str | None = None
        self.memories: list[RegisteredMemory] = []
        try:
            for span in [] if self.vc.broken else spans:
                access = abi.FI_READ | abi.FI_WRITE
                mode = abi.FI_WRITE if span.readonly else access
                self.memories.append(RegisteredMemory(self.transport.endpoint, span, mode))
        except FabricError as error:
            self.failure = str(error)
        if not self._start_some():
            self.transport.call_later(0, self._end)

    def _start_some(self) -> bool:
        if self.vc.broken and (self.started < self.count or self.count == 0):
            self.failure = self.failure or "the connection has ended"
        while self.started < self.count and self.in_flight < CHUNKS_IN_FLIGHT and not self.failure:
            start = partial(self.start, self.memories, self.started)
            self.started += 1
            self.in_flight += 1
            self.transport.submit(self.vc, MemoryOperation(start, self._on_done, *self.memories))
        return self.in_flight > 0

    def _on_done(self, failure: str | None) -> None:
        self.in_flight -= 1
        self.failure = self.failure or failure
        if not self._start_some():
            self._end()

    def _end(self) -> None:
        for memory in self.memories:
            memory.close()
        self.done(self.failure)


class OfiRemoteRegion(RemoteRegion):
    """A peer's `OfiRegion`."""

    def __init__(self, transport: MessageTransport, vc: MessageConnection, key: bytes) -> None:
        self.transport, self.vc = transport, vc
        self.endpoint = transport.endpoint
        self.key, self.base = KEY.unpack(key)
        if not self.endpoint.capabilities.automatic_progress:  # the peer has to poll anyway
            self.shortest = transport.host.settings.slice_size

    def write(self, offset: int, source: Span, done: Done) -> None:
        ChunkedAccess(self, [source], self._chunks(source), partial(self._write, offset), done)

    def read(self, offset: int, result: Span, done: Done) -> None:
        ChunkedAccess(self, [result], self._chunks(result), partial(self._read, offset), done)

    def _chunks(self, span: Span) -> int:
        return -(-span.nbytes // self.endpoint.chunk_size)

    def _chunk(self, offset: int, memory: RegisteredMemory, number: int) -> tuple[int, int, int]:
        start = number * self.endpoint.chunk_size
        nbytes = min(self.endpoint.chunk_size, memory.view.nbytes - start)
        return memory.address + start, nbytes, self.base + offset + start

    def _write(
        self, offset: int, memories: list[RegisteredMemory], number: int, context: int
    ) -> int:
        here, nbytes, there = self._chunk(offset, memories[0], number)
        message = abi.fi_msg_rma(
            ctypes.pointer(abi.iovec(here, nbytes)),
            ctypes.pointer(c_void_p(memories[0].descriptor)),
            *(1, self.vc.address),
            ctypes.pointer(abi.fi_rma_iov(there, nbytes, self.key)),
            *(1, context),
        )
        # Plain fi_write may complete before the peer's memory has changed.
        flags = abi.FI_COMPLETION | abi.FI_DELIVERY_COMPLETE
        return int(self.endpoint.calls["fi_writemsg"](self.endpoint.fid, byref(message), flags))

    def _read(
        self, offset: int, memories: list[RegisteredMemory], number: int, context: int
    ) -> int:
        here, nbytes, there = self._chunk(offset, memories[0], number)
        local = (self.endpoint.fid, here, nbytes, memories[0].descriptor)
        return int(
            self.endpoint.calls["fi_read"](*local, self.vc.address, there, self.key, context)
        )

    def update(
        self,
        offset: int,
        element: str,
        op: str,
        operand: Span,
        compare: Span | None,
        result: Span | None,
        done: Done,
    ) -> None:
        if result is None:  # only a fetched result proves that the update was applied
            result = Span(bytearray(operand.nbytes))
        if op == "NO_OP":
            operand = result
        count = result.nbytes // np.dtype(element).itemsize
        call = self.endpoint.calls["fi_fetch_atomic" if compare is None else "fi_compare_atomic"]
        target = (self.vc.address, self.base + offset, self.key, ELEMENTS[element], OPERATIONS[op])

        def start(memories: list[RegisteredMemory], _number: int, context: int) -> int:
            first, *rest = [word for each in memories for word in (each.address, each.descriptor)]
            return int(call(self.endpoint.fid, first, count, *rest, *target, context))

        spans = [operand, result] if compare is None else [operand, compare, result]
        ChunkedAccess(self, spans, min(count, 1), start, done)
