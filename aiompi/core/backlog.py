"""Flow control for envelopes: sends that the receiver has no room for wait at their sender.

A sender that is out of credit keeps further sends in a `Backlog`, with one queue a context. They
leave in order as credit returns. If the receiver has none to give, its `RemoteBacklog` asks for
what its receives and probes wait for, so a full budget hides no message. The two ends exchange
BACKLOG frames, each about one context:

==========  ========  ==========================================================================
signal      from      meaning
==========  ========  ==========================================================================
BEGIN       sender    Sends are waiting here.
END         sender    None is waiting any more.
SEEK        receiver  Send the earliest envelope with this tag, now or once there is one.
FORGET      receiver  Forget every SEEK.
OVERTAKING  sender    The next envelope has this place in the queue, and earlier ones still wait.
IN_ORDER    sender    The next envelope has this place, and no earlier one waits.
MISSING     sender    After its CLOSE frame: no message with this tag will come.
==========  ========  ==========================================================================

Each envelope ends the SEEKs for its tag and for ``ANY_TAG``, at both ends. Messages with one tag
never overtake each other. One that has overtaken others is hidden from ``ANY_TAG`` until those
have arrived, so matching gives the same result as if every envelope had come in order.
"""

from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakValueDictionary

from aiompi.core.constants import ANY_SOURCE, ANY_TAG
from aiompi.core.matching import Entry, MatchQueue
from aiompi.core.message import IncomingMessage
from aiompi.core.operation import ErrorFactory
from aiompi.core.receive import ReceiveQueues
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, FrameWriter

BEGIN, END, SEEK, FORGET, OVERTAKING, IN_ORDER, MISSING = range(7)
NO_TAG = -2
"""No message has it, so only a receive with ``ANY_TAG`` fits it."""
SPARE_SEEKS = 1024
"""How many SEEKs may outlive their receives before the receiver sends FORGET and starts again."""


class BacklogOwner(Protocol):
    """What a `Backlog` needs of its `aiompi.core.send_queue.SendQueue`, which describes these."""

    close_sent: bool

    def can_send_envelope(self, flags: int) -> bool: ...
    def put_from_backlog(self, send: Send, overtakes: bool) -> bool: ...
    def flush(self) -> None: ...
    def flush_soon(self) -> None: ...
    def on_backlog_empty(self) -> None: ...


class BacklogPeer(Protocol):
    """What a `RemoteBacklog` needs of its `aiompi.core.peer.Peer`, which describes these."""

    gone_error: ErrorFactory | None

    def fail_receives(self) -> None: ...


class ContextBacklog:
    """The waiting sends of one context."""

    def __init__(self, context: int) -> None:
        self.context = context
        self.sends = MatchQueue(False)
        self.last_place = 0
        self.sought: set[int] = set()
        self.announced: tuple[int, int] | None = None
        """The latest OVERTAKING or IN_ORDER. From the first on, every envelope needs one."""


class Backlog:
    """The sends to one peer that wait for credit. Their envelopes have not left."""

    def __init__(self, owner: BacklogOwner, writer: FrameWriter) -> None:
        self.owner = owner
        self.writer = writer
        self.queues: OrderedDict[int, ContextBacklog] = OrderedDict()
        self.entries: dict[Send, Entry] = {}
        self.due: deque[tuple[ContextBacklog, int]] = deque()
        """The SEEKs that may have an answer now."""

    def add(self, send: Send) -> None:
        """Keep ``send`` behind the others of its context."""
        queue = self.queues.get(send.context)
        if queue is None:
            queue = self.queues[send.context] = ContextBacklog(send.context)
            self.writer.send_signal(BEGIN, send.context, send.rank)
        queue.last_place += 1
        entry = self.entries[send] = Entry(send, send.tag, queue.last_place)
        send.leave_backlog = self.remove
        queue.sends.add(entry)
        if send.tag in queue.sought:
            self.due.append((queue, send.tag))
            self.owner.flush_soon()

    def remove(self, send: Send) -> None:
        """Remove a send that has left or was cancelled, if it is here."""
        entry = self.entries.pop(send, None)
        if entry is None:
            return
        send.leave_backlog = None
        queue = self.queues[send.context]
        queue.sends.remove(entry)
        if queue.sends.count == 0:
            del self.queues[queue.context]
            queue.sought.clear()
            self.writer.send_signal(END, queue.context, 0)
            if not self.queues:
                self.owner.on_backlog_empty()

    def on_signal(self, signal: int, context: int, tag: int) -> None:
        """Take a SEEK or a FORGET. One that was sent before the END arrived needs no answer."""
        queue = self.queues.get(context)
        if queue is not None and signal == FORGET:
            queue.sought.clear()
        elif queue is not None:
            queue.sought.add(tag)
            self.due.append((queue, tag))
            self.owner.flush()

    def step(self) -> bool:
        """Answer one SEEK, or send one envelope that has credit. False if there is none."""
        if self.due:
            queue, tag = self.due.popleft()
            if tag in queue.sought and not self._answer(queue, tag):
                self.due.appendleft((queue, tag))
            return True
        queue = next(iter(self.queues.values()))
        first: Any = queue.sends.find(ANY_SOURCE, ANY_TAG)
        if not self.owner.can_send_envelope(first.item.flags):
            return False
        self.queues.move_to_end(queue.context)
        self._put(queue, first)
        return True

    def _answer(self, queue: ContextBacklog, tag: int) -> bool:
        entry: Any = queue.sends.find(ANY_SOURCE, tag)
        if entry is not None:
            return self._put(queue, entry)
        if self.owner.close_sent:
            queue.sought.remove(tag)
            self.writer.send_signal(MISSING, queue.context, tag)
        return True

    def _put(self, queue: ContextBacklog, entry: Entry) -> bool:
        """False if the transport has no room."""
        send = entry.item
        # Collectives never receive with ANY_TAG, so the order among their tags does not matter.
        overtakes = not (send.flags & COLLECTIVE or entry is queue.sends.find(ANY_SOURCE, ANY_TAG))
        if overtakes or queue.announced is not None:
            signal = OVERTAKING if overtakes else IN_ORDER
            if queue.announced != (signal, entry.order):
                queue.announced = (signal, entry.order)
                self.writer.send_signal(signal, queue.context, entry.order)
        if not self.owner.put_from_backlog(send, overtakes):
            return False
        queue.sought -= {entry.tag, ANY_TAG}
        self.remove(send)
        return True


class RemoteBacklog:
    """What a receiver knows of the sends that wait at ``peer`` in one context.

    An *overtaker* is a message that has arrived before earlier ones. Until those have come, its
    ``order`` is minus its place in the backlog.
    """

    def __init__(
        self,
        peer: BacklogPeer,
        writer: FrameWriter,
        find_queues: Callable[[], ReceiveQueues],
        context: int,
        source: int,
    ) -> None:
        self.peer = peer
        self.writer = writer
        self.find_queues = find_queues
        """Gives other queues than ``queues`` once the context has been freed."""
        self.queues = find_queues()
        self.context = context
        self.source = source
        self.seeking = False
        """True if the sender has run out of credit. Until then it sends without a SEEK."""
        self.discarding = False
        self.sought: set[int] = set()
        self.missing: set[int] = set()
        self.announced = (IN_ORDER, 0)
        self.reached = 0
        """The place up to which nothing waits at the sender."""
        self.overtakers: WeakValueDictionary[int, IncomingMessage] = WeakValueDictionary()
        """By place. Matched ones are here too, since a cancelled receive puts its message back."""
        self.unmatched = MatchQueue(False)
        """The overtakers that wait for a receive."""
        self.deferred: set[int] = set()
        """The tags of those that an earlier receive with ``ANY_TAG`` may turn out to get."""
        self.review_due = False

    def on_signal(self, signal: int, value: int) -> None:
        """Take an OVERTAKING, an IN_ORDER or a MISSING."""
        if signal == MISSING:
            self.sought.discard(value)
            self.missing.add(value)
            self._review_soon()
        else:
            self.announced = (signal, value)

    def arrive(self, message: IncomingMessage, keep: bool) -> None:
        """Take an envelope from the backlog. Unless ``keep``, its message is dropped."""
        tag, (signal, place) = message.tag, self.announced
        ended = self.sought & {tag, ANY_TAG}
        self.sought -= ended
        if signal == IN_ORDER:
            self._catch_up(place)
        if self.discarding:
            self.find_queues().arrive(message)
        elif keep and signal == IN_ORDER:
            self.queues.arrive(message)
        elif keep:
            message.order = -place
            self.overtakers[place] = message
            self.add_unmatched(message)
        else:
            message.drop()
        # Each receive with ANY_TAG brings another envelope, so one look after the last is enough.
        if self.deferred and self.queues.posted.find(self.source, NO_TAG) is None:
            ended |= self.deferred
            self.deferred.clear()
        for each in ended:
            self.serve(each)

    def add_unmatched(self, message: IncomingMessage) -> None:
        """Take an overtaker that is new, or that a cancelled receive has put back."""
        self.unmatched.add(Entry(message, message.tag, -message.order))
        self.serve(message.tag)

    def take_unmatched(self, chosen: Callable[[IncomingMessage], bool]) -> list[IncomingMessage]:
        """Remove the ``chosen`` overtakers that wait for a receive."""
        entries = [entry for entry in self.unmatched.entries() if chosen(entry.item)]
        for entry in entries:
            self.unmatched.remove(entry)
        return [entry.item for entry in entries]

    def _catch_up(self, place: int) -> None:
        """Nothing before ``place`` waits at the sender, so its overtakers become ordinary."""
        places: Any = range(self.reached + 1, place)
        if place - self.reached > len(self.overtakers):
            places = sorted(each for each in self.overtakers if each < place)
        self.reached = max(self.reached, place)
        for each in places:
            message = self.overtakers.pop(each, None)
            if message is None:
                continue
            first: Any = self.unmatched.find(ANY_SOURCE, ANY_TAG)
            if first is not None and first.item is message:
                self.unmatched.remove(first)
                self.queues.arrive(message)
            else:
                message.order = self.queues.next_order()

    def _first_with(self, tag: int) -> Any:
        return None if tag == ANY_TAG else self.unmatched.find(ANY_SOURCE, tag)

    def serve(self, tag: int) -> None:
        """Give the receives and probes for ``tag`` their overtakers, or ask the sender for one."""
        posted, probes = self.queues.posted, self.queues.probes
        while (entry := self._first_with(tag)) is not None:
            receive = self.queues.find_receive(self.source, tag)
            if receive is None:
                self.queues.finish_probes(entry.item)
                return
            if receive.tag == ANY_TAG:
                self.deferred.add(tag)
                return
            self.unmatched.remove(entry)
            receive.unpost()
            receive.bind(entry.item)
        pattern = NO_TAG if tag == ANY_TAG else tag
        if (
            self.discarding
            or posted.find(self.source, pattern)
            or probes.find(self.source, pattern)
        ):
            self._seek(tag)

    def peek(self, tag: int) -> IncomingMessage | None:
        """The overtaker that a new receive for ``tag`` would get. If there is none, ask for one."""
        entry = self._first_with(tag)
        if entry is None:
            self._seek(tag)
        elif self.queues.posted.find(self.source, tag) is None:
            message: IncomingMessage = entry.item
            return message
        return None

    def _seek(self, tag: int) -> None:
        if not self.seeking or tag in self.sought or tag in self.missing:
            return
        receives = self.queues.posted.count + self.queues.probes.count
        if len(self.sought) > 2 * receives + SPARE_SEEKS:
            self.writer.send_signal(FORGET, self.context, 0)
            self.seek_again()
        if tag not in self.sought:
            self.sought.add(tag)
            self.writer.send_signal(SEEK, self.context, tag)

    def seek_again(self) -> None:
        """Ask for all that is being waited for."""
        self.seeking = True
        self.sought.clear()
        receives = [
            each
            for each in self.queues.waiting_receives()
            if each.peer_rank in (self.source, ANY_SOURCE)
        ]
        for tag in [ANY_TAG] if self.discarding else dict.fromkeys(each.tag for each in receives):
            self.serve(tag)

    def may_supply(self, tag: int) -> bool:
        """True if a sender that is leaving may still have a message for ``tag``."""
        leaving = self.peer.gone_error is not None
        return leaving and (tag not in self.missing or self._first_with(tag) is not None)

    def discard(self) -> None:
        """The context is freed or revoked: have every envelope come, to be dropped."""
        self._catch_up(max(self.overtakers, default=0) + 1)
        self.discarding = True
        self._seek(ANY_TAG)

    def end(self) -> None:
        """No more envelopes will come from this backlog."""
        self.seeking = False
        self._catch_up(max(self.overtakers, default=0) + 1)
        self.queues.backlogs.pop(self.source, None)
        self._review_soon()

    def _review_soon(self) -> None:
        """Fail the receives that only `may_supply` had kept waiting."""
        if self.peer.gone_error is not None and not self.review_due:
            self.review_due = True
            self.writer.engine.call_later(0, self._review)

    def _review(self) -> None:
        self.review_due = False
        self.peer.fail_receives()
