"""Leaving a job: send CLOSE, flush the sends, and close each connection.

A rank that has failed leaves in the same way. But its CLOSE reports the failure, and it waits only
for the sends that its program was told are complete.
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
"""The shortest and the longest time between two checks of what is left to flush."""
ANNOUNCE_AFTER = 0.25
"""A flush that takes this long may be waiting for a rank that does not know of the leave."""
ANNOUNCE_FAILURE_AFTER = 0.05
"""Longer than TCP's delayed acknowledgement, so that a failure seldom connects to every rank."""


class LeaveOperation(Operation):
    """Completes when closing the rank would lose nothing."""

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
        """From now on, close each connection once it has carried the completed sends."""
        self.buffered = {
            peer: [send for send in peer.send_queue.active_sends() if send.buffered]
            for peer in self.owner.connections.peers.values()
        }

    def _announce(self) -> None:
        """Tell the other ranks, or they would learn of the leave only after the flush."""
        owner = self.owner
        if self.done or owner.closed:
            return
        if not self.after_error:
            # The ranks that wait for this one then connect. Without notices they have done so.
            if owner.notices is not None:
                owner.notices.announce_leave()
            return
        for rank in range(owner.size):  # a death concerns every rank
            peer = owner.peer(owner.identity.job << 32 | rank)
            if rank != self.rank and peer.vc is None and peer.gone_error is None:
                peer.connect()  # a connection that opens now starts with CLOSE

    def _check(self, interval: float) -> None:
        self.look()
        if not self.done:
            later = min(2 * interval, CHECK_INTERVALS[1])
            self.engine.call_later(interval, lambda: self._check(later))

    def look(self) -> None:
        """Close each connection that is flushed, and complete once all are closed."""
        if self.done:
            return
        ended = [
            self._close_if_flushed(peer) for peer in list(self.owner.connections.peers.values())
        ]
        extensions = self.owner.extensions.values() if self.buffered is None else ()
        if all(ended) and not any(each.delays_leave() for each in extensions):
            self.finish(None)

    def _close_if_flushed(self, peer: Peer) -> bool:
        """Returns True once nothing is left to wait for from this peer."""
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
        """Log the messages that this rank never received, and its sends that no peer received."""
        if self.after_error:  # report only the sends that the program was told are complete
            self.unsent = [send for send in self.unsent if send.buffered]
        elif unmatched := self._unreceived():
            log.warning("rank %d left, and never received %s", self.rank, summarise(unmatched))
        undelivered = Counter(
            f"to rank {send.peer_rank} with tag {send.tag}"
            for send in self.unsent
            if not (send.flags & COLLECTIVE or send.is_delivered())
        )
        if undelivered:
            log.warning(
                "rank %d left, and its peers never received %s", self.rank, summarise(undelivered)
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
