"""`Closings`: ends the receives of one side when the other frees or disconnects a communicator.

It covers the communicators of ``Accept`` and ``Connect``, and all that span jobs. Their two sides
are separate programs, so neither knows when the other is finished.

A rank that closes one sends CLOSING to the members that it is connected to, after its last message.
It opens no connection for that. Instead, a rank that first waits for a member sends it WAITING,
which connects the two, and gets a CLOSING if that has been missed.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi.core.constants import ANY_SOURCE
from aiompi.core.context import Context, RankMap
from aiompi.core.context_table import RankExtension
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.errors import PeerLeftError
from aiompi.recovery.control_messages import CLOSING, WAITING, post

OPEN, DISCONNECTING, FREED = range(3)
"""A ``Disconnect`` still takes part in its own collectives. If it is cancelled, OPEN follows."""
CHECK_INTERVALS = (1e-3, 0.25)
"""The shortest and the longest time between two checks of whether the last message has left."""


class Closings(RankExtension):
    """Created by the first communicator or control message that needs it."""

    def __init__(self, owner: Rank) -> None:
        self.owner = owner
        self.theirs: dict[Context, dict[int, int]] = {}
        """For each covered context, the state of each process that has closed it."""
        self.ours: dict[Context, int] = {}
        """The state that this rank has announced, unless that is OPEN."""
        self.due: dict[Context, int] = {}
        """The state that it will announce once its last message has left."""

    @classmethod
    def of(cls, owner: Rank) -> "Closings":
        """The instance of ``owner``, created on first use."""
        found = owner.extension(cls)
        if found is None:
            found = owner.extensions[cls] = cls(owner)
        return found

    def cover(self, context: Context) -> None:
        """Begin to cover a new context. All of its members must."""
        if context not in self.theirs:
            self.theirs[context] = {}
            for each in {context, context.both or context}:
                each.on_wait = partial(self._on_wait, context, each.targets, set(), each.on_wait)

    def _on_wait(
        self,
        context: Context,
        targets: RankMap,
        asked: set[int],
        connect: Callable[[int], None] | None,
        source: int,
    ) -> None:
        if connect is not None:
            connect(source)
        if source not in asked:
            asked.add(source)
            # A wildcard that this rank itself could match never ends.
            everyone = () if self.owner.process in targets.members else range(targets.size)
            for peer in map(targets.peer, everyone if source == ANY_SOURCE else [source]):
                if peer.vc is not None or peer.identity.job == self.owner.identity.job:
                    post([peer], WAITING, context.id)
        if self.theirs.get(context):
            self._fail_receives(context)

    def announce(self, context: Context, state: int) -> None:
        """Tell the other members of this rank's new state, after the messages that it has sent."""
        if context in self.theirs:
            self.due[context] = state
            self._announce_if_sent(context, CHECK_INTERVALS[0])

    def _announce_if_sent(self, context: Context, interval: float) -> None:
        if context not in self.due or self.owner.closed:
            return
        whole, known = context.both or context, self.owner.connections.peers
        peers = [known[each] for each in whole.rank_map.members if each in known]
        peers = [peer for peer in peers if peer.vc is not None]
        state = self.due[context]
        busy = state == FREED and whole.collectives is not None and not whole.collectives.is_idle()
        if busy or any(_has_unsent(peer, context) for peer in peers):
            later = min(2 * interval, CHECK_INTERVALS[1])
            self.owner.engine.call_later(interval, partial(self._announce_if_sent, context, later))
            return
        del self.due[context]
        if context in self.theirs:
            self.ours[context] = state
        post(peers, CLOSING, context.id, state)

    def on_waiting(self, peer: Peer, identifier: int) -> None:
        """Handle a WAITING."""
        context = self.owner.contexts.get(identifier)
        if context in self.ours:
            post([peer], CLOSING, identifier, self.ours[context])
        elif self.owner.peer_table.queue_table.is_closed(identifier) and not any(
            each.id == identifier for each in self.due
        ):
            post([peer], CLOSING, identifier, FREED)

    def on_closing(self, peer: Peer, identifier: int, state: int) -> None:
        """Handle a CLOSING."""
        context = self.owner.contexts.get(identifier)
        if context in self.theirs:
            self.theirs[context][peer.process] = state
            self._fail_receives(context)

    def _fail_receives(self, context: Context) -> None:
        """Fail what waits only for members that have closed ``context``, or are gone."""
        if context not in self.theirs:
            return
        states, whole = self.theirs[context], context.both or context
        if context.queues.handler is None:  # a window deals with its own receives
            self._fail_in(context.queues, context.targets, states, DISCONNECTING)
        collectives = self.owner.peer_table.queue_table.by_context.get(whole.id + 1)
        if collectives is not None:
            self._fail_in(collectives, whole.targets, states, FREED)

    def _fail_in(self, queues: Any, targets: RankMap, states: dict[int, int], least: int) -> None:
        def has_closed(rank: int) -> bool:
            return states.get(targets.members[rank], OPEN) >= least

        def is_silent(rank: int) -> bool:
            return has_closed(rank) or targets.peer(rank).gone_error is not None

        for receive in queues.waiting_receives():
            source, ranks = receive.peer_rank, range(targets.size)
            if source == ANY_SOURCE:
                who = "every rank of the other group"
                hopeless = any(map(has_closed, ranks)) and all(map(is_silent, ranks))
            else:
                who, hopeless = f"rank {source}", has_closed(source)
            if hopeless and receive.waiting:
                why = f"its communicator was disconnected or freed by {who}"
                receive.abandon(PeerLeftError(f"{receive.describe()}: {why}"))

    def on_peer_gone(self) -> None:
        for context in filter(self.theirs.get, self.theirs):
            self.owner.engine.call_later(0, partial(self._fail_receives, context))

    def on_free(self, context: Context) -> None:
        self.announce(context, FREED)

    def on_forget(self, context: Context) -> None:
        self.theirs.pop(context, None)
        self.ours.pop(context, None)


def _has_unsent(peer: Peer, context: Context) -> bool:
    """Whether an envelope of ``context`` has yet to leave, which a CLOSING might overtake."""
    identifiers = context.id, (context.both or context).id + 1
    return any(
        send.context in identifiers and not send.is_envelope_sent()
        for send in peer.send_queue.active_sends()
    )
