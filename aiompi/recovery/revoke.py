"""Revoking a context: failing its operations here, and getting the word to every living member.

A rank that learns of it tells the members 1, 2, 4, ... places after itself, passing over those that
are gone, and does so anew when one goes. Each answers in kind. So as long as one rank that knows is
alive, the word goes all the way round. A rank that is about to lose the context before its
successor has answered tells everyone.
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
    for posting in context.queues.waiting_receives():
        context.fail_if_unmatchable(posting)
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
    # Its receiver may have matched it, and is then owed the rest.
    detachment, fail = send.detach(), partial(send.abandon, revoked_error(send))
    if detachment.done:
        fail()
    else:
        detachment.watch(fail)


class Revocation:
    """The spreading of the word, from this rank."""

    def __init__(self, context: Context) -> None:
        self.owner = Rank.of(context)
        self.identifier = context.id
        spanning = context.both or context
        self.rank_map, self.rank = spanning.rank_map, spanning.rank
        self.told: set[Peer] = set()
        self.heard: set[Peer] = set()
        self.passed: set[Peer] = set()
        """The members that have freed the context or not yet made it, and so tell nobody."""

    def _first_from(self, distance: int) -> Peer | None:
        size = self.rank_map.size
        for step in range(distance, size):
            peer = self.rank_map.peer((self.rank + step) % size)
            if peer.gone_error is None and peer not in self.passed:
                return peer
        return None

    def tell(self, peer: Peer) -> None:
        """Tell a member, once."""
        if peer not in self.told:
            self.told.add(peer)
            control_messages.post([peer], control_messages.REVOKE, self.identifier)

    def spread(self) -> None:
        """Tell those that are now ours to tell."""
        for power in range((self.rank_map.size - 1).bit_length()):
            if (peer := self._first_from(1 << power)) is not None:
                self.tell(peer)

    def tell_connected(self) -> None:
        """Tell those that hear it even if this rank dies in the next instant."""
        owner, members = self.owner, set(self.rank_map.members)
        for process, peer in list(owner.connections.peers.items()):
            if process in members and process != owner.process and peer.vc and peer.vc.open:
                self.tell(peer)

    def hand_over(self) -> None:
        """This rank will look after it no longer."""
        successor = self._first_from(1)
        if successor is not None and successor not in self.heard:
            for rank in range(self.rank_map.size):
                if rank != self.rank:
                    self.tell(self.rank_map.peer(rank))
