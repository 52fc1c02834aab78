"""`DeviceBuffer`: a message on a GPU, which moves a chunk at a time; and `Staging`.

No method waits. One that is a generator yields True after a slice of work, and False if the GPU
has to finish something first. `aiompi.core.device_task` runs those.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from aiompi.datatypes.arrays import arranged
from aiompi.datatypes.buffers import Buffer, NoncontiguousBuffer, piece_of
from aiompi.datatypes.cuda.arrays import DeviceArray
from aiompi.datatypes.cuda.blocks import Block, BlockFinder
from aiompi.datatypes.cuda.driver import CHUNK_SIZE, Event, copy_rows
from aiompi.datatypes.dataloop import StructLoop, VectorLoop
from aiompi.datatypes.device import ON_DEVICE, StagedBuffer, current_staging
from aiompi.datatypes.elements import Array
from aiompi.leaf.memory import Span

Steps = Iterator[bool]
DEPTH = 4
"""The chunks that one transfer has the GPU work on."""
ROWS_IN_CHUNK = 64
"""Each row of an irregular type is a call of the driver, so its chunks are short."""


@dataclass(slots=True)
class Chunk:
    """Packed bytes ``start`` to ``stop``, on their way from the device."""

    start: int
    stop: int
    memory: Array
    copied: Event
    blocks: list[Block]
    """Unless it is empty, ``memory`` has these, and is not packed yet."""


def _reach(buffer: Buffer) -> range:
    """The addresses from the lowest byte of a host buffer to its highest."""
    memory = buffer.memory if isinstance(buffer, NoncontiguousBuffer) else buffer
    low = np.frombuffer(memory.view(0, memory.nbytes), np.uint8).ctypes.data
    return range(low, low + memory.nbytes)


def _chunk_size(buffer: NoncontiguousBuffer) -> int:
    loop = buffer.dataloop
    while isinstance(loop, VectorLoop):
        loop = loop.body
    if isinstance(loop, StructLoop) and len(loop.rows) > ROWS_IN_CHUNK:
        return min(CHUNK_SIZE, loop.size * ROWS_IN_CHUNK // len(loop.rows))
    return CHUNK_SIZE


class DeviceBuffer(StagedBuffer):
    """The bytes of ``source`` that ``host`` selects in its mirror. There is at least one.

    Read it once, from front to back. Write it in that order too, and only after `is_ready`.
    """

    def __init__(self, source: DeviceArray, host: Buffer, writable: bool) -> None:
        Buffer.__init__(self)
        self.source, self.host, self.writable = source, host, writable
        self.datatype, self.element, self.size = host.datatype, host.element, host.size
        self.layout = ON_DEVICE if writable else host.layout
        self.shape, self.borrowed = host.shape, True
        self.export = source.export
        assert self.export.device is not None
        self.device = self.export.device
        self.stream = self.device.to_device if writable else self.device.to_host
        self.reading: deque[Chunk] = deque()
        self.read_ahead = 0
        """Where the next chunk to read starts."""
        self.writing: deque[Event] = deque()
        self.filling: Array | None = None
        self.written = self.filled = 0
        """Where ``filling`` starts, and how many bytes it has."""
        self._select(host)

    def _select(self, host: Buffer) -> None:
        reach, distance = _reach(host), self.source.distance
        self.addresses = range(reach.start + distance, reach.stop + distance)
        self.finder: BlockFinder | None = None
        self.skipped, self.chunk_size = 0, CHUNK_SIZE
        if isinstance(host, NoncontiguousBuffer):
            self.finder = BlockFinder(host.dataloop, self.addresses.start)
            self.skipped, self.chunk_size = host.start, _chunk_size(host)

    def arrange(self, element: int, layout: int, shape: int) -> None:
        """Get ready to receive a message with this element, layout and shape."""
        if layout | self.host.layout:
            self._select(arranged(self.host, element, layout, shape))

    def renewed(self) -> "DeviceBuffer":
        self.source.export_again()
        return DeviceBuffer(self.source, self.host, self.writable)

    def window(self, position: int, nbytes: int, element: int) -> "DeviceBuffer":
        """A partition that has become ready: as `renewed`, for a part."""
        self.source.export_again()
        return DeviceBuffer(self.source, self.host.window(position, nbytes, element), self.writable)

    def overlaps(self, other: Span) -> bool:
        if not isinstance(other, DeviceBuffer):
            return False
        ours, theirs = self.addresses, other.addresses
        return ours.start < theirs.stop and theirs.start < ours.stop

    def is_ready(self) -> bool:
        """Whether the producer has finished the work that it had queued at the call."""
        return self.export.ready is None or self.export.ready.is_done()

    def readiness(self) -> Steps:
        """Wait until it `is_ready`."""
        while not self.is_ready():
            yield False

    def _queue(self, start: int, memory: Array, blocks: list[Block], to_device: bool) -> Event:
        """Queue the copies between the device and a chunk."""
        place, device = memory.ctypes.data, self.device
        with device:
            if not blocks:
                sides = (self.addresses.start + start, 0), (place, 0)
                copy_rows(sides[not to_device], sides[to_device], len(memory), 1, self.stream)
            for block in blocks:
                for address, offset, (height, pitch, step) in block.copies(device.max_pitch):
                    sides = (address, pitch), (place + offset, step)
                    copy_rows(
                        sides[not to_device], sides[to_device], block.row, height, self.stream
                    )
                place += block.size
            copied = Event(device, self.stream)
        device.in_flight.append((copied, (memory, self.export)))
        return copied

    def _blocks_between(self, start: int, stop: int) -> list[Block]:
        if self.finder is None:
            return []
        return self.finder.between(self.skipped + start, self.skipped + stop)

    # Reading

    def piece(self, position: int, limit: int) -> Span:
        """It is empty while the bytes have not arrived, or if a later one has been asked for."""
        reading, piece = self.reading, Span()
        self.flush()  # a cancelled receive reads back what it has written
        while reading and reading[0].stop <= position:
            reading.popleft()
        self.read_ahead = max(self.read_ahead, position)
        if limit == 0 or not self.is_ready():
            return piece
        while self.read_ahead < self.size and len(reading) < DEPTH:
            if reading and not self.device.free_chunks:
                break
            start, stop = self.read_ahead, min(self.size, self.read_ahead + self.chunk_size)
            memory, blocks = self.device.chunk(stop - start), self._blocks_between(start, stop)
            copied = self._queue(start, memory, blocks, False)
            reading.append(Chunk(start, stop, memory, copied, blocks))
            self.read_ahead = stop
        if reading and reading[0].start <= position and reading[0].copied.is_done():
            chunk = reading[0]
            if chunk.blocks:
                packed = np.empty_like(chunk.memory)
                _convert(chunk.blocks, packed, chunk.memory, False)
                chunk.memory, chunk.blocks = packed, []
            nbytes = min(limit, chunk.stop - position)
            piece.narrow(Span(chunk.memory), position - chunk.start, nbytes)
            if position + nbytes == self.size:
                self.device.release_finished()
        return piece

    def arrival(self, position: int) -> Steps:
        """Wait until `piece` has this byte, or has been asked for a later chunk."""
        while not self.piece(position, 1).nbytes:
            if position < (self.reading[0].start if self.reading else self.read_ahead):
                return
            yield False

    def load(self) -> Steps:
        """Copy it to the mirror."""
        position = 0
        while position < self.size:
            piece = self.piece(position, CHUNK_SIZE)
            self.host.write(position, piece, 0, piece.nbytes)
            position += piece.nbytes
            yield piece.nbytes != 0
        self.reading.clear()

    # Writing

    def write(self, offset: int, source: Span, source_offset: int, nbytes: int) -> Any:
        while nbytes:
            if self.filling is None:
                self.written, size = offset, min(self.chunk_size, self.size - offset)
                self.filling = np.empty(size, np.uint8) if self.finder else self.device.chunk(size)
            length = min(nbytes, len(self.filling) - self.filled)
            Span(self.filling).write(self.filled, source, source_offset, length)
            self.filled += length
            offset, source_offset, nbytes = offset + length, source_offset + length, nbytes - length
            if self.filled == len(self.filling):
                self.flush()
        return 0  # as the compiled method does

    def flush(self) -> None:
        """Queue the copy of what has been written."""
        if self.filling is None:
            return
        memory, self.filling, self.filled = self.filling[: self.filled], None, 0
        if blocks := self._blocks_between(self.written, self.written + len(memory)):
            packed, memory = memory, self.device.chunk(len(memory))
            _convert(blocks, packed, memory, True)
        self.writing.append(self._queue(self.written, memory, blocks, True))
        self._pending_writes()

    def _pending_writes(self) -> int:
        while self.writing and self.writing[0].is_done():
            self.writing.popleft()
        return len(self.writing)

    def store(self, source: Span, nbytes: int) -> Steps:
        """Write the first ``nbytes`` from ``source``, which may be noncontiguous, and `drain`."""
        yield from self.readiness()
        for start in range(0, nbytes, self.chunk_size):
            while self._pending_writes() >= DEPTH:
                yield False
            if start:
                yield True
            length = min(self.chunk_size, nbytes - start)
            self.write(start, piece_of(source, start, length), 0, length)
        yield from self.drain()

    def drain(self) -> Steps:
        """Wait until all that was written is on the device."""
        self.flush()
        while self._pending_writes():
            yield False
        self.device.release_finished()


def _convert(blocks: list[Block], packed: Array, chunk: Array, unpack: bool) -> None:
    offset = 0
    for block in blocks:
        views = block.views(packed, chunk, offset)
        views[unpack][...] = views[not unpack]
        offset += block.size


@dataclass
class Staging:
    """In a ``with`` block, specs are parsed over mirrors. It notes the buffers that they give."""

    pipelined: bool = False
    """True if the data may move a chunk at a time, so that the host needs no room for a mirror."""
    arrays: dict[int, DeviceArray] = field(default_factory=dict)
    """By the id of the program's object."""
    read: list[Buffer] = field(default_factory=list)
    written: list[Buffer] = field(default_factory=list)

    def __enter__(self) -> Self:
        self.token = current_staging.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        current_staging.reset(self.token)

    def array_of(self, source: Any, writable: bool) -> DeviceArray:
        """The one `DeviceArray` for an object of the program."""
        if id(source) not in self.arrays:
            self.arrays[id(source)] = DeviceArray(source, self.pipelined)
        array = self.arrays[id(source)]
        if writable and array.export.layout.readonly and array.mirror.size:
            raise array.refusal("it is read-only, and the call would write to it")
        return array

    def note(self, array: DeviceArray, buffer: Buffer, writable: bool) -> None:
        """A spec of ``array`` has given ``buffer``."""
        if buffer.size and not _is_inside(buffer, array):
            raise array.refusal("the datatype reaches outside it")
        (self.written if writable else self.read).append(buffer)

    def on_device(self, buffers: Iterable[Buffer], writable: bool) -> list[DeviceBuffer]:
        """The device's side of those ``buffers`` that lie in a mirror."""
        return [
            DeviceBuffer(array, buffer, writable)
            for buffer in buffers
            for array in self.arrays.values()
            if buffer.size and _is_inside(buffer, array)
        ]


def _is_inside(buffer: Buffer, array: DeviceArray) -> bool:
    reach = _reach(buffer)
    return array.addresses.start <= reach.start and reach.stop <= array.addresses.stop
