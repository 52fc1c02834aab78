"""Leaving in good order: say farewell, flush what a live peer may still take, end every vc."""

import logging
from collections import Counter

from aiompi.core.diagnosis import summarise
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.sending import Send
from aiompi.core.wire import COLLECTIVE, NOTICE
from aiompi.errors import PeerLeftError

log = logging.getLogger("aiompi")

CHECK_INTERVALS = (50e-6, 0.02)
"""The shortest and the longest time between two looks at what is left to flush."""
ANNOUNCE_AFTER = 0.25
"""A flush that takes this long may be waiting for a rank that has not heard of the leave."""


class Departure(Operation):
    """Done when closing the rank would lose nothing."""

    def __init__(self, owner: Rank) -> None:
        super().__init__(owner.engine, "leave", owner.identity.rank, 0, 0)
        self.owner = owner
        self.unsent: list[Send] = []

    def arguments(self) -> str:
        return ""

    def begin(self) -> None:
        """Stop receiving, and start to flush."""
        owner = self.owner
        if owner.desk is not None:
            owner.desk.on_leave()
        owner.stop_receiving("this rank left the job")
        owner.waits[self] = None
        for peer in list(owner.peers.values()):
            self.unsent += [send for send in peer.live_sends() if not send.flags & NOTICE]
            if peer.vc is not None and peer.vc.open:
                peer.farewell_due = True
                peer.flush()
        if owner.guests is not None:
            owner.guests.take_leave()
        self._check(CHECK_INTERVALS[0])
        if not self.done:
            self.engine.call_later(ANNOUNCE_AFTER, self._announce)

    def _announce(self) -> None:
        """Call the ranks that have no vc, which else would learn only when the flush is over."""
        owner = self.owner
        if self.done or owner.closed:
            return
        for rank in range(owner.size):
            peer = owner.peer(owner.identity.job << 32 | rank)
            if rank != self.rank and peer.vc is None and peer.refusal is None:
                peer.connect()  # a vc that opens now begins with the farewell

    def _check(self, interval: float) -> None:
        self.look()
        if not self.done:
            later = min(2 * interval, CHECK_INTERVALS[1])
            self.engine.call_later(interval, lambda: self._check(later))

    def look(self) -> None:
        """End each vc that is flushed, and finish once all have ended."""
        if self.done:
            return
        ended = [self._has_ended(peer) for peer in list(self.owner.peers.values())]
        if all(ended) and (self.owner.guests is None or self.owner.guests.let_go()):
            self.finish(None)

    def _has_ended(self, peer: Peer) -> bool:
        if peer.vc is None or peer.ended:
            return True
        if not peer.vc.open:
            return peer.is_flushed()
        if not peer.dismissed and peer.is_flushed():
            peer.dismiss()
        return False

    def log_losses(self) -> None:
        """Say what this rank was sent and never received, and what it sent and nobody took."""
        if unmatched := self.owner.unmatched():
            log.warning("rank %d left, and never received %s", self.rank, summarise(unmatched))
        untaken = Counter(
            f"to rank {send.source} with tag {send.tag}"
            for send in self.unsent
            if not (send.flags & COLLECTIVE or send.delivered)
        )
        if untaken:
            log.warning(
                "rank %d left, and its peers never received %s", self.rank, summarise(untaken)
            )
        for send in self.unsent:
            if send.error is not None and not isinstance(send.error, PeerLeftError):
                log.warning("the first send that failed in the flush: %s", send.error)
                break
