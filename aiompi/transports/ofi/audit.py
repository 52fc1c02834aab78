"""Finds out, over the lifeline, whether the fabric has stopped carrying a vc's messages.

A provider may refuse a post for ever, and it reports a failed injection or receive without naming
the peer. A peer that answers pings is polling, so what it lacks after many is not coming. One that
is busy answers none, and is never given up.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from aiompi.transports.ofi.messages import precedes
from aiompi.transports.ofi.notes import Signal

if TYPE_CHECKING:
    from aiompi.transports.ofi.oob import OfiConnection

PING_INTERVAL = 0.1
PATIENCE = 300
"""How many pings may be answered with nothing having moved."""


class Audit:
    """Runs while its vc is opening, has posts deferred, or may have lost a message."""

    def __init__(
        self, vc: "OfiConnection", call_later: Callable[[float, Callable[[], None]], None]
    ) -> None:
        self.vc = vc
        self.call_later = call_later
        self.running = self.doubted = False
        self.sent = 0
        """The sequence number that the peer must reach, as of the last ping."""
        self.owed: int | None = None
        """The one that we must reach, as of the last pong."""
        self.obstacles: tuple[object, ...] = ()
        self.answers = 0

    def start(self) -> None:
        """Ping soon, if there is then still a reason."""
        if not self.running:
            self.running = True
            self.call_later(PING_INTERVAL, self._ping)

    def doubt(self) -> None:
        """A message that was sent by now, in either direction, may have been lost."""
        self.doubted, self.owed = True, None
        self.start()

    def _ping(self) -> None:
        vc = self.vc
        if vc.broken or (vc.open and not vc.deferred and not self.doubted):
            self.running, self.obstacles = False, ()
        else:
            self.sent = vc.next_out
            vc.lifeline.signal(Signal.PING)

    def on_pong(self, taken: int, sent: int, deferred: int) -> bool:
        """Take the numbers of a `Signal.PONG`. False means that the vc is lost."""
        vc = self.vc
        lacking = taken if precedes(taken, self.sent) else None
        missing = vc.next_in if self.owed is None or precedes(vc.next_in, self.owed) else None
        if lacking is None and missing is None:
            self.doubted = False
        self.owed = sent
        # A message may only be waiting behind deferred transfers, at either end.
        obstacles = (lacking, missing, vc.deferred[0] if vc.deferred else None, deferred)
        self.answers = self.answers + 1 if obstacles == self.obstacles else 0
        self.obstacles = obstacles
        self.call_later(PING_INTERVAL, self._ping)
        return self.answers < PATIENCE
