"""Large messages: copied from the sender's buffer into the receiver's, a few chunks at a time.

With RMA, the sender registers its buffer and the receiver reads it. Without RMA, the receiver posts
a tagged receive for each chunk and requests it. The core's FIN ends the transfer in both cases. A
buffer can be replaced only when the provider has finished with it, which may need a poll by the
peer.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import RegisteredMemory, random_bits
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import MessageConnection, MessageTransport
from aiompi.transports.ofi.operations import ControlMessage, MemoryOperation
from aiompi.transports.table import DirectCopy

LAST_HANDLE = 65535
CHUNKS_IN_FLIGHT = 4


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


class LargeMessages:
    """The large messages of one vc, in both directions. They use RMA if ``reads`` is true."""

    def __init__(
        self,
        transport: MessageTransport,
        vc: MessageConnection,
        reads: bool,
        tagged_slots: TaggedReceiveSlots,
    ) -> None:
        self.tagged_slots = tagged_slots
        self.transport = transport
        self.endpoint = transport.endpoint
        self.vc = vc
        self.reads = reads
        self.outgoing: dict[int, OutgoingCopy] = {}
        self.incoming: dict[int, IncomingCopy] = {}
        self.free_handles: list[int] = []
        self.versions = itertools.count(1)
        self.sources: dict[int, tuple[int, int, int]] = {}
        """The version, key and base of each buffer that the peer offers, by handle."""

    def send_control(self, control: ControlMessage, *numbers: int) -> None:
        """Send a control message to the peer's `on_control`."""
        self.transport.send_control(self.vc, control.pack(*numbers))

    def offer(self, source: Span) -> DirectCopy | None:
        """The sending end, if there is a handle for it and its memory can be registered."""
        if len(self.outgoing) == LAST_HANDLE:
            return None
        copy = OutgoingCopy(self, self.free_handles.pop() if self.free_handles else 0)
        try:
            copy.switch_to(source, 0)
        except FabricError:
            copy.release()
            return None
        return copy

    def accept(self, handle: int, nbytes: int) -> DirectCopy | None:
        """The receiving end."""
        if self.reads and handle not in self.sources:
            return None
        copy = self.incoming[handle] = IncomingCopy(self, handle, nbytes)
        return copy

    def on_control(self, control: int, handle: int, second: int, third: int, fourth: int) -> None:
        """Handle a control message about one of the transfers."""
        if control == ControlMessage.SOURCE:
            self.sources[handle] = (second, third, fourth)
            if handle in self.incoming:
                self.incoming[handle].confirm_move()
            elif second:
                self.send_control(ControlMessage.MOVED, handle, second)
        elif copy := self.outgoing.get(handle):
            if control == ControlMessage.MOVED:
                copy.on_moved(second)
            else:
                copy.on_fetch(second, third, fourth)


class OutgoingCopy(DirectCopy):
    """The sending end. Each replacement of the buffer has a new version; the first is 0."""

    def __init__(self, transfers: LargeMessages, handle: int) -> None:
        self.transfers = transfers
        self.handle = handle or len(transfers.outgoing) + 1
        transfers.outgoing[self.handle] = self
        self.memories: dict[int, RegisteredMemory] = {}
        self.version = 0
        self.sending: Counter[int] = Counter()
        self.paused = False

    def switch_to(self, span: Span, version: int) -> None:
        """Serve the receiver from ``span``. Raises `FabricError`."""
        transfers = self.transfers
        memory = RegisteredMemory(
            transfers.endpoint,
            span,
            abi.FI_REMOTE_READ if transfers.reads else abi.FI_SEND,
        )
        self.memories[version] = memory
        self.version, self.paused = version, False
        if transfers.reads:
            transfers.send_control(
                ControlMessage.SOURCE, self.handle, version, memory.key, memory.base
            )
        else:
            self._close_unused()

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

    def on_fetch(self, offset: int, nbytes: int, tag: int) -> None:
        """The receiver waits for a chunk."""
        transfers, memory = self.transfers, self.memories[self.version]
        if self.paused or offset + nbytes > memory.view.nbytes:
            return
        chunk = (memory.address + offset, nbytes, memory.descriptor)
        send = transfers.endpoint.calls["fi_tsend"]
        start = partial(send, transfers.endpoint.fid, *chunk, transfers.vc.address, tag)
        self.sending[self.version] += 1
        transfers.transport.submit(
            transfers.vc, MemoryOperation(start, partial(self._on_sent, self.version), memory)
        )

    def _on_sent(self, version: int, failure: str | None) -> None:
        self.sending[version] -= 1
        self._close_unused()
        if failure is not None:
            self.transfers.transport.on_failure(self.transfers.vc, failure)

    def _close_unused(self) -> None:
        for version in list(self.memories):
            if version != self.version and not self.sending[version]:
                self.memories.pop(version).close()

    def release(self) -> None:
        if self.transfers.outgoing.get(self.handle) is self:
            del self.transfers.outgoing[self.handle]
            self.transfers.free_handles.append(self.handle)
        self.version, self.paused = -1, True
        self._close_unused()


class IncomingCopy(DirectCopy):
    """The receiving end. Each completed chunk starts the next, so it needs no `step`."""

    def __init__(self, transfers: LargeMessages, handle: int, nbytes: int) -> None:
        self.transfers = transfers
        self.handle = handle
        self.nbytes = nbytes
        self.memory: RegisteredMemory | None = None
        self.requested = self.landed = self.chunks = 0
        self.running = self.failed = self.moving = False
        self.on_end: Callable[[], None] | None = None

    def aim(self, span: Span) -> None:
        self._close_memory()  # the core has waited until nothing is in flight
        try:
            self.memory = RegisteredMemory(self.transfers.endpoint, span, abi.FI_READ | abi.FI_RECV)
        except FabricError:
            self.failed = True
        self.running = True
        self.advance()

    def pause(self) -> None:
        self.running = False

    def in_flight(self) -> bool:
        if self.chunks and not self.transfers.vc.ended:
            # A rank that is leaving asks this without polling.
            self.transfers.transport.collect_outside_poll()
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
            transfers.send_control(
                ControlMessage.MOVED, self.handle, transfers.sources[self.handle][0]
            )
        while self.running and not (self.failed or self.moving or transfers.vc.broken):
            nbytes = min(transfers.endpoint.chunk_size, self.nbytes - self.requested)
            if nbytes == 0 or self.chunks == CHUNKS_IN_FLIGHT:
                break
            if not (transfers.reads or transfers.tagged_slots.take(self)):
                break
            self._request(self.requested, nbytes)
        if (self.failed or self.landed == self.nbytes) and self.on_end is not None:
            callback, self.on_end = self.on_end, None
            callback()

    def _request(self, offset: int, nbytes: int) -> None:
        transfers, endpoint, memory = (
            self.transfers,
            self.transfers.endpoint,
            self.memory,
        )
        assert memory is not None
        self.requested += nbytes
        self.chunks += 1
        chunk = (endpoint.fid, memory.address + offset, nbytes, memory.descriptor)
        if transfers.reads:
            _, key, base = transfers.sources[self.handle]
            tag = None
            start = partial(
                endpoint.calls["fi_read"], *chunk, transfers.vc.address, base + offset, key
            )
        else:
            tag = random_bits(min(endpoint.tag_bits, 63))
            start = partial(endpoint.calls["fi_trecv"], *chunk, abi.FI_ADDR_UNSPEC, tag, 0)
        transfer = MemoryOperation(start, partial(self._on_landed, nbytes), memory)
        transfer.completes_outside_poll, transfer.awaits_peer = True, tag is not None
        transfers.transport.submit(transfers.vc, transfer)
        if tag is not None:
            transfers.send_control(ControlMessage.FETCH, self.handle, offset, nbytes, tag)

    def _on_landed(self, nbytes: int, failure: str | None) -> None:
        self.chunks -= 1
        self.landed += nbytes
        self.failed |= failure is not None
        if not self.transfers.reads:
            self.transfers.tagged_slots.release()
        self.advance()
        if self.transfers.incoming.get(self.handle) is not self:
            self._close_memory()

    def _close_memory(self) -> None:
        if self.memory is not None and not self.chunks:
            self.memory.close()
            self.memory = None

    def release(self) -> None:
        self.running, self.on_end = False, None
        self.transfers.incoming.pop(self.handle, None)
        self._close_memory()
