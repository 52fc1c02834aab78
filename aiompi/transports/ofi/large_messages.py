"""Large messages: copied from the sender's buffer into the receiver's, a few chunks at a time.

With RMA, the sender registers its buffer and the receiver reads it. Without RMA, the receiver posts
a tagged receive for each chunk and requests it. The core's FIN ends the transfer in both cases. A
buffer can be replaced only when the provider has finished with it, which may need a poll by the
peer.

On a provider that copies through a socket, a request would cost a round trip and gain nothing.
There the chunks are tagged, and the first is *eager*: it follows the core's RTS at once. If no
receive has matched within a turn of the loop, the receiver discards it, and requests it again when
one has. A vc has one eager chunk at a time in each direction.

If a pair has several rails, both ends register a long buffer on each, and the receiver chooses the
rail of each chunk. `aiompi.transports.ofi.stripes` has the rest of that.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.config import GIB
from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import random_bits
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import MessageConnection, MessageTransport
from aiompi.transports.ofi.operations import (
    CONTROL_LAYOUT,
    EAGER_CHUNK,
    FETCH,
    MOVED,
    RAIL_SHIFT,
    SOURCE,
    MemoryOperation,
    RegisteredMemory,
)
from aiompi.transports.table import DirectCopy

LAST_HANDLE = 65535
LONGEST_CHUNK = GIB
"""The most that a peer's ``AIOMPI_OFI_CHUNK_SIZE`` can be."""
CHUNKS_IN_FLIGHT = 4
BYTES_IN_FLIGHT = 2 << 20
"""For each rail. A software provider may copy all of them in one call, which holds up the loop."""


class TaggedReceiveSlots:
    """Limits the tagged receives that are posted to what the endpoint has room for.

    A receive that the provider refused would block the sends queued behind it. If that happened at
    both ends, no receive would ever complete.
    """

    def __init__(self, slots: int) -> None:
        self.free = max(1, slots)
        self.waiting: OrderedDict[IncomingCopy, None] = OrderedDict()

    def take(self, copy: "IncomingCopy") -> bool:
        """Take a slot. After False, ``copy`` is advanced when there is one."""
        if self.free:
            self.free -= 1
            return True
        self.waiting[copy] = None
        return False

    def release(self) -> None:
        """Pass a slot to the copy that has waited longest."""
        self.free += 1
        while self.free and self.waiting:
            self.waiting.popitem(last=False)[0].advance()


class OfiRail:
    """The way to a peer through one of our endpoints. Both ends give it the same ``number``."""

    def __init__(
        self,
        number: int,
        transport: MessageTransport,
        vc: MessageConnection,
        tagged_slots: TaggedReceiveSlots,
    ) -> None:
        self.number = number
        self.transport = transport
        self.endpoint = transport.endpoint
        self.vc = vc
        self.tagged_slots = tagged_slots


def _register(rails: list[OfiRail], span: Span, access: int) -> list[RegisteredMemory]:
    """``span`` for each rail. Raises `FabricError`."""
    memories: list[RegisteredMemory] = []
    try:
        for rail in rails:
            memories.append(RegisteredMemory(rail.endpoint, span, access))
    except FabricError:
        _close(memories)
        raise
    return memories


def _close(memories: list[RegisteredMemory]) -> None:
    for memory in memories:
        memory.close()


class LargeMessages:
    """The large messages of one vc, in both directions. They use RMA if ``reads`` is true."""

    def __init__(self, rail: OfiRail, reads: bool, eager: bool, stripes: Any) -> None:
        self.transport, self.endpoint, self.vc = rail.transport, rail.endpoint, rail.vc
        self.first_rail = [rail]
        self.stripes = stripes
        self.striped = 0
        """How many striped messages are under way."""
        self.tag_bits = min(self.endpoint.tag_bits, 63)
        self.reads = reads
        self.eager = eager
        self.crossed = False
        """Whether a message was received while the last one was being sent."""
        self.eager_sender: OutgoingCopy | None = None
        self.eager_chunk: tuple[int, int, int] | None = None
        """The handle, length and tag of the peer's eager chunk, until a receive is posted."""
        self.outgoing: dict[int, OutgoingCopy] = {}
        self.incoming: dict[int, IncomingCopy] = {}
        self.free_handles: list[int] = []
        self.versions = itertools.count(1)
        self.sources: dict[int, tuple[int, int, int]] = {}
        """The version, key and base of each buffer that the peer offers, by handle and rail."""

    def begin(self, nbytes: int) -> list[OfiRail]:
        """The rails of a new message. Both ends find the same."""
        if self.stripes is None or nbytes < self.stripes.shortest:
            return self.first_rail
        self.striped += 1
        self.stripes.begin()
        rails: list[OfiRail] = self.stripes.rails
        return rails

    def send_control(self, kind: int, handle: int, second: int, third: int, fourth: int) -> None:
        """Send a control message to the peer's `on_control`."""
        control = CONTROL_LAYOUT.pack(kind, handle, second, third, fourth)
        self.transport.send_control(self.vc, control)

    def offer(self, source: Span) -> DirectCopy | None:
        """The sending end, if there is a handle for it and its memory can be registered."""
        if len(self.outgoing) == LAST_HANDLE:
            return None
        copy = OutgoingCopy(
            self, self.free_handles.pop() if self.free_handles else 0, source.nbytes
        )
        try:
            copy.switch_to(source, 0)
        except FabricError:
            copy.release()
            return None
        if self.eager and self.eager_sender is None:
            self._announce_eager_chunk(copy, source.nbytes)
        return copy

    def _announce_eager_chunk(self, copy: "OutgoingCopy", nbytes: int) -> None:
        # In an exchange the peer is busy sending, so the chunk would come before its receive is
        # posted, and be copied once more. An empty one still replaces the one before it.
        exchanging, self.crossed = self.crossed or bool(self.incoming), False
        if len(copy.rails) > 1:
            nbytes //= self.stripes.width()
        nbytes = 0 if exchanging else min(nbytes, self.endpoint.chunk_size)
        tag = random_bits(self.tag_bits)
        self.eager_sender = copy
        control = CONTROL_LAYOUT.pack(EAGER_CHUNK, copy.handle, 0, nbytes, tag)
        self.transport.hold_control(
            self.vc, control, copy.chunk(self.first_rail[0], 0, nbytes, tag) if nbytes else None
        )

    def accept(self, handle: int, nbytes: int) -> DirectCopy | None:
        """The receiving end."""
        if self.reads and handle not in self.sources:
            return None
        copy = self.incoming[handle] = IncomingCopy(self, handle, nbytes, self.begin(nbytes))
        self.crossed = self.crossed or bool(self.outgoing)
        chunk = self.eager_chunk
        if chunk is not None and chunk[0] == handle and chunk[1] <= nbytes:
            copy.eager_chunk, self.eager_chunk = chunk, None
        return copy

    def on_control(self, control: int, handle: int, second: int, third: int, fourth: int) -> bool:
        """Handle a control message about one of the transfers. Return False if it is malformed."""
        number = handle >> RAIL_SHIFT
        if number and (self.stripes is None or number >= len(self.stripes.rails)):
            return False
        if control == SOURCE:
            self.sources[handle] = (second, third, fourth)
            if handle in self.incoming:
                self.incoming[handle].confirm_move()
            elif second and handle <= LAST_HANDLE:  # the first rail's comes last
                self.send_control(MOVED, handle, second, 0, 0)
        elif control == EAGER_CHUNK and third <= LONGEST_CHUNK:
            self.discard(self.eager_chunk)
            if third:
                self.eager_chunk = (handle, third, fourth)
                self.transport.call_later(0, partial(self.discard, self.eager_chunk))
        elif control not in (MOVED, FETCH):
            return False
        elif handle & LAST_HANDLE in self.outgoing:
            copy: OutgoingCopy = self.outgoing[handle & LAST_HANDLE]
            if control == MOVED:
                copy.on_moved(second)
            else:
                copy.on_fetch(number, second, third, fourth)
        return True

    def discard(self, chunk: tuple[int, int, int] | None) -> None:
        """Receive an eager chunk that is still waiting, so that the provider does not keep it."""
        if chunk is not None and chunk is self.eager_chunk:
            self.eager_chunk = None
            copy, room = IncomingCopy(self, 0, chunk[1], self.first_rail), Span()
            copy.eager_chunk = chunk
            room.allocate(copy.nbytes)
            copy.aim(room)


class OutgoingCopy(DirectCopy):
    """The sending end. Each replacement of the buffer has a new version; the first is 0."""

    def __init__(self, transfers: LargeMessages, handle: int, nbytes: int) -> None:
        self.transfers = transfers
        self.rails = self.transfers.begin(nbytes)
        self.handle = handle or len(self.transfers.outgoing) + 1
        self.transfers.outgoing[self.handle] = self
        self.memories: dict[int, list[RegisteredMemory]] = {}
        self.version = 0
        self.sending: dict[int, int] = {}
        """How many chunks of each version the provider has."""
        self.paused = False

    def switch_to(self, span: Span, version: int) -> None:
        """Serve the receiver from ``span``. Raises `FabricError`."""
        transfers = self.transfers
        memories = _register(
            self.rails, span, abi.FI_REMOTE_READ if transfers.reads else abi.FI_SEND
        )
        self.memories[version], self.sending[version] = memories, 0
        self.version, self.paused = version, False
        if not transfers.reads:
            self._close_unused()
            return
        for number in range(1, len(memories)):
            memory, handle = memories[number], self.handle | number << RAIL_SHIFT
            transfers.send_control(SOURCE, handle, version, memory.key, memory.base)
        memory = memories[0]
        source = CONTROL_LAYOUT.pack(SOURCE, self.handle, version, memory.key, memory.base)
        if version:
            transfers.transport.send_control(transfers.vc, source)
        else:
            transfers.transport.hold_control(transfers.vc, source, None)  # the core's RTS follows

    def aim(self, span: Span) -> None:
        try:
            self.switch_to(span, next(self.transfers.versions))
        except FabricError as error:
            self.transfers.transport.on_failure(self.transfers.vc, str(error))

    def pause(self) -> None:
        self.paused = True

    def in_flight(self) -> bool:
        # The core pauses a sender only when the peer has stopped reading, or the endpoint closes.
        return len(self.memories) > 1 and not (self.paused or self.transfers.vc.ended)

    def on_moved(self, version: int) -> None:
        """The receiver reads nothing older than ``version``."""
        if version == self.version:
            self._close_unused()

    def on_fetch(self, number: int, offset: int, nbytes: int, tag: int) -> None:
        """The receiver waits for a chunk on the rail ``number``."""
        if self.paused or number >= len(self.rails):
            return
        if offset + nbytes <= self.memories[self.version][0].view.nbytes:
            rail = self.rails[number]
            rail.transport.submit(rail.vc, self.chunk(rail, offset, nbytes, tag))

    def chunk(self, rail: OfiRail, offset: int, nbytes: int, tag: int) -> MemoryOperation:
        """The tagged send of a chunk."""
        endpoint, memory = rail.endpoint, self.memories[self.version][rail.number]
        here = (endpoint.fid, memory.address + offset, nbytes, memory.descriptor)
        start = partial(endpoint.calls["fi_tsend"], *here, rail.vc.address, tag)
        self.sending[self.version] += 1
        return MemoryOperation(start, partial(self._on_sent, self.version), memory)

    def _on_sent(self, version: int, failure: str | None) -> None:
        self.sending[version] -= 1
        self._close_unused()
        if failure is not None:
            self.transfers.transport.on_failure(self.transfers.vc, failure)

    def _close_unused(self) -> None:
        for version in list(self.memories):
            if version != self.version and not self.sending[version]:
                _close(self.memories.pop(version))

    def release(self) -> None:
        if self.transfers.outgoing.get(self.handle) is self:
            del self.transfers.outgoing[self.handle]
            self.transfers.free_handles.append(self.handle)
            self.transfers.striped -= len(self.rails) > 1
        if self.transfers.eager_sender is self:
            self.transfers.eager_sender = None
        self.version, self.paused = -1, True
        self._close_unused()


class IncomingCopy(DirectCopy):
    """The receiving end. Each completed chunk starts the next, so it needs no `step`."""

    def __init__(
        self, transfers: LargeMessages, handle: int, nbytes: int, rails: list[OfiRail]
    ) -> None:
        self.transfers = transfers
        self.handle = handle
        self.nbytes = nbytes
        self.rails = rails
        self.memories: list[RegisteredMemory] = []
        self.requested = self.landed = self.chunks = 0
        self.running = self.failed = self.moving = False
        self.eager_chunk: tuple[int, int, int] | None = None
        self.on_end: Callable[[], None] | None = None

    def aim(self, span: Span) -> None:
        self._close_memory()  # the core has waited until nothing is in flight
        try:
            self.memories = _register(self.rails, span, abi.FI_READ | abi.FI_RECV)
        except FabricError:
            self.failed = True
        self.running = True
        self.advance()

    def pause(self) -> None:
        self.running = False

    def in_flight(self) -> bool:
        if self.chunks and not self.transfers.vc.ended:
            # A rank that is leaving asks this without polling.
            for rail in self.rails:
                rail.transport.collect_outside_poll()
        return self.chunks > 0 and not self.transfers.vc.ended

    def copied(self) -> int:
        return -1 if self.failed else self.landed

    def notify(self, callback: Callable[[], None]) -> bool:
        self.on_end = callback
        return True

    def confirm_move(self) -> None:
        """Tell the sender, once no chunk is in flight, that its old memory is out of use."""
        self.moving = True
        self.advance()

    def advance(self) -> None:
        """Request as many chunks as there is room for, and call ``on_end`` when finished."""
        transfers = self.transfers
        if self.moving and not self.chunks:
            self.moving = False
            transfers.send_control(MOVED, self.handle, transfers.sources[self.handle][0], 0, 0)
        width = transfers.stripes.width() if len(self.rails) > 1 else 1
        while self.running and not (self.failed or self.moving or transfers.vc.broken):
            rail, nbytes = self.rails[0], self.nbytes - self.requested
            if nbytes == 0 or self.chunks >= CHUNKS_IN_FLIGHT * width:
                break
            if self.requested - self.landed >= BYTES_IN_FLIGHT * width:
                break
            if len(self.rails) > 1 and self.eager_chunk is None:
                rail, nbytes, queued = transfers.stripes.next_stripe(self.nbytes, nbytes)
                if self.chunks and queued >= BYTES_IN_FLIGHT:
                    break  # other messages fill it, and a later choice will be a better one
            nbytes = min(nbytes, transfers.endpoint.chunk_size)
            if not (transfers.reads or rail.tagged_slots.take(self)):
                break
            eager, self.eager_chunk = self.eager_chunk, None
            if eager is not None:
                self._request(rail, 0, eager[1], eager[2])
            elif transfers.reads:
                self._request(rail, self.requested, nbytes, None)
            else:
                offset, tag = self.requested, random_bits(transfers.tag_bits)
                self._request(rail, offset, nbytes, tag)
                handle = self.handle | rail.number << RAIL_SHIFT
                transfers.send_control(FETCH, handle, offset, nbytes, tag)
        if (self.failed or self.landed == self.nbytes) and self.on_end is not None:
            callback, self.on_end = self.on_end, None
            callback()

    def _request(self, rail: OfiRail, offset: int, nbytes: int, tag: int | None) -> None:
        transfers, endpoint, memory = self.transfers, rail.endpoint, self.memories[rail.number]
        if len(self.rails) > 1:
            transfers.stripes.on_requested(rail.number, nbytes)
        self.requested += nbytes
        self.chunks += 1
        chunk = (endpoint.fid, memory.address + offset, nbytes, memory.descriptor)
        if tag is None:
            _, key, base = transfers.sources[self.handle | rail.number << RAIL_SHIFT]
            start = partial(endpoint.calls["fi_read"], *chunk, rail.vc.address, base + offset, key)
        else:
            start = partial(endpoint.calls["fi_trecv"], *chunk, abi.FI_ADDR_UNSPEC, tag, 0)
        transfer = MemoryOperation(start, partial(self._on_landed, rail, nbytes), memory)
        transfer.completes_outside_poll, transfer.awaits_peer = True, tag is not None
        rail.transport.submit(rail.vc, transfer)

    def _on_landed(self, rail: OfiRail, nbytes: int, failure: str | None) -> None:
        self.chunks -= 1
        self.landed += nbytes
        self.failed |= failure is not None
        if len(self.rails) > 1:
            self.transfers.stripes.on_landed(rail.number, nbytes, failure)
        if not self.transfers.reads:
            rail.tagged_slots.release()
        self.advance()
        if self.transfers.incoming.get(self.handle) is not self:
            self._close_memory()

    def _close_memory(self) -> None:
        if self.memories and not self.chunks:
            _close(self.memories)
            self.memories = []

    def release(self) -> None:
        self.running, self.on_end = False, None
        if self.transfers.incoming.pop(self.handle, None) is self:
            self.transfers.striped -= len(self.rails) > 1
        self._close_memory()
