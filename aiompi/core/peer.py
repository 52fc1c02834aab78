"""`Peer`: one other rank. It passes each frame from that rank to the part that handles it.

A peer has *left* when its CLOSE frame has arrived. It has *died* when that frame reports a failure,
or when its connection (a vc) ends without one. The launcher's report decides only for a peer from
which no more frames can come.
"""

import errno
import os
from functools import partial
from typing import Any

from aiompi._util.sockets import LONG_PACKETS_REASON, NO_ANSWER_REASON
from aiompi.config import Settings
from aiompi.core.backlog import FORGET, SEEK
from aiompi.core.credits import GRANT, MESSAGE_OVERHEAD, RECALL, RETURN, Budget
from aiompi.core.dispatch import QueueTable, ReceiveFlow
from aiompi.core.message import Inbound, IncomingMessage, new_message
from aiompi.core.operation import Completed, ErrorFactory, Operation
from aiompi.core.progress import ProgressEngine
from aiompi.core.receive import InlineReceive, MessageHandler
from aiompi.core.rendezvous import RendezvousMessage, RendezvousReceiver
from aiompi.core.send import Send
from aiompi.core.send_queue import SendQueue
from aiompi.core.wire import (
    BACKLOG,
    CANCEL,
    CANCEL_REPLY,
    CLOSE,
    CREDIT,
    CTS,
    DATA,
    EAGER,
    EAGER_RTS,
    EARLY_DATA,
    FAILED,
    FIN,
    NOTICE,
    PAID_RTS,
    PAUSE,
    RTS,
    SHARE,
    FrameWriter,
    Header,
    token_of,
)
from aiompi.counters import Counters
from aiompi.datatypes.buffers import NOTHING
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError
from aiompi.leaf.memory import Span
from aiompi.transports.table import Card, Link, PeerId, Transport

NOTICE_WAIT = 0.5
"""If a vc ends before its first frame: how long to wait for the launcher to say why."""
REFUSED = os.strerror(errno.ECONNREFUSED)
"""In the reason for the end of a vc: nothing listens at the peer's address any more."""
CONTROL_CONTEXT = -3
"""In place of a context id: a control message of `aiompi.recovery`."""
SIZE_BITS = 62
"""The bits of a message's length, so that no sum with one overflows."""
EAGER_ONLY = NOTICE | FAILED


class ControlHandler(MessageHandler):
    """Passes control messages to the peer table."""

    def __init__(self, peer_table: "PeerTable") -> None:
        self.peer_table = peer_table

    def admit(self, message: IncomingMessage) -> bool:
        if message.kind == EAGER and not self.peer_table.leaving:
            part = message.frame.read(message.frame_offset, message.size)
            self.peer_table.on_control_message(message.inbound.writer.link, part, message.tag != 0)
        message.drop()
        return False


class PeerTable:
    """What the peers of one rank share. The rank overrides the methods that need its knowledge."""

    def __init__(self, engine: ProgressEngine, settings: Settings, budget: Budget) -> None:
        self.engine = engine
        self.settings = settings
        self.budget = budget
        self.queue_table = QueueTable()
        self.completed = Completed(engine)
        self.inline_receive = InlineReceive()
        self.anyone_gone = False
        self.leaving = False
        self.failed = False
        """Whether the rank leaves because of an error, which its peers treat as its death."""
        self.scoped = False
        """Whether a `Scope` has been made on this rank."""
        self.job = 0
        self.has_notices = True
        """Whether the launcher reports ranks that are gone. Otherwise only a connection does."""
        self.may_connect = True
        """False during a checkpoint, when new connections have to wait."""
        self.queue_table.get(CONTROL_CONTEXT).handler = ControlHandler(self)

    def on_control_message(self, peer: Any, part: bytes, more: bool) -> None:
        """A part of a control message has arrived. ``more`` is False for the last part."""

    def route(self, peer: "Peer") -> None:
        """Choose the peer's transport, or raise `MPIError`."""

    def open_vc(self, peer: "Peer") -> None:
        """Start to connect to a peer whose transport has been chosen."""

    def peer_gone(self, peer: "Peer") -> None:
        """Fail what waits for a peer that will send no more envelopes."""

    def lacks_notice_of(self, peer: "Peer") -> bool:
        """True if this is a rank of our job, and the launcher will not report its end."""
        return not self.has_notices and peer.identity.job == self.job

    def watch(self, peer: "Peer") -> None:
        """Connect to a peer that something waits for, if only a connection can show its end."""
        if peer.vc is None and peer.gone_error is None and self.lacks_notice_of(peer):
            peer.connect()


class CheckpointPause:
    """Ends the vc to one peer between two frames, and keeps all queues.

    Each end sends two PAUSE frames. Direct copies use the vc, so the second PAUSE waits for those
    that have begun. A message that is matched later gets its payload in DATA frames.
    """

    def __init__(self, send_queue: SendQueue, rendezvous: RendezvousReceiver) -> None:
        self.send_queue = send_queue
        self.rendezvous = rendezvous
        self.reset()

    def reset(self) -> None:
        """The checkpoint is over."""
        self.active = self.finished = False
        self.sent = self.received = 0

    def advance(self) -> None:
        """Take the next steps on an open vc."""
        writer = self.send_queue.writer
        copying = False
        for message in self.rendezvous.messages.values():
            message.handle = 0
            copying = copying or message.copy is not None
        if writer.partial is not None:
            self.send_queue.finish_partial()
        due = 2 if self.received and not copying else 1
        while self.sent < due and writer.partial is None:
            writer.header.set_kind(PAUSE, 0, 0, 0, 0)
            writer.header.set_size(0, 0, 0)
            if not writer.put(NOTHING, 0, None):
                break
            self.sent += 1
        if self.sent == 2 == self.received and writer.partial is None:
            self.sent += 1  # so that this is done once
            assert writer.link.vc is not None
            writer.transport.vc_terminate(writer.link.vc)
        writer.engine.wake()

    def on_pause_frame(self) -> bool:
        """Count a PAUSE frame. False if it breaks the protocol."""
        self.received += 1
        if self.received == 2 and self.active:
            for send in [*self.send_queue.rendezvous.unanswered.values(), *self.send_queue.queued]:
                send.release_direct_copy()
            return True
        return self.received < 2


class Peer(Link):
    """The connection to one rank, and the parts that hold the state of its messages."""

    transport: Transport

    def __init__(self, peer_table: PeerTable, identity: PeerId) -> None:
        settings, queue_table = peer_table.settings, peer_table.queue_table
        self.peer_table = peer_table
        self.identity = identity
        self.process = identity.job << 32 | identity.rank
        self.vc = None
        self.control_header = Header.__new__(Header)
        self.writer = FrameWriter(self, self.process, peer_table.engine, settings.slice_size)
        self.send_queue = SendQueue(self.writer, settings.eager_limit, self.connect)
        self.inbound = Inbound(
            self.writer, self._submit, peer_table.budget, queue_table.aborted_scopes
        )
        self.header = self.inbound.header
        self.flow = ReceiveFlow(self, self.inbound, queue_table)
        self.rendezvous = RendezvousReceiver(self.inbound)
        self.pause = CheckpointPause(self.send_queue, self.rendezvous)
        self.restarts = 0
        """How many checkpoints have replaced the vc."""
        self.routed = False
        """True once ``transport`` has been chosen."""
        self.credited = False
        self.dismissed = False
        """True once this rank has begun to end the vc in good order."""
        self.ended = False
        """True once the vc has ended, and there will be no other."""
        self.reported_left = False
        self.gone_error: ErrorFactory | None = None
        """Set once the peer has left or died. It makes the error for an operation with the peer."""
        self.died = False

    def _submit(self, send: Send) -> None:
        self.send_queue.submit(send)  # a compiled method of a final class can't be passed on

    def use_transport(
        self, transport: Transport, card: Card, counters: list[Counters], window: int
    ) -> None:
        """Set the transport. ``window`` is the credit that the peer gives at the start."""
        self.transport = self.writer.transport = transport
        self.card = card
        self.counters = counters
        self.writer.point_to_point, self.writer.collective, self.writer.one_sided = counters
        self.routed = True
        if not self.credited:  # credit outlasts a checkpoint
            self.send_queue.credit, self.credited = window, True

    def connect(self) -> None:
        """Begin to open the vc, or set ``gone_error``."""
        if not self.peer_table.may_connect:
            return
        try:
            self.peer_table.route(self)
        except MPIError as error:
            self._gone(partial(_unreachable, str(error)), False)
        else:
            self.peer_table.open_vc(self)

    def connect_if_needed(self) -> None:
        """`connect`, if something waits for a vc."""
        waiting = self.writer.control or self.rendezvous.messages or self.send_queue.active_sends()
        if waiting and self.vc is None and self.gone_error is None:
            self.connect()

    def opened(self) -> None:
        if self.peer_table.leaving:
            self.send_queue.close(self.peer_table.failed)
        self.send_queue.limit_frames(self.transport.max_payload)
        self.writable()

    def writable(self) -> None:
        if not (self.pause.active or self.dismissed):
            self.writer.blocked = False
            self.send_queue.flush()

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        self.inbound.heard = True
        kind = self.header.load(header)
        if kind == EAGER:
            self._on_eager(payload, offset, nbytes)
        elif kind in (RTS, PAID_RTS):
            self._on_rts()
        else:
            self._on_other_frame(payload, offset, nbytes)
        wanted = self.writer.engine.wanted
        return wanted is not None and wanted.done

    def _on_eager(self, payload: Span, offset: int, nbytes: int) -> None:
        if self.header.w3 != nbytes:
            self.violation(f"a frame of {nbytes} bytes that claims {self.header.w3}")
            return
        queues = self.peer_table.queue_table.get(self.header.w1)
        if queues.offer(self.inbound, payload, offset, nbytes):
            return
        message = new_message()
        message.decode(self.header)
        message.arrive(self.inbound, payload, offset)
        if not message.flags & NOTICE:
            message.charge = nbytes + MESSAGE_OVERHEAD
        if not self.flow.accept(message):
            self.violation("more than its credit")
        elif message.flags and message.is_unanswered():
            self.inbound.unanswered[message.token] = message
        else:
            message.recycle()

    def _on_rts(self) -> None:
        message = RendezvousMessage.__new__(RendezvousMessage)
        message.decode(self.header)
        if self.pause.active:
            message.handle = 0
        if message.size >> SIZE_BITS or message.flags & EAGER_ONLY:
            self.violation(f"an RTS of {message.size} bytes with flags {message.flags}")
        elif not self.rendezvous.on_rts(message):
            self.violation("an RTS whose token is in use")
        elif not self.flow.accept(message):
            self.violation("more than its credit")

    def _on_other_frame(self, payload: Span, offset: int, nbytes: int) -> None:
        frame = self.control_header
        frame.decode(self.header)
        kind = frame.kind
        if frame.size < 0:
            self.violation(f"a frame of {nbytes} bytes that claims {frame.size}")
        elif kind == DATA:
            self._on_data(frame.token, payload, offset, nbytes)
        elif kind == EAGER_RTS:
            self._on_rts()
        elif kind == EARLY_DATA:
            self.rendezvous.on_early_data(frame.token, payload, offset, nbytes)
        elif kind in (CTS, SHARE, FIN, CANCEL_REPLY):
            self.send_queue.on_reply(kind, frame.token, frame.size)
        elif kind == CREDIT and frame.token == GRANT and frame.size >> 32 == 0:
            self.send_queue.on_credit(frame.size)
        elif kind == CREDIT and frame.token == RECALL:
            self.send_queue.on_recall(frame.size)
        elif kind == CREDIT and frame.token == RETURN:
            if not self.flow.on_return(frame.size):
                self.violation("back more credit than it had")
        elif kind == BACKLOG and frame.token in (SEEK, FORGET):
            if self.send_queue.backlog is not None:
                self.send_queue.backlog.on_signal(frame.token, frame.context, frame.tag)
        elif kind == BACKLOG:
            if not self.flow.on_signal(frame.token, frame.context, frame.tag):
                self.violation(f"the backlog signal {frame.token} out of turn")
        elif kind == CANCEL:
            self._on_cancel(frame.token)
        elif kind == PAUSE:
            if not self.pause.on_pause_frame():
                self.violation("a PAUSE too many")
        elif kind == CLOSE:
            failed = frame.size != 0
            self._gone(partial(_died, "it left with an error") if failed else _left, failed)
            self.flow.on_close_frame()
        else:
            self.violation(f"a frame of kind {kind} with the value {frame.size}")

    def _on_data(self, token: int, payload: Span, offset: int, nbytes: int) -> None:
        message = self.rendezvous.expecting(token, nbytes)
        if message is not None:
            message.write(payload, offset, nbytes)
        elif token in self.rendezvous.messages or not self.peer_table.leaving:
            self.violation("data that nobody asked for")

    def landing(self, header: Span, nbytes: int) -> memoryview | None:
        message = self.rendezvous.expecting(token_of(header), nbytes)
        if message is None or message.target is None or message.target.nbytes < message.size:
            return None  # `deliver` handles bad frames and non-contiguous buffers
        return message.target.view(message.received, nbytes)

    def landed(self, header: Span, nbytes: int) -> None:
        message = self.rendezvous.messages[token_of(header)]
        message.on_data(nbytes)

    def _on_cancel(self, token: int) -> None:
        message = self.inbound.unanswered.get(token)
        if message is None:
            message = self.rendezvous.messages.get(token)
            if message is None or message.target is not None:
                return  # a CTS or a FIN is on its way, so the send will end
        dropped = self.flow.remove_unmatched(message)
        if dropped:
            self.inbound.unanswered.pop(token, None)
            self.rendezvous.messages.pop(token, None)
            message.refund()
        self.writer.send_control(CANCEL_REPLY, token, dropped, None)

    def has_posted_receive(self, context: int) -> bool:
        """True if this rank waits for a message in ``context``."""
        return bool(self.peer_table.queue_table.get(context).posted.count)

    def is_settled(self, in_transfer: set[RendezvousMessage]) -> bool:
        """True if no vc is being opened, and none of ``in_transfer`` is still on its way."""
        if self.vc is None or self.ended:
            return True
        return self.vc.open and in_transfer.isdisjoint(self.rendezvous.messages.values())

    def try_pause(self) -> bool:
        """Take the next steps to end the vc for a checkpoint. Call it until it returns True."""
        self.pause.active = self.writer.blocked = True
        if self.vc is None or self.pause.finished or self.ended:
            return True
        if self.vc.open:
            self.pause.advance()
        return False

    def restart(self) -> None:
        """End a checkpoint's pause. The next vc uses the peer's new business card."""
        self.pause.reset()
        self.routed = self.inbound.heard = False
        self.restarts += 1

    def violation(self, what: str) -> None:
        """Disconnect a peer that broke the protocol."""
        self.cut(f"it sent {what}")

    def cut(self, reason: str) -> None:
        """End the vc at once, from our side."""
        if self.vc is not None and not self.ended:
            self.transport.vc_destroy(self.vc)
        self.inbound.heard = True
        self.pause.received = 0
        self.closed(reason)

    def dismiss(self) -> None:
        """End an open vc in good order, because this rank is leaving."""
        assert self.vc is not None
        self.dismissed = self.writer.blocked = True
        self.transport.vc_terminate(self.vc)

    def stop_sending(self, error_for: ErrorFactory) -> None:
        """Fail every send, and write no more frames, because this rank is closing."""
        self.writer.blocked = True
        self.gone_error = error_for
        self.send_queue.fail(error_for)

    def on_notice(self, left: bool) -> None:
        """The launcher reports that the peer has left, or else died."""
        self.reported_left = left
        if not left:
            self.cut("its process ended, or left with an error")
        elif self.vc is None or self.ended:
            self.ended = True
            self._gone(_left, False)
        elif not self.vc.open:
            self.transport.vc_terminate(self.vc)

    def closed(self, reason: str) -> None:
        if self.pause.active and self.pause.received == 2:
            self.pause.finished = True
            self.vc = None
            return
        self.ended = self.writer.blocked = True
        self._forget_unanswered()
        self.writer.control.clear()
        self.send_queue.close_due = False
        death = partial(_died, reason)
        # If the link has failed, the peer may have left only because it found that first.
        link_failed = reason.endswith((NO_ANSWER_REASON, LONG_PACKETS_REASON))
        if self.reported_left and not link_failed:
            self._gone(_left, False)
        elif self.dismissed or (self.peer_table.leaving and not self.inbound.heard):
            self._gone(partial(_we_left, reason), False)  # the peer may well be alive
        elif self.inbound.heard or link_failed:
            self._gone(death, True)
        elif REFUSED in reason and self.peer_table.lacks_notice_of(self):
            self._gone(_absent, False)  # it did not die: this launcher would have ended the job
        else:
            self.writer.engine.call_later(NOTICE_WAIT, partial(self._gone, death, True))
        self.writer.partial = self.writer.partial_owner = None
        self.rendezvous.fail(death if self.gone_error is None else self.gone_error)
        self.flow.end()

    def _forget_unanswered(self) -> None:
        """The messages can still be received, but no FIN can be sent for them."""
        for message in self.inbound.unanswered.values():
            message.flags = 0
        self.inbound.unanswered.clear()

    def _gone(self, error_for: ErrorFactory, died: bool) -> None:
        if self.gone_error is None:
            self.gone_error, self.died = error_for, died
            self.peer_table.anyone_gone = True
            self.send_queue.fail(error_for)
            self.fail_receives()

    def fail_receives(self) -> None:
        """Fail the receives that can match no message now that the peer is gone."""
        self.peer_table.peer_gone(self)


def _other_rank(operation: Any) -> Any:
    message = getattr(operation, "message", None)
    return operation.peer_rank if message is None else message.source


def _left(operation: Operation) -> BaseException:
    return PeerLeftError(f"{operation.describe()}: rank {_other_rank(operation)} has left the job")


def _absent(operation: Operation) -> BaseException:
    return PeerLeftError(f"{_left(operation)}, or its process has ended: it refuses connections")


def _died(reason: str, operation: Operation) -> BaseException:
    rank = _other_rank(operation)
    return ProcFailedError(f"{operation.describe()}: rank {rank} died ({reason})", [rank])


def _we_left(reason: str, operation: Operation) -> BaseException:
    return MPIError(
        f"{operation.describe()} did not complete: this rank left the job ({reason})",
        ErrorClass.PENDING,
    )


def _unreachable(reason: str, operation: Operation) -> BaseException:
    return MPIError(f"{operation.describe()}: {reason}")
