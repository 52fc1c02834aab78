"""Large messages, straight from the sender's buffer into the receiver's, a few chunks at a time.

With RMA the sender registers its buffer and the receiver reads it. Without, the receiver posts a
tagged receive for each chunk and asks for it. The core's acknowledgement ends both. Memory may be
turned from only when the provider has finished with it, which can take a turn of the peer's loop.
"""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable
from functools import partial

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Memory, unguessable
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.messages import Channel, MessageTransport
from aiompi.transports.ofi.notes import Note
from aiompi.transports.ofi.work import Transfer
from aiompi.transports.table import DirectCopy

LAST_HANDLE = 65535
CHUNKS_IN_FLIGHT = 4


class Allowance:
    """The endpoint's room for tagged receives.

    One that the provider refused would hold up the sends behind it, and if both ends did that,
    neither's receives would ever complete.
    """

    def __init__(self, slots: int) -> None:
        self.free = max(1, slots)
        self.waiting: OrderedDict[Incoming, None] = OrderedDict()

    def take(self, copy: "Incoming") -> bool:
        """Take a slot. After False, ``copy`` is advanced when there is one."""
        if self.free:
            self.free -= 1
            return True
        self.waiting[copy] = None
        return False

    def give_back(self) -> None:
        """Pass a slot to the copy that has waited longest."""
        self.free += 1
        while self.free and self.waiting:
            self.waiting.popitem(last=False)[0].advance()


class Copies:
    """The copies of one vc, in both directions. They go by RMA if ``reads``."""

    def __init__(
        self, transport: MessageTransport, vc: Channel, reads: bool, allowance: Allowance
    ) -> None:
        self.allowance = allowance
        self.transport = transport
        self.endpoint = transport.endpoint
        self.vc = vc
        self.reads = reads
        self.outgoing: dict[int, Outgoing] = {}
        self.incoming: dict[int, Incoming] = {}
        self.free_handles: list[int] = []
        self.versions = itertools.count(1)
        self.sources: dict[int, tuple[int, int, int]] = {}
        """Version, key and base of what the peer offers. A reused handle replaces its entry."""

    def tell(self, note: Note, *numbers: int) -> None:
        """Send a note to the peer's `on_note`."""
        self.transport.send_note(self.vc, note.pack(*numbers))

    def offer(self, source: Span) -> DirectCopy | None:
        """The sending end, if there is a handle for it and its memory can be registered."""
        if len(self.outgoing) == LAST_HANDLE:
            return None
        copy = Outgoing(self, self.free_handles.pop() if self.free_handles else 0)
        try:
            copy.turn_to(source, 0)
        except FabricError:
            copy.release()
            return None
        return copy

    def accept(self, handle: int, nbytes: int) -> DirectCopy | None:
        """The receiving end."""
        if self.reads and handle not in self.sources:
            return None
        copy = self.incoming[handle] = Incoming(self, handle, nbytes)
        return copy

    def on_note(self, note: int, handle: int, second: int, third: int, fourth: int) -> None:
        """Take a note about one of the copies."""
        if note == Note.SOURCE:
            self.sources[handle] = (second, third, fourth)
            if handle in self.incoming:
                self.incoming[handle].confirm_move()
            elif second:
                self.tell(Note.MOVED, handle, second)
        elif copy := self.outgoing.get(handle):
            if note == Note.MOVED:
                copy.on_moved(second)
            else:
                copy.on_fetch(second, third, fourth)


class Outgoing(DirectCopy):
    """The sending end. Version 0 is the memory that it began with."""

    def __init__(self, copies: Copies, handle: int) -> None:
        self.copies = copies
        self.handle = handle or len(copies.outgoing) + 1
        copies.outgoing[self.handle] = self
        self.memories: dict[int, Memory] = {}
        self.version = 0
        self.sending: Counter[int] = Counter()
        self.paused = False

    def turn_to(self, span: Span, version: int) -> None:
        """Serve the receiver from ``span``. Raises `FabricError`."""
        copies = self.copies
        memory = Memory(copies.endpoint, span, abi.FI_REMOTE_READ if copies.reads else abi.FI_SEND)
        self.memories[version] = memory
        self.version, self.paused = version, False
        if copies.reads:
            copies.tell(Note.SOURCE, self.handle, version, memory.key, memory.base)
        else:
            self._close_unused()

    def aim(self, span: Span) -> None:
        try:
            self.turn_to(span, next(self.copies.versions))
        except FabricError as error:
            self.copies.transport.on_failure(self.copies.vc, str(error))

    def pause(self) -> None:
        self.paused = True

    def in_flight(self) -> bool:
        # The core pauses a sender only when the peer has stopped reading, or the endpoint closes.
        return len(self.memories) > 1 and not (self.paused or self.copies.vc.ended)

    def on_moved(self, version: int) -> None:
        """The receiver reads nothing older than ``version``."""
        if version == self.version:
            self._close_unused()

    def on_fetch(self, offset: int, nbytes: int, tag: int) -> None:
        """The receiver waits for a chunk."""
        copies, memory = self.copies, self.memories[self.version]
        if self.paused or offset + nbytes > memory.view.nbytes:
            return
        chunk = (memory.address + offset, nbytes, memory.descriptor)
        send = copies.endpoint.calls["fi_tsend"]
        start = partial(send, copies.endpoint.fid, *chunk, copies.vc.address, tag)
        self.sending[self.version] += 1
        copies.transport.submit(
            copies.vc, Transfer(start, partial(self._on_sent, self.version), memory)
        )

    def _on_sent(self, version: int, failure: str | None) -> None:
        self.sending[version] -= 1
        self._close_unused()
        if failure is not None:
            self.copies.transport.on_failure(self.copies.vc, failure)

    def _close_unused(self) -> None:
        for version in list(self.memories):
            if version != self.version and not self.sending[version]:
                self.memories.pop(version).close()

    def release(self) -> None:
        if self.copies.outgoing.get(self.handle) is self:
            del self.copies.outgoing[self.handle]
            self.copies.free_handles.append(self.handle)
        self.version, self.paused = -1, True
        self._close_unused()


class Incoming(DirectCopy):
    """The receiving end. Each chunk that lands starts the next, so it needs no `step`."""

    def __init__(self, copies: Copies, handle: int, nbytes: int) -> None:
        self.copies = copies
        self.handle = handle
        self.nbytes = nbytes
        self.memory: Memory | None = None
        self.requested = self.landed = self.chunks = 0
        self.running = self.failed = self.moving = False
        self.on_end: Callable[[], None] | None = None

    def aim(self, span: Span) -> None:
        self._close_memory()  # the core has waited until nothing is in flight
        try:
            self.memory = Memory(self.copies.endpoint, span, abi.FI_READ | abi.FI_RECV)
        except FabricError:
            self.failed = True
        self.running = True
        self.advance()

    def pause(self) -> None:
        self.running = False

    def in_flight(self) -> bool:
        if self.chunks and not self.copies.vc.ended:
            self.copies.transport.collect_quietly()  # a rank that is leaving asks without polling
        return self.chunks > 0 and not self.copies.vc.ended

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
        """Ask for the chunks that there is room for, and tell of the end."""
        copies = self.copies
        if self.moving and not self.chunks:
            self.moving = False
            copies.tell(Note.MOVED, self.handle, copies.sources[self.handle][0])
        while self.running and not (self.failed or self.moving or copies.vc.broken):
            nbytes = min(copies.endpoint.chunk_size, self.nbytes - self.requested)
            if nbytes == 0 or self.chunks == CHUNKS_IN_FLIGHT:
                break
            if not (copies.reads or copies.allowance.take(self)):
                break
            self._request(self.requested, nbytes)
        if (self.failed or self.landed == self.nbytes) and self.on_end is not None:
            callback, self.on_end = self.on_end, None
            callback()

    def _request(self, offset: int, nbytes: int) -> None:
        copies, endpoint, memory = self.copies, self.copies.endpoint, self.memory
        assert memory is not None
        self.requested += nbytes
        self.chunks += 1
        chunk = (endpoint.fid, memory.address + offset, nbytes, memory.descriptor)
        if copies.reads:
            _, key, base = copies.sources[self.handle]
            tag = None
            start = partial(
                endpoint.calls["fi_read"], *chunk, copies.vc.address, base + offset, key
            )
        else:
            tag = unguessable(min(endpoint.tag_bits, 63))
            start = partial(endpoint.calls["fi_trecv"], *chunk, abi.FI_ADDR_UNSPEC, tag, 0)
        transfer = Transfer(start, partial(self._on_landed, nbytes), memory)
        transfer.anytime, transfer.awaits_peer = True, tag is not None
        copies.transport.submit(copies.vc, transfer)
        if tag is not None:
            copies.tell(Note.FETCH, self.handle, offset, nbytes, tag)

    def _on_landed(self, nbytes: int, failure: str | None) -> None:
        self.chunks -= 1
        self.landed += nbytes
        self.failed |= failure is not None
        if not self.copies.reads:
            self.copies.allowance.give_back()
        self.advance()
        if self.copies.incoming.get(self.handle) is not self:
            self._close_memory()

    def _close_memory(self) -> None:
        if self.memory is not None and not self.chunks:
            self.memory.close()
            self.memory = None

    def release(self) -> None:
        self.running, self.on_end = False, None
        self.copies.incoming.pop(self.handle, None)
        self._close_memory()
