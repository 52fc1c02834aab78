"""`SendQueue`: the sends to one peer, the choice of protocol, and the eager protocol.

A small message for which the sender has credit leaves as one EAGER frame; if it is synchronous,
its send then waits for a FIN. Any other takes the rendezvous protocol (`aiompi.core.rendezvous`).
If the receiver has no room even for an envelope, the send waits in the backlog
(`aiompi.core.backlog`), and so does every later send of its context.

Envelopes keep their order. Control frames go before envelopes, and envelopes before DATA frames.
"""

from collections import deque
from collections.abc import Callable

from aiompi.core.backlog import Backlog
from aiompi.core.credits import MESSAGE_OVERHEAD, RETURN
from aiompi.core.operation import ErrorFactory
from aiompi.core.progress import FINISHED_JOB, WORKED
from aiompi.core.rendezvous import RendezvousSender
from aiompi.core.send import Send
from aiompi.core.wire import (
    CLOSE,
    CREDIT,
    CTS,
    EAGER,
    EAGER_RTS,
    LAST_TOKEN,
    NOTICE,
    RMA,
    SYNCHRONOUS,
    FrameWriter,
)
from aiompi.datatypes.buffers import NOTHING, Buffer, NoncontiguousBuffer
from aiompi.datatypes.dataloop import VectorLoop
from aiompi.datatypes.device import StagedBuffer
from aiompi.errors import PeerLeftError
from aiompi.leaf.memory import Span

FRAMES_PER_FLUSH = 256
SPARSE_BLOCKS, SPARSE_STRIDE, SPARSE_WIDTH = 512, 512, 32
"""With this many blocks, this far apart and this narrow, packing takes several microseconds."""


class SendQueue:
    """Everything that waits to go to one peer. The first send calls ``connect``."""

    def __init__(self, writer: FrameWriter, eager_limit: int, connect: Callable[[], None]) -> None:
        self.writer = writer
        self.connect = connect
        self.eager_limit = eager_limit
        self.credit = 0
        self.next_token = 0
        self.queued: deque[Send] = deque()
        """The sends that wait for the connection, or for room in the transport."""
        self.has_queued = False
        self.rendezvous = RendezvousSender(writer, eager_limit)
        self.backlog: Backlog | None = None
        self.refused: Send | None = None
        """The send that the transport last had no room for, so that its retries count once."""
        self.flush_due = False
        self.close_due = self.close_sent = self.close_as_failed = False
        self.error_for: ErrorFactory | None = None
        """Set once the peer takes no more messages."""

    def submit(self, send: Send) -> None:
        """Send a message, now if possible."""
        writer = self.writer
        if writer.link.vc is None and self.error_for is None:
            self.connect()
        if self.error_for is not None:
            send.end(self.error_for(send))
            return
        send.enqueue(writer)
        if writer.blocked or self.has_queued or not self._put_or_defer(send):
            self.queued.append(send)
            self.has_queued = True
        if not writer.engine.awake:
            writer.engine.wake()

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
        size, layout, element = payload.size, payload.layout, payload.element
        if payload.nbytes != size:
            if not self.can_send_now(size, flags):
                return False
            if type(payload) is not NoncontiguousBuffer and isinstance(payload, StagedBuffer):
                return False
            if size >= SPARSE_BLOCKS and self._goes_in_parts(payload, flags):
                return False
        packed = payload if payload.nbytes == size else payload.piece(0, size)
        return self.send_eager(
            context, tag, source, flags, layout, element, detail, count, packed, 0, size
        )

    def _goes_in_parts(self, payload: Buffer, flags: int) -> bool:
        """True if this eager, noncontiguous message is to follow an EAGER_RTS."""
        if flags or not self.writer.transport.shares_memory:
            return False
        loop = getattr(payload, "dataloop", None)
        if type(loop) is not VectorLoop or self.rendezvous.streaming:
            return False
        narrow = loop.body.size <= min(SPARSE_WIDTH, payload.size // SPARSE_BLOCKS)
        return bool(narrow and abs(loop.stride) >= SPARSE_STRIDE)

    def can_send_now(self, size: int, flags: int) -> bool:
        """True if only a full transport could keep such a message from completing at once."""
        if self.writer.blocked or self.error_for is not None or self.backlog is not None:
            return False
        if self.has_queued or flags & SYNCHRONOUS or self.writer.engine.tracer is not None:
            return False
        fits = size <= self.eager_limit and size + MESSAGE_OVERHEAD <= self.credit
        return fits and self.writer.link.vc is not None

    def send_eager(
        self,
        context: int,
        tag: int,
        source: int,
        flags: int,
        layout: int,
        element: int,
        detail: int,
        count: int,
        payload: Span,
        offset: int,
        size: int,
    ) -> bool:
        """`send_now` for ``size`` bytes of contiguous memory."""
        if not self.can_send_now(size, flags):
            return False
        writer = self.writer
        writer.header.set_eager(context, tag, source, flags, layout, element, detail, count, size)
        assert writer.link.vc is not None
        if not writer.transport.send(writer.link.vc, writer.header, payload, offset, size):
            return False
        self._account(flags, size, True)
        if not writer.engine.awake:
            writer.engine.wake()
        return True

    def limit_frames(self, max_payload: int) -> None:
        """A connection has opened, whose frames hold at most this many bytes."""
        self.eager_limit = min(self.rendezvous.small_limit, max_payload)

    def lacks_credit_for(self, size: int) -> bool:
        """True if only its credit keeps a message of this size from being eager."""
        return self.credit - MESSAGE_OVERHEAD < size <= self.eager_limit

    def _is_eager(self, size: int, flags: int) -> bool:
        affordable = size + MESSAGE_OVERHEAD <= self.credit
        answerable = flags == SYNCHRONOUS or not flags & SYNCHRONOUS
        return size <= self.eager_limit and affordable and answerable

    def _put_or_defer(self, send: Send) -> bool:
        """Send the envelope, or move it to the backlog. False if the transport has no room."""
        eager = send.flags & NOTICE != 0 or self._is_eager(send.payload.size, send.flags)
        if (eager and self.backlog is None) or not self._must_wait(send):
            return self._put_envelope(send, eager)
        if self.backlog is None:
            self.backlog = Backlog(self, self.writer)
        self.backlog.add(send)
        return True

    def _must_wait(self, send: Send) -> bool:
        if send.flags & (NOTICE | RMA):  # a window's origin limits its own requests
            return False
        behind = self.backlog is not None and send.context in self.backlog.queues
        return behind or not self.can_send_envelope(send.flags)

    def can_send_envelope(self, flags: int) -> bool:
        """True if the receiver has room for one more envelope with these flags."""
        return self.credit >= MESSAGE_OVERHEAD or self.rendezvous.has_free_rts(flags)

    def put_from_backlog(self, send: Send, overtakes: bool) -> bool:
        """Send an envelope, whatever the credit. False if the transport has no room."""
        eager = not overtakes and self._is_eager(send.payload.size, send.flags)
        if not self.writer.blocked and self._put_envelope(send, eager):
            return True
        send.release_direct_copy()
        return False

    def on_backlog_empty(self) -> None:
        """No send waits for credit any more."""
        self.backlog = None

    def _put_envelope(self, send: Send, eager: bool) -> bool:
        writer, flags, size = self.writer, send.flags, send.payload.size
        writer.header.set_address(send.context, send.tag, send.detail, send.count)
        has_gaps = send.payload.nbytes != size
        if has_gaps and isinstance(send.payload, StagedBuffer):
            eager = False  # the envelope keeps its place, and need not wait for the GPU
        in_parts = eager and has_gaps and self._goes_in_parts(send.payload, flags)
        if not eager or in_parts or flags == SYNCHRONOUS:
            while self.next_token in self.rendezvous.unanswered:
                self.next_token = (self.next_token + 1) & LAST_TOKEN
        send.token = self.next_token  # a trace too uses it, to join the send to its receive
        if in_parts:
            writer.header.set_kind(EAGER_RTS, send.payload.layout, 0, 0, send.rank)
            writer.header.set_size(size, send.token, send.payload.element)
            taken = writer.put(NOTHING, 0, None)
        else:
            taken = self._put_eager(send) if eager else self._put_rts(send)
        if writer.blocked and self.refused is not send:
            counters = writer.counters_for(flags)
            counters.header_retries += 1
        if not taken:
            self.refused = send
            return False
        self.refused = None
        self.next_token = (self.next_token + 1) & LAST_TOKEN
        send.on_envelope_sent()
        self._account(flags, size, eager)
        if in_parts:
            send.prefers_frames = True
            self.rendezvous.streaming.append(send)
            self.rendezvous.flush_data()
            if self.rendezvous.streaming:
                self.flush_soon()
        elif eager:
            send.position = size
            if flags == SYNCHRONOUS:
                self.rendezvous.unanswered[send.token] = send
            elif writer.partial is None:
                send.end(None)
        return True

    def _put_eager(self, send: Send) -> bool:
        writer, payload = self.writer, send.payload
        size = payload.size
        writer.header.set_kind(EAGER, payload.layout, send.flags, 0, send.rank)
        writer.header.set_size(size, send.token, payload.element)
        return writer.put(payload if payload.nbytes == size else payload.piece(0, size), size, send)

    def _put_rts(self, send: Send) -> bool:
        free = send.flags & RMA != 0 or self.rendezvous.has_free_rts(send.flags)
        paid = not free and self.credit >= MESSAGE_OVERHEAD
        if not self.rendezvous.put_rts(send, paid):
            return False
        if paid:
            self.credit -= MESSAGE_OVERHEAD
        return True

    def _account(self, flags: int, size: int, eager: bool) -> None:
        """Count an envelope that has been sent, and pay for an eager one."""
        counters = self.writer.counters_for(flags)
        counters.headers += 1
        if eager and size:
            counters.data_buffers += 1
        if not flags & NOTICE:
            counters.sends += 1
            counters.bytes += size
            if eager:
                self.credit -= size + MESSAGE_OVERHEAD

    def flush(self) -> None:
        """Send what is waiting, up to about a slice. A job sends the rest."""
        if self._flush_some():
            self.flush_soon()

    def flush_soon(self) -> None:
        """Have a job `flush`."""
        if not self.flush_due:
            self.flush_due = True
            self.writer.engine.add_job(self._flush_job)

    def _flush_job(self) -> int:
        self.flush_due = self._flush_some()
        return WORKED if self.flush_due else FINISHED_JOB

    def _flush_some(self) -> bool:
        """Return True if more can be sent."""
        writer = self.writer
        if writer.partial is not None and not writer.blocked:
            self.finish_partial()
        writer.flush_control()
        for _ in range(FRAMES_PER_FLUSH):
            if writer.blocked or not self.queued:
                break
            send = self.queued.popleft()
            if send.is_active() and not self._put_or_defer(send):
                self.queued.appendleft(send)
        self.has_queued = len(self.queued) != 0
        if self.close_due and not self.has_queued:
            self.close_due, self.close_sent = False, True
            writer.send_control(CLOSE, 0, self.close_as_failed, None)
        self.rendezvous.flush_data()
        more = self.backlog is not None and self._flush_backlog()
        return not writer.blocked and (more or self.has_queued or bool(self.rendezvous.streaming))

    def _flush_backlog(self) -> bool:
        for _ in range(FRAMES_PER_FLUSH):
            backlog = self.backlog
            if self.writer.blocked or backlog is None or not backlog.step():
                return False
        return True

    def finish_partial(self) -> None:
        """Go on with the frame that the transport took in part. It may be its send's last."""
        owner = self.writer.finish_partial()
        if isinstance(owner, Send):
            send: Send = owner
            answered = self.rendezvous.unanswered.get(send.token) is not send
            if send.is_active() and send.position == send.payload.size and answered:
                send.end(None)

    def on_credit(self, amount: int) -> None:
        """A CREDIT frame has arrived."""
        self.credit += amount
        if self.backlog is not None:
            self.flush_soon()

    def on_recall(self, keep: int) -> None:
        """The receiver wants all but ``keep`` of the credit back. Sends that wait keep theirs."""
        waiting = self.has_queued or self.backlog is not None
        amount = 0 if waiting else max(0, self.credit - keep)
        self.credit -= amount
        self.writer.send_control(CREDIT, RETURN, amount, None)

    def on_reply(self, kind: int, token: int, value: int) -> None:
        """The receiver has answered an RTS or a CANCEL, which may make room for another RTS."""
        self.rendezvous.on_reply(kind, token, value)
        if self.backlog is not None:
            self.flush_soon()
        if kind == CTS:
            self.flush()

    def close(self, failed: bool) -> None:
        """Have `flush` send a CLOSE frame after the last envelope."""
        self.close_due, self.close_as_failed = True, failed

    def active_sends(self) -> list[Send]:
        """The sends that are not yet out of this process, also those that were cancelled."""
        rendezvous = self.rendezvous
        found = [*rendezvous.unanswered.values(), *rendezvous.streaming, self.writer.partial_owner]
        found += [*(() if self.backlog is None else self.backlog.entries), *self.queued]
        return [s for s in dict.fromkeys(found) if isinstance(s, Send) and s.is_active()]

    def waits_for_transport(self) -> bool:
        """True if something waits for the connection or for room in it, and not for a receive."""
        return bool(self.queued or self.rendezvous.streaming or self.writer.control)

    def is_flushed(self) -> bool:
        """True if nothing is left to send."""
        waiting = self.writer.control or self.writer.partial is not None or self.close_due
        if waiting or self.backlog is not None:
            return False
        for send in self.rendezvous.unanswered.values():  # a short cut: there may be very many
            if send.is_active():
                return False
        return not self.active_sends()

    def fail(self, error_for: ErrorFactory) -> None:
        """Fail every send, now and from now on, because the peer will take no more."""
        self.error_for = error_for
        sends = self.active_sends()
        self.backlog = self.refused = None
        self.rendezvous.unanswered.clear()
        self.rendezvous.streaming.clear()
        self.queued.clear()
        for send in sends:
            send.leave_backlog = None
        for send in sends:
            if send.copy is not None:
                send.copy.pause()
            error = error_for(send)
            if send.cancel_requested and not send.done and isinstance(error, PeerLeftError):
                send.cancelled = True
            send.abort(error)
