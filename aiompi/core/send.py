"""The sending half of the protocol: one `Outbox` a peer, and the `Send`s that pass through it.

A small message that has credit leaves as one EAGER frame. Any other leaves as an OFFER, and its
payload waits for the receiver: to PULL it in DATA frames, or to copy it directly. Envelopes keep
their order. Control frames go before envelopes, and envelopes before DATA. Once its envelope has
left, a message is delivered even if its send is cancelled; only MPI's ``Cancel`` of a synchronous
send asks the receiver to drop it. An OFFER for which the receiver has no room waits in the
`Backlog`, and so does every later message of its context.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi.core.backlog import Backlog
from aiompi.core.credits import FREE_OFFERS, MESSAGE_OVERHEAD
from aiompi.core.operation import Operation
from aiompi.core.progress import FINISHED_JOB, IDLE, WORKED, ProgressEngine
from aiompi.core.wire import (
    BACKLOG,
    CANCEL,
    CLOSE,
    COLLECTIVE,
    DATA,
    EAGER,
    LAST_TOKEN,
    NOTICE,
    PAID_OFFER,
    RMA,
    RTS,
    SMALL,
    SYNCHRONOUS,
    HeaderWriter,
)
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import PeerLeftError
from aiompi.leaf.memory import Span
from aiompi.transports.table import HEADER_SIZE, Connection, DirectCopy, Link, Transport

FRAMES_PER_FLUSH = 256
Refusal = Callable[[Operation], BaseException]
"""Makes the error for an operation that names a peer that is gone."""


class Send(Operation):
    """One message on its way out. ``live`` says that the outbox still has work to do for it."""

    outbox: "Outbox"
    payload: Buffer
    context: int
    flags: int
    detail: int
    count: int
    token: int
    position: int
    live: bool
    left: bool
    delivered: bool
    retried: bool
    prompt: bool
    """Whether it was over before any queue had held it."""
    prefers_frames: bool
    """Whether frames are better for it than a direct copy between neighbours."""
    free_offer: bool
    """Whether its OFFER counts against `FREE_OFFERS`."""
    buffered: bool
    """Whether its caller is told that it is complete while the outbox still has it."""
    withdrawing: bool
    """Whether a CANCEL has been sent for it."""
    consumed: bool
    copy: DirectCopy | None
    detachment: "PayloadCopy | None"

    def prepare(self, context: int, payload: Buffer, flags: int) -> None:
        """Say what to send. A collective then changes ``detail`` and ``count``."""
        self.context = context
        self.payload = payload
        self.nbytes = payload.size
        self.flags = flags
        self.detail = payload.shape
        self.count = self.token = self.position = 0
        self.live = self.left = self.delivered = self.retried = False
        self.prompt = self.prefers_frames = False
        self.free_offer = self.buffered = self.withdrawing = self.consumed = False
        self.copy = self.detachment = None

    def arguments(self) -> str:
        return f"dest={self.source}, tag={self.tag}"

    def end(self, error: BaseException | None) -> None:
        """The outbox needs the payload no more."""
        self.live = False
        self.delivered = self.left and error is None
        self.payload = NOTHING
        if self.detachment is not None and not self.detachment.done:
            self.detachment.finish(error)
        if not self.done:
            self.finish(error)

    def settle(self) -> bool:
        """`ready` and `check`, for the send's only holder. After True it may be used again."""
        if not self.engine.finish_inline(self):
            return False
        if self.prompt and self.error is None:
            self.outbox.spare_send = self
        else:
            self.check(None)
        return True

    def withdraw(self) -> None:
        if isinstance(self.error, PeerLeftError) and not self.consumed:
            self.cancelled, self.error = True, None  # undelivered, and nobody has been told so
        elif not self.left:
            Operation.withdraw(self)
        elif not self.flags & SYNCHRONOUS:
            self.complete_from_copy()
        elif not (self.done or self.cancelled):  # it may not complete unless it has been matched
            self.withdrawing = True
            self.outbox.send_control(CANCEL, self.token, 0, None)

    def consume(self) -> None:
        self.consumed = True

    def complete_from_copy(self) -> None:
        """Complete as a buffered send does, since MPI wants the wait after a Cancel to return."""
        if self.done or self.cancelled:
            return
        self.buffered = True
        detachment = self.detach()
        if detachment.done:
            self._complete()
        else:
            detachment.watch(self._complete)

    def _complete(self) -> None:
        if not self.done:
            self.finish(None if self.detachment is None else self.detachment.error)

    def release(self) -> None:
        if not self.left:
            self.outbox.forget(self, None)
        elif self.detach().done:
            self.finish(None)

    def detach(self) -> Operation:
        """Go on from a private copy. The answer is done when the caller's memory is free."""
        if self.detachment is None:
            self.detachment = PayloadCopy(self.engine, self.name, self.rank, self.source, self.tag)
            self.detachment.begin(self)
        return self.detachment

    def child_finished(self, child: Operation) -> None:
        if self.cancelled and not self.done:
            self.finish(None)

    def share_copy(self) -> int:
        """A job: help the receiver with the direct copy."""
        copy = self.copy
        # A rank that has copying of its own to do would only make its peer wait for that.
        if copy is None or not self.live or self.engine.jobs:
            return FINISHED_JOB
        if copy.step():
            return WORKED
        if copy.copied() == self.payload.size:
            self.outbox.count_single_copy(self)
            self.end(None)  # the slot stays ours until the receiver says TAKEN
        return FINISHED_JOB


class PayloadCopy(Operation):
    """The copying of a send's payload, in slices, while the transfer goes on."""

    def begin(self, send: Send) -> None:
        """Start, and finish at once if there is little or nothing to copy."""
        self.send = send
        self.private = Buffer()
        self.position = 0
        if not (send.live and send.payload.borrowed):
            self.finish(send.error)
            return
        self.private.allocate(send.payload.size)
        self.private.cover(self.private, 0, send.payload.size, send.payload.element)
        self.private.layout = send.payload.layout
        if self.step() != FINISHED_JOB:
            self.parent = send
            self.engine.add_job(self.step)

    def arguments(self) -> str:
        return self.send.arguments()

    def release(self) -> None:
        self.send.cancel()

    def withdraw(self) -> None:
        if not self.send.left:
            Operation.withdraw(self)

    def step(self) -> int:
        """A job: copy a slice, then turn the transfer to the copy."""
        send, private = self.send, self.private
        if self.done:
            self.private = NOTHING
            return FINISHED_JOB
        self.position = max(self.position, send.position)
        if self.position < private.size:
            piece = send.payload.piece(self.position, send.outbox.slice_size)
            private.write(self.position, piece, 0, piece.nbytes)
            self.position += piece.nbytes
            if self.position < private.size:
                return WORKED
        if send.payload is not private:
            self.original = send.payload  # the receiver may be reading it still
            send.payload = private
            send.outbox.own_unfinished(send)
            if send.copy is not None:
                send.copy.aim(private)
        if send.copy is not None and send.copy.in_flight():
            return IDLE
        self.private = self.original = NOTHING
        self.finish(None)
        return FINISHED_JOB


class Outbox(Link):
    """Everything that waits to go to one peer."""

    transport: Transport
    counters: list[Counters]

    def __init__(self, engine: ProgressEngine, slice_size: int, eager_limit: int) -> None:
        self.engine = engine
        self.slice_size = slice_size
        self.small_limit = self.eager_limit = eager_limit
        self.vc: Connection | None = None
        self.header = HeaderWriter()
        self.credit = 0
        self.next_token = 0
        self.control: deque[tuple[int, int, int, int, int, Counters | None]] = deque()
        """Kind, token, value, context, tag, and the counters that count the frame."""
        self.envelopes: deque[Send] = deque()
        self.streams: deque[Send] = deque()
        self.offered: dict[int, Send] = {}
        self.free_offers = self.free_collective_offers = FREE_OFFERS
        """How many more OFFERs may leave without credit."""
        self.backlog: Backlog | None = None
        # A frame that the transport took in part: header, payload, and the send that it ends.
        self.unfinished: tuple[Span, Span, Send | None] | None = None
        self.blocked = True
        self.flush_due = False
        self.farewell_due = self.said_farewell = False
        self.farewell_value = 0
        self.gone_error: Refusal | None = None
        self.spare_send: Send | None = None

    def connect(self) -> None:
        """Begin to open the vc, or set ``refusal``."""

    def counters_for(self, flags: int) -> Counters:
        """The counters of a message with these flags."""
        return self.counters[1 if flags & COLLECTIVE else 2 if flags & RMA else 0]

    def new_send(self) -> Send:
        """A send to set up and prepare."""
        send, self.spare_send = self.spare_send, None
        return Send.__new__(Send) if send is None else send

    def submit(self, send: Send) -> None:
        """Send a message, now if possible."""
        send.outbox = self
        if self.vc is None and self.gone_error is None:
            self.connect()
        if self.gone_error is not None:
            send.end(self.gone_error(send))
            return
        send.live = True
        if self.blocked or self.envelopes or not self._put_envelope(send):
            self.envelopes.append(send)
        send.prompt = send.done
        self.engine.wake()

    def send_now(
        self,
        context: int,
        tag: int,
        source: int,
        flags: int,
        payload: Buffer,
        detail: int,
        count: int,
    ) -> bool:
        """Send a message that can leave at once as one frame, and so needs no `Send`.

        After False the caller must `submit` the same message, of which a part may have left.
        """
        size, vc = payload.size, self.vc
        if self.blocked or self.envelopes or self.gone_error is not None or vc is None:
            return False
        if payload.nbytes != size or not self._is_eager(size, flags) or self.engine.tracer:
            return False
        if self.backlog is not None:
            return False
        self.header.address(context, tag, detail, count)
        self.header.start(EAGER, payload.layout, flags, 0, source)
        self.header.measure(size, 0, payload.element)
        if not self.transport.send(vc, self.header, payload, 0, size):
            return False
        self._account(flags, size, True)
        self.engine.wake()
        return True

    def send_control(self, kind: int, token: int, value: int, counters: Counters | None) -> None:
        """Send a frame without payload, ahead of all waiting messages."""
        if self.control or not self._put_signal(kind, token, value, 0, 0, counters):
            self.control.append((kind, token, value, 0, 0, counters))
            self._put_control()
        self.engine.wake()

    def signal(self, signal: int, context: int, value: int) -> None:
        """As `send_control`, for a BACKLOG frame."""
        self.control.append((BACKLOG, signal, 0, context, value, None))
        self._put_control()
        self.engine.wake()

    def opened(self) -> None:
        self.eager_limit = min(self.small_limit, self.transport.max_payload)
        self.writable()

    def writable(self) -> None:
        self.blocked = False
        self.flush()

    def flush(self) -> None:
        """Send what is waiting, up to about a slice; a job sends the rest."""
        if self._flush_some():
            self.flush_soon()

    def flush_soon(self) -> None:
        """Have a job `flush`."""
        if not self.flush_due:
            self.flush_due = True
            self.engine.add_job(self._flush_job)

    def _flush_job(self) -> int:
        self.flush_due = self._flush_some()
        return WORKED if self.flush_due else FINISHED_JOB

    def _flush_some(self) -> bool:
        if self.unfinished is not None and not self.blocked:
            self._put_unfinished()
        self._put_control()
        for _ in range(FRAMES_PER_FLUSH):
            if self.blocked or not self.envelopes:
                break
            send = self.envelopes.popleft()
            if send.live and not self._put_envelope(send):
                self.envelopes.appendleft(send)
        if self.farewell_due and not self.envelopes:
            self.farewell_due, self.said_farewell = False, True
            self.send_control(CLOSE, 0, self.farewell_value, None)
        room = self.slice_size
        while self.streams and not self.blocked and room > 0:
            room -= self._put_data(self.streams[0])
        more = self.backlog is not None and self._flush_backlog()
        return not self.blocked and (more or bool(self.envelopes or self.streams))

    def _flush_backlog(self) -> bool:
        for _ in range(FRAMES_PER_FLUSH):
            backlog = self.backlog
            if self.blocked or backlog is None or not backlog.step():
                return False
        return True

    def _put(self, payload: Span, nbytes: int, ends: Send | None) -> bool:
        """Give the transport a frame with our header. True means that it will go out."""
        vc = self.vc
        assert vc is not None
        if self.transport.send(vc, self.header, payload, 0, nbytes):
            return True
        self.blocked = True
        if vc.partly_sent:
            part = Span()
            part.narrow(payload, 0, nbytes)
            self.unfinished = (Span(self.header.read(0, HEADER_SIZE)), part, ends)
        return vc.partly_sent

    def _put_unfinished(self) -> None:
        assert self.vc is not None
        assert self.unfinished is not None
        header, payload, send = self.unfinished
        if not self.transport.send(self.vc, header, payload, 0, payload.nbytes):
            self.blocked = True
            return
        self.unfinished = None
        if send is not None and send.live and send.position == send.payload.size:
            send.end(None)

    def own_unfinished(self, send: Send) -> None:
        """Copy the rest of a frame of ``send``, which is about to lose its payload."""
        if self.unfinished is not None and self.unfinished[2] is send:
            header, payload, _ = self.unfinished
            self.unfinished = (header, Span(payload.read(0, payload.nbytes)), send)

    def _put_control(self) -> None:
        while self.control:
            kind, token, value, context, tag, counters = self.control[0]
            if not self._put_signal(kind, token, value, context, tag, counters):
                break
            self.control.popleft()

    def _put_signal(
        self, kind: int, token: int, value: int, context: int, tag: int, counters: Counters | None
    ) -> bool:
        if self.blocked or self.unfinished is not None:
            return False
        self.header.start(kind, 0, 0, 0, 0)
        self.header.address(context, tag, 0, 0)
        self.header.measure(value, token, 0)
        left = self._put(NOTHING, 0, None)
        if left and counters is not None:
            counters.headers += 1
        return left

    def _put_envelope(self, send: Send) -> bool:
        """Send it, or move it to the backlog. False means that the transport has no room."""
        eager = send.flags & NOTICE != 0 or self._is_eager(send.payload.size, send.flags)
        if (eager and self.backlog is None) or not self._must_wait(send):
            return self._write_envelope(send, eager)
        if self.backlog is None:
            self.backlog = Backlog(self)
        self.backlog.add(send)
        return True

    def _must_wait(self, send: Send) -> bool:
        if send.flags & (NOTICE | RMA):  # a window's origin bounds its own requests
            return False
        behind = self.backlog is not None and send.context in self.backlog.queues
        return behind or not self.can_offer(send.flags)

    def can_offer(self, flags: int) -> bool:
        """Whether the receiver has room for one more envelope with these flags."""
        return self.credit >= MESSAGE_OVERHEAD or self._has_free_offer(flags)

    def _has_free_offer(self, flags: int) -> bool:
        return (self.free_collective_offers if flags & COLLECTIVE else self.free_offers) > 0

    def _add_free_offers(self, flags: int, count: int) -> None:
        if flags & COLLECTIVE:
            self.free_collective_offers += count
        else:
            self.free_offers += count

    def put_from_backlog(self, send: Send, overtakes: bool) -> bool:
        """Send an envelope, whatever the credit. False means that the transport has no room."""
        eager = not overtakes and self._is_eager(send.payload.size, send.flags)
        if not self.blocked and self._write_envelope(send, eager):
            return True
        self._drop_copy(send)
        return False

    def _write_envelope(self, send: Send, eager: bool) -> bool:
        payload, flags = send.payload, send.flags
        size = payload.size
        self.header.address(send.context, send.tag, send.detail, send.count)
        if eager:
            self.header.start(EAGER, payload.layout, flags, 0, send.rank)
            send.token = self.next_token  # by which a trace joins the send to its receive
            self.next_token = (self.next_token + 1) & LAST_TOKEN
            self.header.measure(size, send.token, payload.element)
            left = self._put(
                payload if payload.nbytes == size else payload.piece(0, size), size, send
            )
        else:
            left = self._put_offer(send)
        if self.blocked and not send.retried:
            send.retried = True
            counters = self.counters_for(flags)
            counters.header_retries += 1
        if not left:
            return False
        send.left = True
        self._account(flags, size, eager)
        if eager:
            send.position = size
            if self.unfinished is None:
                send.end(None)
        return True

    def _is_eager(self, size: int, flags: int) -> bool:
        affordable = size + MESSAGE_OVERHEAD <= self.credit
        return size <= self.eager_limit and affordable and not flags & SYNCHRONOUS

    def _account(self, flags: int, size: int, eager: bool) -> None:
        """An envelope has left."""
        counters = self.counters_for(flags)
        counters.headers += 1
        if eager and size:
            counters.data_buffers += 1
        if not flags & NOTICE:
            counters.sends += 1
            counters.bytes += size
            if eager:
                self.credit -= size + MESSAGE_OVERHEAD

    def _put_offer(self, send: Send) -> bool:
        payload, flags = send.payload, send.flags
        if payload.size <= self.small_limit:
            flags |= 0 if flags & SYNCHRONOUS else SMALL
        elif send.copy is None and payload.nbytes == payload.size:
            assert self.vc is not None
            if not (send.prefers_frames and self.transport.shares_memory):
                send.copy = self.transport.offer_copy(self.vc, payload)
        while self.next_token in self.offered:
            self.next_token = (self.next_token + 1) & LAST_TOKEN
        send.token = self.next_token
        handle = 0 if send.copy is None else send.copy.handle
        paid = self.credit >= MESSAGE_OVERHEAD and not (flags & RMA or self._has_free_offer(flags))
        self.header.start(PAID_OFFER if paid else RTS, payload.layout, flags, handle, send.rank)
        self.header.measure(payload.size, send.token, payload.element)
        if not self._put(NOTHING, 0, None):
            return False
        if paid:
            self.credit -= MESSAGE_OVERHEAD
        elif not flags & RMA:
            send.free_offer = True
            self._add_free_offers(flags, -1)
        self.offered[send.token] = send
        self.next_token = (self.next_token + 1) & LAST_TOKEN
        return True

    def _put_data(self, send: Send) -> int:
        piece = send.payload.piece(send.position, min(self.slice_size, self.transport.max_payload))
        self.header.start(DATA, 0, 0, 0, 0)
        self.header.measure(piece.nbytes, send.token, 0)
        left = self._put(piece, piece.nbytes, send)
        counters = self.counters_for(send.flags)
        if self.blocked and not send.retried:
            counters.buffer_retries += 1
        send.retried = not left
        if not left:
            return 0
        counters.data_buffers += 1
        send.position += piece.nbytes
        if send.position == send.payload.size:
            self.streams.popleft()
            if self.unfinished is None:
                send.end(None)
        return piece.nbytes

    def take_offered(self, token: int) -> Send | None:
        """The send whose OFFER the receiver has answered."""
        send = self.offered.pop(token, None)
        if send is not None and send.free_offer:
            self._add_free_offers(send.flags, 1)
            if self.backlog is not None:
                self.flush_soon()
        return send

    def on_credit(self, amount: int) -> None:
        """The receiver has room for more."""
        self.credit += amount
        if self.backlog is not None:
            self.flush_soon()

    def on_pull(self, token: int) -> None:
        """The receiver wants the payload in frames."""
        send = self.take_offered(token)
        if send is not None:
            self._drop_copy(send)
            send.retried = False
            self.streams.append(send)
            self.flush()

    def on_share(self, token: int) -> None:
        """The receiver has begun a direct copy."""
        if token in self.offered:
            self.engine.add_job(self.offered[token].share_copy)

    def on_taken(self, token: int, copied: bool) -> None:
        """The receiver has the payload, or does not want it."""
        send = self.take_offered(token)
        if send is not None:
            if copied and send.live:
                self.count_single_copy(send)
            self.forget(send, None)

    def on_cancel_reply(self, token: int, dropped: bool) -> None:
        """The receiver has answered a CANCEL."""
        send = self.take_offered(token) if dropped else self.offered.get(token)
        if send is not None and dropped:
            send.left = False
            send.cancelled = True
            self.forget(send, None)
        elif send is not None:
            send.complete_from_copy()

    def count_single_copy(self, send: Send) -> None:
        """Count a send whose payload went without frames."""
        counters = self.counters_for(send.flags)
        counters.single_copy_sends += 1
        counters.single_copy_bytes += send.payload.size

    def _drop_copy(self, send: Send) -> None:
        if send.copy is not None:
            send.copy.release()
            send.copy = None

    def forget(self, send: Send, error: BaseException | None) -> None:
        """End a send that the receiver is not copying from. A queue skips it later."""
        self._drop_copy(send)
        self.own_unfinished(send)
        if self.backlog is not None:
            self.backlog.remove(send)
        if send.live:
            send.end(error)

    def live_sends(self) -> list[Any]:
        """The sends that are not yet out of this process, cancelled ones too."""
        last = [self.unfinished[2]] if self.unfinished is not None else []
        waiting = () if self.backlog is None else self.backlog.entries
        queued = [*self.offered.values(), *self.streams, *last, *waiting, *self.envelopes]
        return [send for send in dict.fromkeys(queued) if send is not None and send.live]

    def is_flushed(self) -> bool:
        """Whether nothing is left to send."""
        waiting = self.control or self.unfinished is not None or self.farewell_due
        if waiting or self.backlog is not None:
            return False
        send: Send
        for send in self.offered.values():  # there may be very many, and the first mostly decides
            if send.live:
                return False
        return not self.live_sends()

    def refuse(self, refusal: Refusal) -> None:
        """Fail every send, now and from now on, because the peer will take no more."""
        self.gone_error = refusal
        sends = self.live_sends()
        self.backlog = None
        self.offered.clear()
        self.streams.clear()
        self.envelopes.clear()
        for send in sends:
            if send.copy is not None:
                send.copy.pause()
            error = refusal(send)
            if send.withdrawing and not send.done and isinstance(error, PeerLeftError):
                send.cancelled = True
            self.forget(send, error)
