"""Revoking a context: failing its operations on this rank, and notifying every living member.

A rank that learns of a revocation notifies the members 1, 2, 4, ... places after itself. It skips
those that are gone, and starts again when another one goes. Each of them answers with a REVOKE of
its own. So every member is reached as long as one rank that knows is alive. A rank that frees the
context, or leaves, before its successor has answered notifies all members.
"""

from functools import partial

from aiompi.core.context import Context
from aiompi.core.dispatch import RevokedHandler
from aiompi.core.operation import revoked_error
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.send import Send
from aiompi.recovery import control_messages


def revoke_here(context: Context) -> None:
    """Fail what is pending in ``context`` and its dependents, and whatever starts there later."""
    if context.revoked:
        return
    peer_table = context.peer_table
    context.revoked = context.restricted = peer_table.anyone_gone = True
    calls = [] if context.collectives is None else context.collectives.pending()
    for identifier in (context.id, context.id + 1):
        peer_table.queue_table.revoke(identifier, RevokedHandler())
    for operation in calls:
        operation.abandon(revoked_error(operation))
    for receive in context.queues.waiting_receives():
        context.fail_if_unmatchable(receive)
    for peer in list(Rank.of(context).connections.peers.values()):
        for send in peer.send_queue.active_sends():
            if send.context == context.id and not (send.done or send.cancelled):
                _fail_send(peer, send)
    for dependent in context.dependents:
        if not dependent.freed:
            revoke_here(dependent)


def _fail_send(peer: Peer, send: Send) -> None:
    if not send.is_envelope_sent():
        send.abort(revoked_error(send))
        return
    # Its receiver may have matched it, and must then get the rest of it.
    copy, fail = send.detach(), partial(send.abandon, revoked_error(send))
    if copy.done:
        fail()
    else:
        copy.watch(fail)


class Revocation:
    """This rank's part in spreading one revocation."""

    def __init__(self, context: Context) -> None:
        self.owner = Rank.of(context)
        self.identifier = context.id
        whole = context.both or context
        self.rank_map, self.rank = whole.rank_map, whole.rank
        self.notified: set[Peer] = set()
        self.acknowledged: set[Peer] = set()
        self.passed: set[Peer] = set()
        """The members that have freed the context or not yet created it. They notify nobody."""

    def _first_from(self, distance: int) -> Peer | None:
        size = self.rank_map.size
        for step in range(distance, size):
            peer = self.rank_map.peer((self.rank + step) % size)
            if peer.gone_error is None and peer not in self.passed:
                return peer
        return None

    def notify(self, peer: Peer) -> None:
        """Send REVOKE to a member, once."""
        if peer not in self.notified:
            self.notified.add(peer)
            control_messages.post([peer], control_messages.REVOKE, self.identifier)

    def spread(self) -> None:
        """Notify the first living member at each distance that is a power of two."""
        for power in range((self.rank_map.size - 1).bit_length()):
            if (peer := self._first_from(1 << power)) is not None:
                self.notify(peer)

    def notify_connected(self) -> None:
        """Notify each connected member. They then know even if this rank dies at once."""
        owner, members = self.owner, set(self.rank_map.members)
        for process, peer in list(owner.connections.peers.items()):
            if process in members and process != owner.process and peer.vc and peer.vc.open:
                self.notify(peer)

    def hand_over(self) -> None:
        """This rank stops taking part. Notify all members, unless its successor has answered."""
        successor = self._first_from(1)
        if successor is not None and successor not in self.acknowledged:
            for rank in range(self.rank_map.size):
                if rank != self.rank:
                    self.notify(self.rank_map.peer(rank))
