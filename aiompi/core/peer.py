"""`Peer`: one other rank. It sorts the frames that arrive from it, and knows whether it is gone.

A peer has left when its FAREWELL has arrived, and died when that tells of a failure or its vc ends
without one. The launcher's notice decides only for a peer that can have no frames on their way.
"""

import errno
import operator
import os
from collections import OrderedDict
from functools import partial
from typing import Any

from aiompi.config import Settings
from aiompi.core.backlog import (
    BEGIN,
    END,
    FORGET,
    IN_ORDER,
    MISSING,
    OVERTAKING,
    SEEK,
    RemoteBacklog,
)
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.credits import MESSAGE_OVERHEAD, Budget
from aiompi.core.message import Inbox, IncomingMessage
from aiompi.core.operation import Operation
from aiompi.core.progress import ProgressEngine
from aiompi.core.receive import MessageHandler, ReceiveQueues
from aiompi.core.send import Refusal, Send
from aiompi.core.wire import (
    BACKLOG,
    CANCEL,
    CANCEL_REPLY,
    CLOSE,
    COLLECTIVE,
    CREDIT,
    CTS,
    DATA,
    EAGER,
    FAILED,
    FIN,
    FINISHED,
    NOTICE,
    PAID_OFFER,
    PAUSE,
    RMA,
    RTS,
    SHARE,
    Header,
    token_of,
)
from aiompi.datatypes.buffers import NOTHING, Buffer
from aiompi.errors import ErrorClass, MPIError, PeerLeftError, ProcFailedError, RevokedError
from aiompi.leaf.memory import Span, Words
from aiompi.transports.table import PeerId

NOTICE_WAIT = 0.5
"""How long a vc that ended before any frame waits for the launcher to say why."""
REFUSED = os.strerror(errno.ECONNREFUSED)
"""In the reason for the end of a vc: nothing listens at the peer's address any more."""
REMEMBERED_CLOSINGS = 4096
CONTROL_CONTEXT = -3
"""In place of a context id: a message of `aiompi.recovery`."""
SIZE_BITS = 62
"""Of a message's length, so that no sum with one overflows."""
NEVER_OFFERED = NOTICE | FAILED
TURNED_DOWN = 2
"""The value of a TAKEN frame for a message whose communicator is revoked."""


class FreedHandler(MessageHandler):
    """Drops the messages of freed contexts. ``ranks`` has our rank in each of the latest."""

    def __init__(self) -> None:
        self.ranks: OrderedDict[int, int] = OrderedDict()
        self.unmatched: dict[int, Any] = {}

    def admit(self, message: IncomingMessage) -> bool:
        if message.flags & FAILED:
            self.unmatched[message.context] = None
        elif message.flags & (COLLECTIVE | NOTICE) == COLLECTIVE:
            self.unmatched.setdefault(message.context, message)
        if message.flags == COLLECTIVE | NOTICE:  # its sender waits for us, and would for ever
            nothing = Buffer()
            nothing.element = message.element
            rank = self.ranks[message.context]
            answer = Send(message.inbox.engine, "notice", rank, message.source, message.tag)
            answer.prepare(message.context, nothing, message.flags | FINISHED)
            answer.detail, answer.count = message.detail, message.count
            message.inbox.submit(answer)
        message.drop()
        return False


class RevokedHandler(MessageHandler):
    """Drops the messages of a revoked context, and fails the sends that wait for them."""

    def admit(self, message: IncomingMessage) -> bool:
        inbox = message.inbox
        if message.kind == RTS and message.target is None and message.loss is None:
            message.refund()
            inbox.arriving.pop(message.token, None)
            inbox.send_control(FIN, message.token, TURNED_DOWN, None)
        else:
            message.drop()
        return False


class ControlHandler(MessageHandler):
    """Passes letters to the peer_table."""

    def __init__(self, peer_table: "PeerTable") -> None:
        self.peer_table = peer_table

    def admit(self, message: IncomingMessage) -> bool:
        if message.kind == EAGER and not self.peer_table.leaving:
            part = message.frame.read(message.frame_offset, message.size)
            self.peer_table.on_control_message(message.inbox, part, message.tag != 0)
        message.drop()
        return False


class QueueTable:
    """The `ReceiveQueues` of every context of one rank."""

    def __init__(self) -> None:
        self.by_context: dict[int, ReceiveQueues] = {}
        self.recent_context = -1
        self.recent = ReceiveQueues()
        self.closed = ReceiveQueues()
        """Stands in for the queues of every freed context."""
        self.closed.handler = self.freed = FreedHandler()
        self.unmatched = self.freed.unmatched
        """For a freed context of collectives: a message that no call took, or the error for one.
        None once a call has failed there. See `aiompi.collectives.unmatched`."""
        self.aborted_scopes: dict[int, None] = {}
        """The numbers of the scopes whose messages are dropped."""

    def get(self, context: int) -> ReceiveQueues:
        """The queues of a context. Messages may arrive before this rank has made the context."""
        if context != self.recent_context:
            key: Any = context
            queues = self.by_context.get(key)
            if queues is None:
                if key in self.freed.ranks:
                    return self.closed
                queues = self.by_context[key] = ReceiveQueues()
            self.recent_context, self.recent = context, queues
        return self.recent

    def close(self, context: int, rank: int) -> list[Any]:
        """Drop the messages of a context, and any that come late. Return those that waited."""
        self.recent_context = -1
        self.freed.ranks[context] = rank
        if len(self.freed.ranks) > REMEMBERED_CLOSINGS:
            oldest = self.freed.ranks.popitem(last=False)[0]
            if self.unmatched.get(oldest) is None:
                self.unmatched.pop(oldest, None)
        return self._drain(self.by_context.pop(context, self.closed), self.freed)

    def forget(self, context: int) -> None:
        """Delete empty queues. Unlike closed ones, they are made again when they are needed."""
        self.recent_context = -1
        self.by_context.pop(context, None)
        self.unmatched.pop(context, None)

    def is_closed(self, context: int) -> bool:
        """Whether this is one of the latest contexts to be freed."""
        return context in self.freed.ranks

    def revoke(self, context: int, handler: RevokedHandler) -> None:
        """Give ``handler`` the messages of a context, those that wait and those to come."""
        queues = self.get(context)
        if queues is not self.closed:
            self.unmatched[context] = None
            queues.handler = handler
            self._drain(queues, handler)

    def _drain(self, queues: ReceiveQueues, handler: MessageHandler) -> list[Any]:
        for backlog in queues.backlogs_of(ANY_SOURCE):
            backlog.discard()
        messages = queues.unexpected.entries()
        for message in messages:  # all first, or the budget that one frees would fetch the next
            queues.unexpected.remove(message)
        for message in messages:
            handler.admit(message)
        return messages


class PeerTable:
    """What the peers of one rank share. The rank overrides the methods that need its knowledge."""

    def __init__(self, engine: ProgressEngine, settings: Settings, budget: Budget) -> None:
        self.engine = engine
        self.settings = settings
        self.budget = budget
        self.queue_table = QueueTable()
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
        self.mailbox, self.close_mailbox = self.queue_table.get, self.queue_table.close
        self.forget_mailbox = self.queue_table.forget

    def on_control_message(self, peer: Any, part: bytes, more: bool) -> None:
        """Take a part of a letter."""

    def route(self, peer: "Peer") -> None:
        """Choose the peer's transport, or raise `MPIError`."""

    def dial(self, peer: "Peer") -> None:
        """Start to connect to a routed peer."""
        peer.transport.vc_init(peer)

    def lacks_notice_of(self, peer: "Peer") -> bool:
        """Whether this is a rank of our job, of whose end the launcher will not tell."""
        return not self.has_notices and peer.identity.job == self.job

    def watch(self, peer: "Peer") -> None:
        """Connect to a peer that something waits for, to hear of its end."""
        if peer.vc is None and peer.gone_error is None and self.lacks_notice_of(peer):
            peer.connect()

    def peer_gone(self, peer: "Peer") -> None:
        """Fail what waits for a peer that will send no more envelopes."""


class Peer(Inbox):
    """``refusal`` is set once the peer is gone, and ``died`` if it did not leave cleanly."""

    def __init__(self, peer_table: PeerTable, identity: PeerId) -> None:
        settings = peer_table.settings
        Inbox.__init__(
            self, peer_table.engine, settings.slice_size, settings.eager_limit, peer_table.budget
        )
        self.peer_table = peer_table
        self.identity = identity
        self.process = identity.job << 32 | identity.rank
        self.routed = False
        self.send_queue = self.inbound = self.pause = self
        self.lent = peer_table.budget.window
        self.remote_backlogs: dict[int, RemoteBacklog] = {}
        """By context."""
        self.unsought: dict[RemoteBacklog, None] = {}
        """Those that have not had to ask for an envelope yet."""
        self.heard = False
        self.ended = False
        self.died = False
        self.reported_left = False
        self.dismissed = False
        self.words = Words()
        self.held = self.rested = self.credited = False
        self.pauses_sent = self.pauses_heard = 0
        self.restarts = 0

    @property
    def active(self) -> bool:
        """Whether a checkpoint has paused the connection."""
        return self.held

    def connect(self) -> None:
        if not self.peer_table.may_connect:
            return
        try:
            self.peer_table.route(self)
        except MPIError as error:
            self._gone(partial(_unreachable, str(error)), False)
        else:
            self.peer_table.dial(self)

    def dispatch(self, send: Send) -> None:
        """`submit`, for code that is not compiled."""
        self.submit(send)

    def recall(self, send: Send, error: BaseException) -> None:
        """Fail a send whose envelope has not left."""
        self.forget(send, error)

    def opened(self) -> None:
        self.farewell_due, self.farewell_value = self.peer_table.leaving, self.peer_table.failed
        Inbox.opened(self)

    def writable(self) -> None:
        if not (self.held or self.dismissed):
            Inbox.writable(self)

    def connect_if_needed(self) -> None:
        """Dial, if something waits for a vc."""
        waiting = self.control or self.arriving or self.live_sends()
        if waiting and self.vc is None and self.gone_error is None:
            self.connect()

    def moving(self) -> list[IncomingMessage]:
        """The messages whose payload is on its way here."""
        return [message for message in self.arriving.values() if is_moving(message)]

    def is_settled(self, moving: set[IncomingMessage]) -> bool:
        """Whether no vc is being opened, and none of ``moving`` is still on its way."""
        if self.vc is None or self.ended:
            return True
        return self.vc.open and moving.isdisjoint(self.arriving.values())

    def come_to_rest(self) -> bool:
        """Take the next steps to end the vc and keep the queues. Call it until it says True.

        Direct copies use the vc. So the second PAUSE waits for those that have begun, and an offer
        that is taken up later has its payload pulled in frames.
        """
        message: IncomingMessage
        vc = self.vc
        self.held = self.blocked = True
        if vc is None or self.rested or self.ended or not vc.open:
            return vc is None or self.rested or self.ended
        copying = False
        for message in self.arriving.values():
            message.handle = 0
            copying = copying or message.copy is not None
        if self.unfinished is not None:
            self._put_unfinished()
        due = 2 if self.pauses_heard and not copying else 1
        while self.pauses_sent < due and self.unfinished is None:
            self.header.start(PAUSE, 0, 0, 0, 0)
            self.header.measure(0, 0, 0)
            if not self._put(NOTHING, 0, None):
                break
            self.pauses_sent += 1
        if self.pauses_sent == 2 == self.pauses_heard and self.unfinished is None:
            self.pauses_sent += 1  # so that this is done once
            self.transport.vc_terminate(vc)
        self.engine.wake()
        return False

    def _on_pause(self) -> None:
        send: Send
        self.pauses_heard += 1
        if self.pauses_heard == 2 and self.held:
            for send in [*self.offered.values(), *self.envelopes]:
                self._drop_copy(send)
        elif self.pauses_heard > 1:
            self.violation("a PAUSE too many")

    def start_afresh(self) -> None:
        """After a checkpoint: the next vc goes by the peer's new card."""
        self.held = self.rested = self.routed = self.heard = False
        self.restarts += 1
        self.pauses_sent = self.pauses_heard = 0

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        self.heard = True
        frame, self.spare_message = self.spare_message, None
        if frame is None:
            frame = IncomingMessage.__new__(IncomingMessage)
        frame.decode(header, self.words)
        if (frame.kind == EAGER and frame.size == nbytes) or (
            frame.kind in (RTS, PAID_OFFER)
            and frame.size >> SIZE_BITS == 0
            and not frame.flags & NEVER_OFFERED
        ):
            frame.arrive(self, payload, offset)
            self._on_envelope(frame)
        else:
            self._on_other_frame(frame, payload, offset, nbytes)
            self.spare_message = frame
        return self.engine.wanted is not None and self.engine.wanted.done

    def _on_other_frame(self, frame: Header, payload: Span, offset: int, nbytes: int) -> None:
        kind = frame.kind
        if frame.size < 0 or kind == EAGER:
            self.violation(f"a frame of {nbytes} bytes that claims {frame.size}")
        elif kind in (RTS, PAID_OFFER):
            self.violation(f"an offer of {frame.size} bytes with flags {frame.flags}")
        elif kind == DATA:
            message = self._streaming(frame, nbytes)
            if message is not None:
                assert message.target is not None
                message.target.write(message.landed, payload, offset, nbytes)
                message.add_landed(nbytes)
        elif kind == CTS:
            self.on_pull(frame.token)
        elif kind == SHARE:
            self.on_share(frame.token)
        elif kind == FIN and frame.size == TURNED_DOWN:
            if (send := self.take_offered(frame.token)) is not None:
                self.forget(send, revoked_error(send))
        elif kind == FIN:
            self.on_taken(frame.token, frame.size != 0)
        elif kind == CREDIT and frame.size >> 32 == 0:
            self.on_credit(frame.size)
        elif kind == BACKLOG:
            self._on_backlog_signal(frame.token, frame.context, frame.tag)
        elif kind == CANCEL:
            self._on_cancel(frame.token)
        elif kind == CANCEL_REPLY:
            self.on_cancel_reply(frame.token, frame.size != 0)
        elif kind == PAUSE:
            self._on_pause()
        elif kind == CLOSE:
            self._on_farewell(frame.size != 0)
        else:
            self.violation(f"a frame of kind {kind} with the value {frame.size}")

    def _on_envelope(self, message: IncomingMessage) -> None:
        if message.kind != EAGER:
            if self.arriving.setdefault(message.token, message) is not message:
                self.violation("an offer whose token is in use")
                return
            message.frame = NOTHING  # or the message would keep the ring mapped
            if self.held:
                message.handle = 0
            if message.kind == PAID_OFFER:
                message.kind, message.charge = RTS, MESSAGE_OVERHEAD
        elif not message.flags & NOTICE:
            message.charge = message.size + MESSAGE_OVERHEAD
        self.lent -= message.charge
        if self.lent < 0:
            self.violation("more than its credit")
            return
        keep = not (
            self.peer_table.queue_table.aborted_scopes
            and message.count in self.peer_table.queue_table.aborted_scopes
        )
        if self.remote_backlogs and self._is_from_backlog(message):
            self.remote_backlogs[message.context].arrive(message, keep)
        elif keep:
            self.peer_table.queue_table.get(message.context).arrive(message)
        else:
            message.drop()
        self._lend()
        if self.remote_backlogs:
            self._seek_if_stalled()

    def _is_from_backlog(self, message: IncomingMessage) -> bool:
        return message.context in self.remote_backlogs and not message.flags & (NOTICE | RMA)

    def _lend(self) -> bool:
        amount = self.budget.lend(self.lent)
        if amount:
            self.lent += amount
            self.send_control(CREDIT, 0, amount, None)
        return amount != 0

    def use_budget(self) -> bool:
        """Lend to a peer with a backlog. False means that the budget has no room for that yet."""
        return not self.remote_backlogs or self.lent > self.budget.window // 2 or self._lend()

    def _seek_if_stalled(self) -> None:
        """A peer without credit sends from its backlog only what it is asked for."""
        if self.lent < MESSAGE_OVERHEAD:
            if self.budget.window >= MESSAGE_OVERHEAD and not self.use_budget():
                self.budget.starved[self] = None
            while self.unsought and self.lent < MESSAGE_OVERHEAD:
                self.unsought.popitem()[0].seek_afresh()

    def _on_backlog_signal(self, signal: int, context: int, value: int) -> None:
        remote = self.remote_backlogs.get(context)
        if signal in (SEEK, FORGET):
            if self.backlog is not None:
                self.backlog.on_signal(signal, context, value)
        elif remote is None and signal == BEGIN and value >> 31 == 0:
            self._begin_remote_backlog(context, value)
        elif remote is not None and signal == END:
            self._end_remote_backlog(context)
        elif remote is not None and signal in (OVERTAKING, IN_ORDER, MISSING):
            remote.on_signal(signal, value)
        else:
            self.violation(f"the backlog signal {signal} out of turn")

    def _begin_remote_backlog(self, context: int, source: int) -> None:
        queues = self.peer_table.queue_table.get(context)
        remote = self.remote_backlogs[context] = RemoteBacklog(self, queues, context, source)
        self.unsought[remote] = None
        if isinstance(queues.handler, (FreedHandler, RevokedHandler)):
            remote.discard()
        else:
            queues.backlogs[source] = remote
        self._seek_if_stalled()

    def _end_remote_backlog(self, context: int) -> None:
        remote = self.remote_backlogs.pop(context)
        self.unsought.pop(remote, None)
        remote.end()

    def _on_cancel(self, token: int) -> None:
        message = self.arriving.get(token)
        if message is None or message.target is not None:
            return  # the send ends anyway, since its payload was asked for or turned down
        unmatched = message.waiting
        if unmatched:
            self.peer_table.queue_table.get(message.context).unexpected.remove(message)
        elif message.order < 0:
            remote = self.remote_backlogs[message.context]
            unmatched = bool(remote.take_unmatched(partial(operator.is_, message)))
        if unmatched:
            del self.arriving[token]
            message.refund()
        self.send_control(CANCEL_REPLY, token, unmatched, None)

    def _on_farewell(self, failed: bool) -> None:
        self._gone(partial(_died, "it left with an error") if failed else _left, failed)
        for remote in list(self.remote_backlogs.values()):
            if remote.seeking:
                remote.seek_afresh()  # from now on it says if it has no such message

    def _streaming(self, frame: Header, nbytes: int) -> IncomingMessage | None:
        message = self.arriving.get(frame.token)
        if message is None and self.peer_table.leaving:
            return None
        if message is None or message.target is None or nbytes > message.size - message.landed:
            self.violation("data that nobody asked for")
            return None
        return message

    def landing(self, header: Span, nbytes: int) -> memoryview | None:
        message = self.arriving.get(token_of(header))
        if message is None or message.target is None or nbytes > message.size - message.landed:
            return None  # `deliver` then deals with it
        if message.target.nbytes < message.size:
            return None  # a scattered buffer is filled from whole frames
        return message.target.view(message.landed, nbytes)

    def landed(self, header: Span, nbytes: int) -> None:
        message = self.arriving[token_of(header)]
        message.add_landed(nbytes)

    def violation(self, what: str) -> None:
        """Cut off a peer that broke the protocol."""
        self.cut(f"it sent {what}")

    def cut(self, reason: str) -> None:
        """End the vc from our side."""
        if self.vc is not None and not self.ended:
            self.transport.vc_destroy(self.vc)
        self.heard = True
        self.pauses_heard = 0
        self.closed(reason)

    def dismiss(self) -> None:
        """End an open vc in good order, because this rank is leaving."""
        assert self.vc is not None
        self.dismissed = self.blocked = True
        self.transport.vc_terminate(self.vc)

    def on_notice(self, left: bool) -> None:
        """The launcher says that the peer is gone."""
        self.reported_left = left
        if not left:
            self.cut("its process ended, or left with an error")
        elif self.vc is None or self.ended:
            self.ended = True
            self._gone(_left, False)
        elif not self.vc.open:
            self.transport.vc_terminate(self.vc)

    def closed(self, reason: str) -> None:
        if self.held and self.pauses_heard == 2:
            self.rested = True
            self.vc = None
            return
        self.ended = self.blocked = True
        self.control.clear()
        self.farewell_due = False
        death = partial(_died, reason)
        if self.reported_left:
            self._gone(_left, False)
        elif self.dismissed or (self.peer_table.leaving and not self.heard):
            self._gone(partial(_parted, reason), False)  # this says nothing of the peer's health
        elif self.heard:
            self._gone(death, True)
        elif REFUSED in reason and self.peer_table.lacks_notice_of(self):
            self._gone(_absent, False)  # had it died, such a launcher would have ended the job
        else:
            self.engine.call_later(NOTICE_WAIT, partial(self._gone, death, True))
        self.unfinished = None
        self.lose_arriving(death if self.gone_error is None else self.gone_error)
        for context in list(self.remote_backlogs):
            self._end_remote_backlog(context)
        self.budget.give_back(max(0, self.lent))
        self.lent = 0

    def lose_arriving(self, loss: Refusal) -> None:
        """Give up on every payload that the peer still holds."""
        arriving, self.arriving = self.arriving, {}
        for message in arriving.values():
            message.lose(loss)

    def _gone(self, refusal: Refusal, died: bool) -> None:
        if self.gone_error is None:
            self.died = died
            self.peer_table.anyone_gone = True
            self.refuse(refusal)
            self.peer_table.peer_gone(self)


def revoked_error(operation: Operation) -> RevokedError:
    """The error of an operation on a revoked communicator."""
    return RevokedError(
        f"{operation.describe()}: the communicator was revoked; Shrink() gives one to go on with"
    )


def is_moving(message: IncomingMessage) -> bool:
    """Whether the payload of a message that is still arriving has been asked for."""
    return message.target is not None


def _other_rank(operation: Any) -> Any:
    message = getattr(operation, "message", None)
    return operation.source if message is None else message.source


def _left(operation: Operation) -> BaseException:
    return PeerLeftError(f"{operation.describe()}: rank {_other_rank(operation)} has left the job")


def _absent(operation: Operation) -> BaseException:
    return PeerLeftError(f"{_left(operation)}, or its process has ended: it refuses connections")


def _died(reason: str, operation: Operation) -> BaseException:
    rank = _other_rank(operation)
    return ProcFailedError(f"{operation.describe()}: rank {rank} died ({reason})", [rank])


def _parted(reason: str, operation: Operation) -> BaseException:
    return MPIError(
        f"{operation.describe()} did not complete: this rank left the job ({reason})",
        ErrorClass.PENDING,
    )


def _unreachable(reason: str, operation: Operation) -> BaseException:
    return MPIError(f"{operation.describe()}: {reason}")
