"""Takes an envelope that has arrived to the receive queues of its context.

`QueueTable` finds those queues. `ReceiveFlow` is the receiver's side of flow control for one peer.
"""

import operator
from collections import deque
from functools import partial
from typing import Any

from aiompi.core.backlog import (
    BEGIN,
    END,
    IN_ORDER,
    MISSING,
    OVERTAKING,
    BacklogPeer,
    RemoteBacklog,
)
from aiompi.core.constants import ANY_SOURCE
from aiompi.core.credits import MESSAGE_OVERHEAD
from aiompi.core.message import Inbound, IncomingMessage
from aiompi.core.receive import MessageHandler, ReceiveQueues, new_queues
from aiompi.core.send import Send
from aiompi.core.wire import (
    COLLECTIVE,
    FAILED,
    FINISHED,
    NOTICE,
    RMA,
    SMALL,
)
from aiompi.datatypes.buffers import Buffer

REMEMBERED_CLOSINGS = 4096


class FreedHandler(MessageHandler):
    """Drops the messages of freed contexts. ``ranks`` has our rank in each of the latest."""

    def __init__(self) -> None:
        self.ranks: dict[int, int] = {}
        self.unmatched: dict[int, Any] = {}

    def admit(self, message: IncomingMessage) -> bool:
        if message.flags & FAILED:
            self.unmatched[message.context] = None
        elif message.flags & (COLLECTIVE | NOTICE) == COLLECTIVE:
            self.unmatched.setdefault(message.context, message)
        if message.flags == COLLECTIVE | NOTICE:  # its sender waits until we answer
            nothing = Buffer()
            nothing.element = message.element
            engine, rank = message.inbound.writer.engine, self.ranks[message.context]
            answer = Send(engine, "notice", rank, message.source, message.tag)
            answer.prepare(message.context, nothing, message.flags | FINISHED)
            answer.detail, answer.count = message.detail, message.count
            message.inbound.submit(answer)
        message.drop()
        return False


class RevokedHandler(MessageHandler):
    """Drops the messages of a revoked context, and fails the sends that wait for them."""

    def admit(self, message: IncomingMessage) -> bool:
        message.drop(revoked=True)
        return False


class QueueTable:
    """The `ReceiveQueues` of every context of one rank."""

    def __init__(self) -> None:
        self.by_context: dict[int, ReceiveQueues] = {}
        self.recent_context = -1
        self.recent = new_queues(-1)
        self.closed = new_queues(-1)
        """Stands in for the queues of every freed context."""
        self.closed.handler = self.freed = FreedHandler()
        self.closings: deque[int] = deque()
        """The keys of ``freed.ranks``, the oldest first. A dict is slow to find that one."""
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
                queues = self.by_context[key] = new_queues(context)
            self.recent_context, self.recent = context, queues
        return self.recent

    def close(self, context: int, rank: int) -> list[Any]:
        """Drop the messages of a context, and any that come late. Return those that waited."""
        self.recent_context = -1
        key: Any = context
        if key not in self.freed.ranks:
            self.closings.append(key)
        self.freed.ranks[key] = rank
        if len(self.freed.ranks) > REMEMBERED_CLOSINGS:
            oldest = self.closings.popleft()
            del self.freed.ranks[oldest]
            if self.unmatched and self.unmatched.get(oldest) is None:
                self.unmatched.pop(oldest, None)
        queues = self.by_context.pop(key, None)
        return [] if queues is None else self._drain(queues, self.freed)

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
        if not (queues.unexpected.count or queues.backlogs):
            return []
        for backlog in queues.backlogs_of(ANY_SOURCE):
            backlog.discard()
        messages = queues.unexpected.entries()
        for message in messages:  # all first, or the budget that one frees would fetch the next
            queues.unexpected.remove(message)
        for message in messages:
            handler.admit(message)
        return messages


class ReceiveFlow:
    """The credit that one peer has been given, and the backlogs that wait at that peer."""

    def __init__(self, peer: BacklogPeer, inbound: Inbound, queue_table: QueueTable) -> None:
        self.peer = peer
        self.inbound = inbound
        self.writer, self.budget = self.inbound.writer, self.inbound.budget
        self.queue_table = queue_table
        self.backlogs: dict[int, RemoteBacklog] = self.inbound.backlogs
        self.not_seeking: dict[RemoteBacklog, None] = {}
        """The backlogs that have not had to ask for an envelope yet."""

    def accept(self, message: IncomingMessage) -> bool:
        """Pass a new message on to matching. False if the peer had no credit for it."""
        self.inbound.credit -= message.charge
        if self.inbound.credit < 0:
            return False
        if message.flags & SMALL and message.size + MESSAGE_OVERHEAD > self.inbound.credit:
            self.inbound.widen(message.size + MESSAGE_OVERHEAD)
        keep = not message.is_aborted()
        if self.backlogs and self._is_from_backlog(message):
            self.backlogs[message.context].arrive(message, keep)
        elif keep:
            self.queue_table.get(message.context).arrive(message)
        else:
            message.drop()
        self.inbound.grant_credit()
        if self.backlogs:
            self._seek_if_stalled()
        return True

    def _is_from_backlog(self, message: IncomingMessage) -> bool:
        return message.context in self.backlogs and not message.flags & (NOTICE | RMA)

    def use_budget(self) -> bool:
        """Give credit to a peer with a backlog. False if the budget has no room for that yet."""
        if not self.backlogs or self.inbound.window < MESSAGE_OVERHEAD:
            return True
        return self.inbound.credit > self.inbound.window // 2 or self.inbound.grant_credit()

    def _seek_if_stalled(self) -> None:
        """A peer without credit sends from its backlog only what it is asked for."""
        if self.inbound.credit < MESSAGE_OVERHEAD:
            if self.inbound.window < MESSAGE_OVERHEAD:
                self.inbound.widen(MESSAGE_OVERHEAD)
            if not self.use_budget():
                self.budget.starved[self] = None
            while self.not_seeking and self.inbound.credit < MESSAGE_OVERHEAD:
                self.not_seeking.popitem()[0].seek_again()

    def on_signal(self, signal: int, context: int, value: int) -> bool:
        """Handle a BACKLOG frame about the peer's backlog. False if it breaks the protocol."""
        backlog = self.backlogs.get(context)
        if backlog is None and signal == BEGIN and value >> 31 == 0:
            self._begin_backlog(context, value)
        elif backlog is not None and signal == END:
            self._end_backlog(context)
        elif backlog is not None and signal in (OVERTAKING, IN_ORDER, MISSING):
            backlog.on_signal(signal, value)
        else:
            return False
        return True

    def on_return(self, amount: int) -> bool:
        """The peer has answered a recall. False if it gives back more credit than it has."""
        if not self.inbound.take_back(amount):
            return False
        if self.backlogs:
            self._seek_if_stalled()
        return True

    def _begin_backlog(self, context: int, source: int) -> None:
        find_queues = partial(self.queue_table.get, context)
        backlog = RemoteBacklog(self.peer, self.writer, find_queues, context, source)
        self.backlogs[context] = backlog
        self.not_seeking[backlog] = None
        if isinstance(backlog.queues.handler, (FreedHandler, RevokedHandler)):
            backlog.discard()
        else:
            backlog.queues.backlogs[source] = backlog
        self._seek_if_stalled()

    def _end_backlog(self, context: int) -> None:
        backlog = self.backlogs.pop(context)
        self.not_seeking.pop(backlog, None)
        backlog.end()

    def remove_unmatched(self, message: IncomingMessage) -> bool:
        """Take a message out of the queue where it waits. False if a receive has matched it."""
        if message.waiting:
            self.queue_table.get(message.context).unexpected.remove(message)
            return True
        return message.order < 0 and bool(
            self.backlogs[message.context].take_unmatched(partial(operator.is_, message))
        )

    def on_close_frame(self) -> None:
        """Ask again for what is waited for, because the peer now answers MISSING."""
        for backlog in list(self.backlogs.values()):
            if backlog.seeking:
                backlog.seek_again()

    def end(self) -> None:
        """The connection has ended. Take back the peer's credit."""
        for context in list(self.backlogs):
            self._end_backlog(context)
        self.inbound.credit = max(0, self.inbound.credit)
        self.inbound.take_back(self.inbound.credit)
