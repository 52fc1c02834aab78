"""Leaving in good order: say farewell, flush what a live peer may still take, end every vc.

A rank that has failed leaves in the same way, but its farewell says so, and it waits only for the
sends that its program was told are complete.
"""

import logging
from collections import Counter

from aiompi._util.wording import summarise
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer
from aiompi.core.rank import Rank
from aiompi.core.send import Send
from aiompi.core.wire import COLLECTIVE, NOTICE
from aiompi.errors import PeerLeftError
from aiompi.transports.table import stop_copies

log = logging.getLogger("aiompi")

CHECK_INTERVALS = (50e-6, 0.02)
"""The shortest and the longest time between two looks at what is left to flush."""
ANNOUNCE_AFTER = 0.25
"""A flush that takes this long may be waiting for a rank that has not heard of the leave."""
ANNOUNCE_FAILURE_AFTER = 0.05
"""Longer than TCP delays an acknowledgement, so that a failure seldom has to call every rank."""


class LeaveOperation(Operation):
    """Done when closing the rank would lose nothing."""

    def __init__(self, owner: Rank, failed: bool = False) -> None:
        super().__init__(owner.engine, "leave", owner.identity.rank, 0, 0)
        self.owner = owner
        self.after_error = failed
        self.unsent: list[Send] = []
        self.buffered: dict[Peer, list[Send]] | None = None
        """Once it waits only for completed sends: those that no transport has taken yet."""

    def arguments(self) -> str:
        return ""

    def begin(self) -> None:
        """Stop receiving, and start to flush."""
        owner = self.owner
        owner.peer_table.failed = self.after_error
        extensions = [] if self.after_error else list(owner.extensions.values())
        for extension in extensions:
            extension.before_leave()
        owner.stop_receiving("this rank left the job")
        owner.waits[self] = None
        for peer in list(owner.connections.peers.values()):
            self.unsent += [
                send for send in peer.send_queue.active_sends() if not send.flags & NOTICE
            ]
            if peer.vc is not None and peer.vc.open:
                peer.send_queue.close(self.after_error)
                peer.send_queue.flush()
        if self.after_error:
            self.wait_only_for_completed()
        for extension in extensions:
            extension.on_leave()
        self._check(CHECK_INTERVALS[0])
        if not self.done:
            delay = ANNOUNCE_FAILURE_AFTER if self.after_error else ANNOUNCE_AFTER
            self.engine.call_later(delay, self._announce)

    def wait_only_for_completed(self) -> None:
        """From now on, end each vc as soon as it has carried the sends that have completed."""
        self.buffered = {
            peer: [send for send in peer.send_queue.active_sends() if send.buffered]
            for peer in self.owner.connections.peers.values()
        }

    def _announce(self) -> None:
        """Call the ranks that have no vc, which else would learn only when the flush is over."""
        owner = self.owner
        if self.done or owner.closed:
            return
        for rank in range(owner.size):
            peer = owner.peer(owner.identity.job << 32 | rank)
            if rank != self.rank and peer.vc is None and peer.gone_error is None:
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
        ended = [self._has_ended(peer) for peer in list(self.owner.connections.peers.values())]
        extensions = self.owner.extensions.values() if self.buffered is None else ()
        if all(ended) and not any(each.delays_leave() for each in extensions):
            self.finish(None)

    def _has_ended(self, peer: Peer) -> bool:
        if peer.ended or (peer.vc is None and peer not in self.owner.connections.postponed):
            return True
        if peer.vc is None or not peer.vc.open:
            return self._is_flushed(peer)
        if not peer.dismissed and self._is_flushed(peer):
            stop_copies([send.copy for send in peer.send_queue.active_sends()])
            peer.dismiss()
        return False

    def _is_flushed(self, peer: Peer) -> bool:
        if self.buffered is None:
            return peer.send_queue.is_flushed()
        sends = self.buffered.get(peer, [])
        while sends and not sends[-1].is_active():
            sends.pop()
        return not sends

    def _unreceived(self) -> Counter[str]:
        """The point-to-point messages that wait for a receive, by source and tag."""
        return Counter(
            f"from rank {message.source} with tag {message.tag}"
            for identifier, queues in self.owner.peer_table.queue_table.by_context.items()
            if identifier % 2 == 0
            for message in queues.unexpected.entries()
        )

    def log_losses(self) -> None:
        """Say what this rank was sent and never received, and what it sent and nobody took."""
        if self.after_error:  # its error is news enough, but for what it has promised to deliver
            self.unsent = [send for send in self.unsent if send.buffered]
        elif unmatched := self._unreceived():
            log.warning("rank %d left, and never received %s", self.rank, summarise(unmatched))
        untaken = Counter(
            f"to rank {send.peer_rank} with tag {send.tag}"
            for send in self.unsent
            if not (send.flags & COLLECTIVE or send.is_delivered())
        )
        if untaken:
            log.warning(
                "rank %d left, and its peers never received %s", self.rank, summarise(untaken)
            )
        peers = self.owner.connections.peers.values()
        if late := [str(peer.identity.rank) for peer in peers if peer.dismissed and not peer.ended]:
            log.warning(
                "rank %d left before rank %s had read all that it sent; see AIOMPI_GRACE",
                *(self.rank, ", ".join(late)),
            )
        for send in self.unsent:
            if send.error is not None and not isinstance(send.error, PeerLeftError):
                log.warning("the first send that failed in the flush: %s", send.error)
                break
