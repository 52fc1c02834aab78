"""The rendezvous protocol: the envelope goes first, and the payload when the receiver asks for it.

It carries large messages, and small ones for which the sender has no credit. A ``token`` in each
frame names the message. A small synchronous message is EAGER, and uses only FIN and CANCEL.

============  ========  ======================================================================
frame         from      meaning
============  ========  ======================================================================
RTS           sender    Ready to send: the envelope, and perhaps a handle for a direct copy.
EARLY_DATA    sender    The payload's start, sent unasked. It is dropped if no receive waits.
CTS           receiver  Clear to send DATA frames. The value is 0 if EARLY_DATA was dropped.
DATA          sender    The next slice of the payload. The send ends with the last one.
SHARE         receiver  A large direct copy has begun, so copy slices too. If the value is 1,
                        it is slow and has not begun: decline it, if it is not too late.
FIN           receiver  The direct copy is over, or the payload is not wanted. The send ends.
CANCEL        sender    Drop this synchronous message, if no receive has matched it.
CANCEL_REPLY  receiver  The value is 1 if the message was dropped, and 0 if it was matched.
============  ========  ======================================================================

So a message takes RTS, CTS and DATA frames; or RTS, a direct copy between the two buffers, and
FIN. If a direct copy fails, the receiver sends CTS instead. On a transport with long frames, such
as TCP, EARLY_DATA uses the time in which the sender would only wait for the CTS.

Frames need both ranks to poll. So they replace a slow direct copy only if the receiver keeps
polling, and the sender soon declines the copy, which the receiver sees as a failure. The progress
thread, which may have to wait for the GIL, does neither.

A small message that is slow to pack, such as a column of a matrix, takes an EAGER_RTS and DATA
frames with no answer. So the receiver unpacks one part while the sender packs the next.
"""

from collections import deque
from functools import partial
from typing import Any

from aiompi.core.credits import FREE_RTS, MESSAGE_OVERHEAD
from aiompi.core.message import Inbound, IncomingMessage
from aiompi.core.operation import ErrorFactory, Operation, revoked_error
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED
from aiompi.core.send import Send, wait_for_device
from aiompi.core.wire import (
    CANCEL_REPLY,
    COLLECTIVE,
    COPIED,
    CTS,
    DATA,
    EAGER_RTS,
    EARLY_DATA,
    FIN,
    NOT_NEEDED,
    PAID_RTS,
    REVOKED,
    RMA,
    RTS,
    SHARE,
    SMALL,
    SYNCHRONOUS,
    FrameWriter,
)
from aiompi.datatypes.buffers import NOTHING, piece_of
from aiompi.datatypes.device import StagedBuffer
from aiompi.datatypes.elements import OBJECT
from aiompi.errors import ErrorClass, MPIError
from aiompi.leaf import lock
from aiompi.leaf.memory import Span
from aiompi.serialization.framing import collector_for
from aiompi.transports.table import WHOLE_FRAME, DirectCopy

SHARED_COPY_SIZE = 64 * 1024
"""A shorter direct copy is over before the sender could help with it."""
SHARE_DELAY = 100e-6
"""Time for the RTS of a peer that has called ``Irecv``, and calls ``Isend`` next. A peer that has
begun to copy is waiting already, and will send no RTS."""
DECLINE_TIME, DECLINE_TIME_PER_BYTE = 15e-6, 50e-12
"""How long a receiver waits for the sender to decline. It is a fraction of a slow copy's time."""
EAGER_PARTS = 4
"""The DATA frames after an EAGER_RTS. Each but the last holds a multiple of 64 bytes."""
EARLY_SIZE = 63 * 1024
"""It is delivered in one piece, and fits in one packet on loopback."""


class RendezvousSender:
    """The sender's side, for one peer. A payload within ``small_limit`` always goes in frames."""

    def __init__(self, writer: FrameWriter, small_limit: int) -> None:
        self.writer = writer
        self.small_limit = small_limit
        self.unanswered: dict[int, Send] = {}
        """By token: the sends that wait for a CTS or a FIN, or after their CTS for a GPU."""
        self.streaming: deque[Send] = deque()
        """The sends that have had a CTS. They send their DATA frames one after the other."""
        self.early: Send | None = None
        """The one unanswered send whose EARLY_DATA has left."""
        self.retrying = False
        """True if the transport had no room for the last DATA frame."""
        self.free_rts = self.free_collective_rts = FREE_RTS
        """How many more RTS frames may be sent without credit."""

    def has_free_rts(self, flags: int) -> bool:
        """True if an RTS with these flags needs no credit."""
        return (self.free_collective_rts if flags & COLLECTIVE else self.free_rts) > 0

    def _add_free_rts(self, flags: int, count: int) -> None:
        if flags & COLLECTIVE:
            self.free_collective_rts += count
        else:
            self.free_rts += count

    def put_rts(self, send: Send, paid: bool) -> bool:
        """Send the RTS, whose address is in the header. False if the transport has no room."""
        writer, payload, flags = self.writer, send.payload, send.flags
        if payload.size <= self.small_limit:
            flags |= 0 if flags & SYNCHRONOUS else SMALL
        elif send.copy is None and payload.nbytes == payload.size:
            assert writer.link.vc is not None
            if not (send.prefers_frames and writer.transport.shares_memory):
                send.copy = writer.transport.offer_copy(writer.link.vc, payload)
        handle = 0 if send.copy is None else send.copy.handle
        writer.header.set_kind(PAID_RTS if paid else RTS, payload.layout, flags, handle, send.rank)
        writer.header.set_size(payload.size, send.token, payload.element)
        if not writer.put(NOTHING, 0, None):
            return False
        if not (paid or flags & RMA):
            send.free_rts = True
            self._add_free_rts(flags, -1)
        self.unanswered[send.token] = send
        idle = not (writer.blocked or self.streaming) and self.early is None
        if idle and handle == 0 and payload.size > self.small_limit and self._has_long_frames(send):
            nbytes = min(payload.size, EARLY_SIZE)
            writer.header.set_kind(EARLY_DATA, 0, 0, 0, 0)
            writer.header.set_size(nbytes, send.token, 0)
            if writer.put(payload, nbytes, send):
                counters = writer.counters_for(flags)
                counters.data_buffers += 1
                self.early = send
        return True

    def _has_long_frames(self, send: Send) -> bool:
        contiguous = send.payload.nbytes == send.payload.size
        return contiguous and self.writer.transport.max_payload > WHOLE_FRAME

    def on_reply(self, kind: int, token: int, value: int) -> None:
        """Handle a CTS, SHARE, FIN or CANCEL_REPLY frame."""
        send = self.unanswered.get(token)
        if send is None:
            return
        if kind == SHARE:
            if value and send.copy is not None and lock.mode() != lock.BACKGROUND:
                send.copy.decline()
                return
            peer: Any = self.writer.link
            start = self.writer.engine.now()
            if peer.has_posted_receive(send.context):
                start += SHARE_DELAY
            self.writer.engine.add_job(partial(self._share_copy_from, start, send))
            return
        if kind == CANCEL_REPLY and not value:
            send.complete_from_copy()
            return
        del self.unanswered[token]
        if send.free_rts:
            self._add_free_rts(send.flags, 1)
        if self.early is send:
            self.early = None
            if kind == CTS and value:
                send.position = min(send.payload.size, EARLY_SIZE)
        if kind == CTS:
            send.release_direct_copy()
            if send.position < send.payload.size:
                self.streaming.append(send)
            elif self.writer.partial_owner is not send:
                send.end(None)
        elif kind == CANCEL_REPLY:
            send.on_dropped()
        elif value == REVOKED:
            send.abort(revoked_error(send))
        else:
            if value != NOT_NEEDED and send.is_active():
                self._count_direct_copy(send)
            send.abort(None)

    def flush_data(self) -> None:
        """Send DATA frames, up to about a slice."""
        room = self.writer.slice_size
        while self.streaming and not self.writer.blocked and room > 0:
            room -= self._put_data(self.streaming[0])

    def _put_data(self, send: Send) -> int:
        writer = self.writer
        most = writer.transport.max_payload
        if not self._has_long_frames(send):
            most = min(most, writer.slice_size)
        if writer.transport.shares_memory and most == WHOLE_FRAME:
            most -= 1024  # so that the frames, with their headers, fill the ring
        if send.prefers_frames and send.payload.size <= self.small_limit:
            most = min(most, -(-send.payload.size // (64 * EAGER_PARTS)) * 64)
        piece = send.payload.piece(send.position, most)
        if piece.nbytes == 0:  # it is still on a GPU, so let the sends behind it go first
            self.unanswered[send.token], send.free_rts = self.streaming.popleft(), False
            wait_for_device(send, send.position, partial(self._resume_data, send.token))
            return 0
        writer.header.set_kind(DATA, 0, 0, 0, 0)
        writer.header.set_size(piece.nbytes, send.token, 0)
        taken = writer.put(piece, piece.nbytes, send)
        counters = writer.counters_for(send.flags)
        if writer.blocked and not self.retrying:
            counters.buffer_retries += 1
        self.retrying = not taken
        if not taken:
            return 0
        counters.data_buffers += 1
        send.position += piece.nbytes
        if send.position == send.payload.size:
            self.streaming.popleft()
            if writer.partial is None:
                send.end(None)
        return piece.nbytes

    def _resume_data(self, token: int) -> int:
        """A job: go on with a send that has waited for a GPU, as if its CTS came now."""
        peer: Any = self.writer.link
        self.on_reply(CTS, token, 0)
        peer.send_queue.flush()
        return FINISHED_JOB

    def _share_copy_from(self, start: float, send: Send) -> int:
        """A job: `_share_copy`, but before the time ``start`` only if the receiver has begun."""
        engine, copy = self.writer.engine, send.copy
        untouched = copy is not None and not copy.has_begun()
        early = untouched and engine.clock is None and not engine.jobs and engine.now() < start
        return IDLE if early else self._share_copy(send)

    def _share_copy(self, send: Send) -> int:
        """A job: help the receiver with the direct copy."""
        copy = send.copy
        # A rank that has copies of its own to do would only delay its peer.
        if copy is None or not send.is_active() or self.writer.engine.jobs:
            return FINISHED_JOB
        if copy.step():
            return WORKED
        if copy.copied() == send.payload.size:
            self._count_direct_copy(send)
            copy.pause()  # it lets go of the payload now, and is released when the FIN arrives
            send.end(None)
        return FINISHED_JOB

    def _count_direct_copy(self, send: Send) -> None:
        counters = self.writer.counters_for(send.flags)
        counters.single_copy_sends += 1
        counters.single_copy_bytes += send.payload.size


class RendezvousReceiver:
    """The receiver's side, for one peer."""

    def __init__(self, inbound: Inbound) -> None:
        self.inbound = inbound
        self.messages: dict[int, RendezvousMessage] = {}
        """By token: the messages whose payload, or a part of it, is still at the peer."""

    def on_rts(self, message: "RendezvousMessage") -> bool:
        """Take a decoded RTS. False if its token is in use."""
        if self.messages.setdefault(message.token, message) is not message:
            return False
        message.arrive(self.inbound, NOTHING, 0)
        message.table = self.messages
        message.copy = message.old_target = message.releasing = None
        message.received = message.to_move = message.moved = 0
        message.starved = message.dropped_early = False
        if message.kind == PAID_RTS:
            message.kind, message.charge = RTS, MESSAGE_OVERHEAD
        elif message.kind == EAGER_RTS:
            message.charge = message.size + MESSAGE_OVERHEAD
        return True

    def expecting(self, token: int, nbytes: int) -> "RendezvousMessage | None":
        """The message that a DATA frame belongs to, or None if no such frame was asked for."""
        message = self.messages.get(token)
        if message is not None and message.target is None and message.kind == EAGER_RTS:
            message.pull(None)
        if message is None or message.target is None or nbytes > message.size - message.received:
            return None
        return message

    def on_early_data(self, token: int, payload: Span, offset: int, nbytes: int) -> None:
        """Take an EARLY_DATA frame if its message has been pulled."""
        message = self.expecting(token, nbytes)
        if message is not None:
            message.write(payload, offset, nbytes)
        elif token in self.messages:
            message = self.messages[token]
            message.dropped_early = True

    def in_transfer(self) -> list["RendezvousMessage"]:
        """The messages whose payload has been asked for, and is on its way."""
        return [message for message in self.messages.values() if message.target is not None]

    def fail(self, error_for: ErrorFactory) -> None:
        """Give up on every payload that is still at the peer."""
        lost = list(self.messages.values())
        self.messages.clear()
        for message in lost:
            message.lose(error_for)


class RendezvousMessage(IncomingMessage):
    """A message whose RTS has arrived.

    If its receive is cancelled, the rest of the payload goes to private memory, and a job moves
    the part that had arrived. The sender takes no part in that.
    """

    table: dict[int, "RendezvousMessage"]
    """The ``messages`` of its `RendezvousReceiver`."""
    copy: DirectCopy | None
    received: int
    """How many bytes of the payload have arrived."""
    dropped_early: bool
    """True if its EARLY_DATA came before it was pulled."""
    starved: bool
    """True while it waits for room in the budget."""
    releasing: Operation | None
    """The cancelled receive whose buffer, ``old_target``, is still in use."""
    old_target: Span | None
    to_move: int
    """How many bytes had arrived in ``old_target``, or -1 while that is not known."""
    moved: int

    def pull(self, buffer: Span | None) -> None:
        self.borrowed = buffer is not None
        if buffer is None:
            buffer = Span.__new__(Span)
            try:
                buffer.allocate(self.size)
            except MemoryError:
                self.drop()
                if self.loss is None:
                    self.loss = partial(_no_room, self.source, self.tag, self.size)
                return
        self.target = buffer
        if self.size == 0:
            self._reply(FIN, NOT_NEEDED)
            self.table.pop(self.token, None)
            self.whole = True
        elif self.loss is None and self.kind != EAGER_RTS:
            self._start_transfer(buffer)

    def _start_transfer(self, target: Span) -> None:
        writer = self.inbound.writer
        vc = writer.link.vc
        if self.handle and vc is not None and target.nbytes >= self.size:  # contiguous
            self.copy = writer.transport.accept_copy(vc, self.handle, self.size)
        if self.copy is None:
            self._reply(CTS, not self.dropped_early)
        elif self._is_shared() and self._prefers_frames(self.copy):
            self.copy.aim(target)
            writer.engine.add_job(self._time_polls)
        else:
            self._aim(target)
            writer.engine.add_job(self._copy_slice)

    def _prefers_frames(self, copy: DirectCopy) -> bool:
        slow, on_arrival = copy.is_slow(), copy.start_timer()
        receive: Any = self.receiver
        if on_arrival is not None and receive is not None:
            receive.watch(on_arrival)
        return slow

    def _aim(self, target: Span) -> None:
        assert self.copy is not None
        self.copy.aim(target)
        if self._is_shared() and not self.copy.is_exchange():
            self._reply(SHARE, 0)

    def _is_shared(self) -> bool:
        """Whether the sender can usefully work on the transfer too."""
        writer = self.inbound.writer
        shared = writer.transport.shares_memory and not writer.engine.oversubscribed
        return shared and self.size >= SHARED_COPY_SIZE

    def _time_polls(self) -> int:
        """A job: note the time of this poll, for the next."""
        engine = self.inbound.writer.engine
        engine.add_job(partial(self._ask_for_frames, engine.now()))
        return FINISHED_JOB

    def _ask_for_frames(self, last_poll: float) -> int:
        """A job: ask the sender to decline the copy, unless this rank polls only now and then."""
        if self.copy is not None:
            engine = self.inbound.writer.engine
            now, delay = engine.now(), DECLINE_TIME + self.size * DECLINE_TIME_PER_BYTE
            polls = engine.wanted is not None or now - last_poll < delay
            asks = polls and engine.clock is None and lock.mode() != lock.BACKGROUND
            if asks or not self.copy.is_exchange():
                self._reply(SHARE, asks)
            engine.add_job(partial(self._copy_slice_from, now + delay if asks else now))
        return FINISHED_JOB

    def _copy_slice_from(self, start: float) -> int:
        """A job: `_copy_slice`, but not before the time ``start`` unless the sender has acted."""
        untouched = self.copy is not None and self.copy.copied() == 0
        early = untouched and self.inbound.writer.engine.now() < start
        return IDLE if early else self._copy_slice()

    def _reply(self, kind: int, value: int) -> None:
        writer = self.inbound.writer
        writer.send_control(kind, self.token, value, writer.counters_for(self.flags))

    def on_unexpected(self) -> None:
        if self.flags & SMALL and not self.use_budget():
            self.starved = True
            self.inbound.budget.starved[self] = None

    def use_budget(self) -> bool:
        """Pull it if it still waits for a receive. False if the budget has no room for it yet."""
        cost = self.size + MESSAGE_OVERHEAD - self.charge
        if self.waiting and self.target is None and self.loss is None:
            if cost > self.inbound.budget.free:
                return False
            self.inbound.budget.free -= cost
            self.charge += cost
            self.pull(None)
        return True

    def refund(self) -> None:
        if self.starved:
            self.starved = False
            self.inbound.budget.starved.pop(self, None)
        IncomingMessage.refund(self)

    def drop(self, revoked: bool = False) -> None:
        IncomingMessage.drop(self)
        if not self.whole and self.target is None and self.loss is None and self.kind != EAGER_RTS:
            self.table.pop(self.token, None)
            self._reply(FIN, REVOKED if revoked else NOT_NEEDED)

    def write(self, payload: Span, offset: int, nbytes: int) -> None:
        """Copy the next ``nbytes`` of the payload to ``target``."""
        is_long = self.received == 0 and self.size > self.inbound.writer.slice_size
        if is_long and self.element == OBJECT and not self.borrowed:
            self._collect_parts(payload.view(offset, nbytes))
        assert self.target is not None
        self.target.write(self.received, payload, offset, nbytes)
        self.on_data(nbytes)

    def _collect_parts(self, start: memoryview) -> None:
        """Have an object's parts arrive in place. A collective needs the whole, to relay it."""
        if not self.flags & (COLLECTIVE | RMA) and self.old_target is None:
            collector = collector_for(start, self.size)
            if collector is not None:
                self.target = collector

    def on_data(self, nbytes: int) -> None:
        """The next ``nbytes`` of the payload are in ``target``."""
        self.received += nbytes
        if self.received == self.size:
            self.table.pop(self.token, None)
            self._check_whole()

    def _check_whole(self) -> None:
        if self.received == self.size and self.old_target is None and not self.whole:
            self.whole = True
            self._tell_receiver()

    def _tell_receiver(self) -> None:
        receiver = self.receiver  # compiled code keeps a local alive, but not a field
        if receiver is not None:
            receiver.advance()

    def _copy_slice(self) -> int:
        """A job: do our part of the direct copy, and end it."""
        copy = self.copy
        if copy is None:
            return FINISHED_JOB
        worked = copy.step()
        copied = copy.copied()
        if copied < 0:
            copy.pause()
            if copy.in_flight():
                return IDLE
        elif copied < self.size:
            if worked:
                return WORKED
            return FINISHED_JOB if copy.notify(self._resume_copy) else IDLE
        self._end_copy(max(copied, 0))
        self._reply(CTS if copied < 0 else FIN, COPIED)
        return FINISHED_JOB

    def _resume_copy(self) -> None:
        self.inbound.writer.engine.add_job(self._copy_slice)

    def _end_copy(self, copied: int) -> None:
        assert self.copy is not None
        self.copy.release()
        self.copy = None
        if self.to_move < 0:
            self.to_move = copied
        self.on_data(copied)

    def has_written(self) -> bool:
        return self.borrowed and (self.received > 0 or self.copy is not None)

    def release_buffer(self, receive: Operation) -> None:
        self.releasing = receive
        self.old_target = self.target
        self.target = Span()
        self.target.allocate(self.size)
        self.borrowed = self.whole = False
        self.moved = 0
        self.to_move = self.received
        if self.copy is not None:
            self.copy.pause()
            self.to_move = -1  # the sender may be in the middle of a slice
        if self._move_slice() != FINISHED_JOB:
            self.inbound.writer.engine.add_job(self._move_slice)

    def _move_slice(self) -> int:
        """A job: copy a slice from ``old_target`` to ``target``."""
        assert self.target is not None
        assert self.old_target is not None
        assert self.releasing is not None
        if self.to_move < 0:
            assert self.copy is not None
            if self.copy.in_flight():
                return IDLE
            self.to_move = max(0, self.copy.copied())
            self._aim(self.target)
        nbytes = min(self.inbound.writer.slice_size, self.to_move - self.moved)
        old: Any = self.old_target
        staged = isinstance(old, StagedBuffer)
        piece = old.piece(self.moved, nbytes) if staged else piece_of(old, self.moved, nbytes)
        self.target.write(self.moved, piece, 0, piece.nbytes)
        self.moved += piece.nbytes
        if self.moved < self.to_move:
            return WORKED if piece.nbytes else IDLE
        receive = self.releasing
        self.old_target = self.releasing = None
        receive.finish(None)
        self._check_whole()
        return FINISHED_JOB

    def lose(self, error_for: ErrorFactory) -> None:
        """The sender is gone. The message is lost, unless its direct copy had finished."""
        if self.copy is not None:
            self._end_copy(self.size if self.copy.copied() == self.size else 0)
        if self.received < self.size or self.target is None:
            self.loss = error_for
            self._tell_receiver()


def _no_room(source: int, tag: int, size: int, operation: Operation) -> BaseException:
    return MPIError(
        f"{operation.describe()}: the message from rank {source} with tag {tag} has {size} bytes, "
        "which this rank can't allocate; it was dropped",
        ErrorClass.NO_MEM,
    )
