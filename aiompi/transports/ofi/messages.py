"""Frames as active messages: everything that the transport does for each one.

A message is the receiver's ticket, a stamp, and a body. The ticket is random and goes only to a
peer that has proved the job's secret. The stamp holds the source, a sequence number and the kind;
it travels as immediate data where the provider has room. Where it does not, the ticket is inverted
to say so, since some providers flag immediate data on every receive. A frame too long for one
message goes as PARTs and a last FRAME. An empty poll is one call into libfabric, and so is a tiny
frame.
"""

import ctypes
from collections import deque
from typing import Any

from aiompi.leaf.memory import Span
from aiompi.transports.ofi import abi
from aiompi.transports.ofi.endpoint import Endpoint, address_of, unguessable
from aiompi.transports.ofi.library import FabricError
from aiompi.transports.ofi.work import CONTEXT_SIZE, Parcel, ReceivePool, Transfer, Work
from aiompi.transports.table import (
    HEADER_SIZE,
    POLL_CONTROL,
    WHOLE_FRAME,
    Connection,
    Link,
    Transport,
)

FRAME, PART, NOTE = 0, 1, 2
SEQUENCE_SHIFT, SOURCE_SHIFT = 2, 32
KIND_MASK, SEQUENCE_MASK = 3, (1 << 30) - 1
BATCH = 32
MOST_PARCELS = 32
"""A vc with this many messages on their way takes no further frame."""
SPARE_PARCELS = 128

NO_ROOM, ERROR_WAITS = -abi.FI_EAGAIN, -abi.FI_EAVAIL
RELEASED = abi.FI_MULTI_RECV
ENTRY_SIZE = ctypes.sizeof(abi.fi_cq_data_entry)


def precedes(first: int, second: int) -> bool:
    """Whether one sequence number comes before another, though they wrap."""
    return 0 < (second - first) & SEQUENCE_MASK <= SEQUENCE_MASK >> 1


class Channel(Connection):
    """A vc. ``number`` and ``ticket`` are what its peer's messages must carry."""

    def __init__(self, link: Link, number: int) -> None:
        Connection.__init__(self, link)
        self.number = number
        self.ticket = unguessable(63)
        self.their_number = self.their_ticket = self.next_out = self.next_in = 0
        self.address = self.message_size = self.inject_size = self.parcels = self.assembled = 0
        self.immediate = self.blocked = self.broken = self.ended = False
        self.posted = 0
        self.endpoint_name = b""
        """Set for as long as ``address`` is in the address vector."""
        self.inject: Any = None
        self.inject_arguments: tuple[Any, ...] = ()
        self.deferred: deque[Work] = deque()
        self.early: dict[int, tuple[int, Span]] = {}
        self.assembly: Span | None = None


class MessageTransport(Transport):
    """A subclass makes and ends the vcs, and gives meaning to notes."""

    def on_note(self, vc: Any, note: bytes) -> None:
        """Take what the peer gave to `send_note`."""

    def on_room(self, vc: Any) -> None:
        """Nothing is deferred for ``vc`` any more."""

    def on_failure(self, vc: Any, reason: str) -> None:
        """A message for ``vc`` was lost. This may be called from outside a poll."""

    def on_stall(self, vc: Any) -> None:
        """The provider has no room for ``vc``. This may be called from outside a poll."""

    def on_loss(self) -> None:
        """A message was lost, and the provider does not say whose."""

    def wake(self) -> None:
        """Have the rank poll soon."""

    def poll_control(self) -> bool:
        """Do the work that ``POLL_CONTROL`` names."""
        return False

    def start(self, endpoint: Endpoint, pool: ReceivePool) -> None:
        """Begin to use ``endpoint``."""
        self.endpoint = endpoint
        self.pool = pool
        self.arrivals, self.arrivals_address = pool.span, pool.memory.address
        self.first_context, self.buffer_count = pool.first_context, pool.count
        self.buffer_size, self.multiple = pool.size, pool.multiple
        self.channels: dict[int, Channel] = {}
        self.pending: dict[int, tuple[Any, Channel]] = {}
        self.stalled: dict[Channel, None] = {}
        self.postponed: deque[tuple[int, int, int, int, int, str | None]] = deque()
        self.spare_parcels: list[Parcel] = []
        self.collecting = False
        self.asleep = False
        """Set by whoever must be told to `wake`, once something is posted."""
        self.active = False
        """Set by traffic, for whoever wants to know how long there has been none."""
        self.header = Span(bytearray(HEADER_SIZE))
        self.staging = Span(bytearray(endpoint.message_size))
        self.entries = Span(bytearray(BATCH * ENTRY_SIZE))
        self.variables = Span(bytearray(16))
        """The length and the stamp of an injection, where its prebuilt arguments read them."""
        self.read_queue = abi.function(endpoint.queue, "fi_cq_read", checked=False)
        arguments = (endpoint.queue, address_of(self.entries), BATCH)
        self.read_arguments = tuple(map(abi.argument, arguments))
        self._repost()

    def stop(self) -> None:
        """Let go of the memory that the endpoint used, now that it is closed."""
        self.channels, self.pending, self.stalled, self.spare_parcels = {}, {}, {}, []
        self.postponed.clear()
        self.arrivals.release()
        self.pool.memory.view.release()

    def direct(self, vc: Channel, name: bytes, message_size: int, immediate: bool) -> None:
        """Prepare ``vc`` to send to the endpoint ``name``. Raises `FabricError`."""
        endpoint = self.endpoint
        vc.address = endpoint.insert(name)
        vc.endpoint_name = name
        vc.message_size = min(message_size, endpoint.message_size)
        vc.inject_size = min(vc.message_size, endpoint.capabilities.inject_size)
        vc.immediate = immediate
        call = "fi_injectdata" if immediate else "fi_inject"
        vc.inject = abi.function(endpoint.fid, call, checked=False)
        words = self.variables.view(0, 16)
        variables = [ctypes.c_uint64.from_buffer(words, 0)]
        if immediate:
            variables.append(ctypes.c_uint64.from_buffer(words, 8))
        fixed = list(map(abi.argument, (endpoint.fid, address_of(self.staging), vc.address)))
        vc.inject_arguments = (fixed[0], fixed[1], *variables, fixed[2])

    def release_address(self, vc: Channel) -> None:
        """Let the provider forget the peer, if ``vc`` has ended and nothing is posted for it."""
        if vc.ended and vc.endpoint_name and not vc.posted:
            name, vc.endpoint_name = vc.endpoint_name, b""
            self.endpoint.remove(name)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, Channel)
        return self._send_frame(vc, header, payload, offset, nbytes)

    def _send_frame(
        self, vc: Channel, header: Span, payload: Span, offset: int, nbytes: int
    ) -> bool:
        if vc.broken or vc.parcels >= MOST_PARCELS or vc.deferred:
            vc.blocked = True
            return False
        room = vc.message_size - (8 if vc.immediate else 16)
        lead = HEADER_SIZE
        while lead + nbytes > room:
            self._emit(vc, PART, header, lead, payload, offset, room - lead)
            offset += room - lead
            nbytes -= room - lead
            lead = 0
        self._emit(vc, FRAME, header, lead, payload, offset, nbytes)
        return True

    def send_note(self, vc: Channel, note: bytes) -> None:
        """Send a few bytes to the peer's `on_note`, in order with frames. It is never refused."""
        if not vc.broken:
            self._emit(vc, NOTE, self.header, 0, Span(note), 0, len(note))

    def _emit(
        self, vc: Channel, kind: int, header: Span, lead: int, body: Span, offset: int, nbytes: int
    ) -> None:
        stamp = vc.their_number << SOURCE_SHIFT | vc.next_out << SEQUENCE_SHIFT | kind
        self._stir()
        vc.next_out = (vc.next_out + 1) & SEQUENCE_MASK
        start = 8 if vc.immediate else 16
        ticket = vc.their_ticket if vc.immediate else ~vc.their_ticket
        total = start + lead + nbytes
        if total <= vc.inject_size and not vc.deferred:
            message = self.staging
            message.set_word(0, ticket)
            message.set_word(8, stamp)
            message.write(start, header, 0, lead)
            message.write(start + lead, body, offset, nbytes)
            self.variables.set_word(0, total)
            self.variables.set_word(8, stamp)
            if vc.inject(*vc.inject_arguments) == 0:
                return
        try:
            parcel = self.spare_parcels.pop() if self.spare_parcels else Parcel(self.endpoint)
        except FabricError as error:
            self.on_failure(vc, str(error))
            return
        message = parcel.span
        message.set_word(0, ticket)
        message.set_word(8, stamp)
        message.write(start, header, 0, lead)
        message.write(start + lead, body, offset, nbytes)
        parcel.nbytes, parcel.address = total, vc.address
        parcel.immediate = stamp if vc.immediate else None
        vc.parcels += 1
        self.submit(vc, parcel)

    def submit(self, vc: Channel, work: Any) -> None:
        """Post ``work``, now or when there is room, after all that is deferred for ``vc``."""
        self._stir()
        if vc.deferred:
            vc.deferred.append(work)
        elif not self._post(vc, work):
            vc.deferred.append(work)
            self.stalled[vc] = None
            self.on_stall(vc)

    def _stir(self) -> None:
        # A post may need polls, and it voids what fi_trywait promised.
        self.active = True
        if self.asleep:
            self.asleep = False
            self.wake()

    def _post(self, vc: Channel, work: Any) -> bool:
        code = work.post()
        if code == NO_ROOM:
            return False
        self.pending[work.context] = (work, vc)
        vc.posted += 1
        if code != 0:
            self.postponed.append((work.context, 0, 0, 0, 0, self.endpoint.explain(code)))
        return True

    def poll(self, what: int) -> bool:
        worked = self.collect()
        if what & POLL_CONTROL and self.poll_control():
            worked = True
        if self.stalled and self._retry():
            worked = True
        return worked

    def _retry(self) -> bool:
        worked = False
        for vc in list(self.stalled):
            while vc.deferred and self._post(vc, vc.deferred[0]):
                vc.deferred.popleft()
                worked = True
            if not vc.deferred and vc in self.stalled:
                del self.stalled[vc]
                self.on_room(vc)
                self._unblock(vc)
        return worked

    def _unblock(self, vc: Channel) -> None:
        if vc.blocked and vc.parcels <= MOST_PARCELS // 2 and not (vc.deferred or vc.broken):
            vc.blocked = False
            vc.link.writable()

    def collect(self) -> bool:
        """Deal with a batch of completions, and say whether there were any."""
        if self.starved:
            self._repost()
        if self.postponed:
            for _ in range(len(self.postponed)):
                context, flags, nbytes, address, data, failure = self.postponed.popleft()
                self._complete(context, flags, nbytes, address, data, failure)
            return True
        return self._read_batch(False)

    def collect_quietly(self) -> None:
        """Make progress outside a poll. What could call a link is kept for the next one."""
        if not self.collecting and self._read_batch(True):
            self._stir()

    def _read_batch(self, quietly: bool) -> bool:
        count = self.read_queue(*self.read_arguments)
        if count in (NO_ROOM, 0):
            return False
        if count == ERROR_WAITS:
            error, failure = self.endpoint.read_error()
            self._postpone(error.op_context, error.flags & RELEASED, 0, 0, 0, failure)
            return True
        if count < 0:
            self.endpoint.library.check("fi_cq_read", count)
        entries = self.entries
        self.collecting = self.active = True
        try:
            for index in range(count):
                at = index * ENTRY_SIZE
                context, flags = entries.word(at), entries.word(at + 8)
                nbytes, address = entries.word(at + 16), entries.word(at + 24)
                if quietly:
                    self._postpone(context, flags, nbytes, address, entries.word(at + 32), None)
                else:
                    self._complete(context, flags, nbytes, address, entries.word(at + 32), None)
        finally:
            self.collecting = False
        return True

    def _postpone(
        self, context: int, flags: int, nbytes: int, address: int, data: int, failure: str | None
    ) -> None:
        found = self.pending.get(context)
        if found is not None and isinstance(found[0], Transfer) and found[0].anytime:
            self._finish(context, failure)
        else:
            self.postponed.append((context, flags, nbytes, address, data, failure))

    def _complete(
        self, context: int, flags: int, nbytes: int, address: int, data: int, failure: str | None
    ) -> None:
        index = (context - self.first_context) // CONTEXT_SIZE
        if not 0 <= index < self.buffer_count:
            self._finish(context, failure)
            return
        if failure is not None:
            self.on_loss()
        elif flags != RELEASED and nbytes >= 16:  # with that flag alone, the rest means nothing
            start = address - self.arrivals_address if self.multiple else index * self.buffer_size
            self._arrive(start, nbytes, data)
        if flags & RELEASED or not self.multiple:
            self.pool.unposted.append(index)
            self._repost()

    def _repost(self) -> None:
        self.pool.post()
        self.starved = bool(self.pool.unposted)

    def _finish(self, context: int, failure: str | None) -> None:
        found = self.pending.pop(context, None)
        if found is None:
            self.on_loss()  # only an injection that failed has an entry and no context
            return
        work, vc = found
        vc.posted -= 1
        if vc.ended:
            self.release_address(vc)
        if isinstance(work, Transfer):
            work.let_go()
            work.finish(failure)
            return
        if len(self.spare_parcels) < SPARE_PARCELS:
            self.spare_parcels.append(work)
        else:
            work.memory.close()
        vc.parcels -= 1
        if failure is None:
            self._unblock(vc)
        else:
            self.on_failure(vc, failure)

    def _arrive(self, start: int, nbytes: int, stamp: int) -> None:
        arrivals, prefix = self.arrivals, 8
        ticket = arrivals.word(start)
        if ticket < 0:
            ticket, stamp, prefix = ~ticket, arrivals.word(start + 8), 16
        vc = self.channels.get(stamp >> SOURCE_SHIFT)
        if vc is None or vc.ticket != ticket:
            return
        sequence = stamp >> SEQUENCE_SHIFT & SEQUENCE_MASK
        if sequence != vc.next_in:
            body = Span(arrivals.read(start + prefix, nbytes - prefix))
            vc.early[sequence] = (stamp & KIND_MASK, body)
            return
        self._take(vc, stamp & KIND_MASK, arrivals, start + prefix, nbytes - prefix)
        while vc.early and vc.next_in in vc.early:
            kind, body = vc.early.pop(vc.next_in)
            self._take(vc, kind, body, 0, body.nbytes)

    def _take(self, vc: Channel, kind: int, body: Span, start: int, nbytes: int) -> None:
        vc.next_in = (vc.next_in + 1) & SEQUENCE_MASK
        if kind == NOTE:
            self.on_note(vc, body.read(start, nbytes))
            return
        if kind == PART or vc.assembled:
            if vc.assembly is None:
                vc.assembly = Span(bytearray(HEADER_SIZE + WHOLE_FRAME))
            vc.assembly.write(vc.assembled, body, start, nbytes)
            vc.assembled += nbytes
            if kind == PART:
                return
            body, start, nbytes, vc.assembled = vc.assembly, 0, vc.assembled, 0
        self.header.write(0, body, start, HEADER_SIZE)
        vc.link.deliver(self.header, body, start + HEADER_SIZE, nbytes - HEADER_SIZE)
