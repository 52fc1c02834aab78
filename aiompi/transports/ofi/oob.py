"""The out-of-band (OOB) TCP connection beside each vc. It carries no frames.

A reliable-datagram endpoint neither checks who sends to it nor reports that a peer has died. So the
OOB connection proves the job's secret, resolves simultaneous connects, passes the token, and closes
when its process ends.
"""

import struct
from collections import deque
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Protocol

from aiompi.leaf.memory import Span
from aiompi.transports.ofi.endpoint import Endpoint
from aiompi.transports.ofi.large_messages import LargeMessages
from aiompi.transports.ofi.messages import MessageConnection, precedes
from aiompi.transports.table import HEADER_SIZE, Link
from aiompi.transports.tcp.transport import TcpTransport

LAYOUT = struct.Struct(f"4q{HEADER_SIZE - 32}x")
PING_INTERVAL = 0.1
MAX_STALLED_PONGS = 300
"""How many pongs may show no progress before a vc is given up."""


class OobMessage(IntEnum):
    """A message on an OOB connection, with up to three numbers."""

    TOKEN = 0
    """The number and the token that the peer's messages must carry."""
    PING = 1
    PONG = 2
    """The next sequence numbers in and out, and how many transfers are deferred."""
    CLOSE_ACK = 3
    RAIL_LOST = 4
    """The number of the rail because of which the vc ends."""


class OobOwner(Protocol):
    """The part of the "ofi" transport that a vc's out-of-band connection uses."""

    endpoint: Endpoint
    oob: TcpTransport

    def call_later(self, delay: float, callback: Callable[[], None]) -> None: ...

    def on_oob_message(
        self, vc: "OfiConnection", kind: int, first: int, second: int, third: int
    ) -> None: ...

    def on_oob_closed(self, vc: "OfiConnection", reason: str) -> None: ...


class OobLink(Link):
    """The `Link` of one vc's OOB connection. It passes the events to the transport."""

    def __init__(self, transport: OobOwner, ofi_vc: "OfiConnection") -> None:
        self.transport = transport
        self.ofi_vc = ofi_vc
        self.identity, self.card = ofi_vc.link.identity, ofi_vc.link.card["oob"]
        self.vc = None
        self.unsent: deque[Span] = deque()

    def send(self, kind: OobMessage, first: int = 0, second: int = 0, third: int = 0) -> None:
        """Send a message to the peer, if the OOB connection is open."""
        if self.vc is not None and self.vc.open:
            self.unsent.append(Span(LAYOUT.pack(kind, first, second, third)))
            if len(self.unsent) == 1:
                self.writable()

    def writable(self) -> None:
        assert self.vc is not None
        unsent = self.unsent
        while unsent and self.transport.oob.send(self.vc, unsent[0], unsent[0], 0, 0):
            unsent.popleft()

    def opened(self) -> None:
        self.send(OobMessage.TOKEN, self.ofi_vc.number, self.ofi_vc.token)

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        self.transport.on_oob_message(self.ofi_vc, *LAYOUT.unpack(header.read(0, HEADER_SIZE)))
        return False

    def closed(self, reason: str) -> None:
        self.transport.on_oob_closed(self.ofi_vc, reason)


class OfiConnection(MessageConnection):
    """A vc with its OOB connection. It opens once HELLO has gone each way over the fabric."""

    def __init__(self, transport: OobOwner, link: Link, number: int) -> None:
        MessageConnection.__init__(self, link, number)
        self.oob_link = OobLink(transport, self)
        self.shared = transport.endpoint.capabilities.features.intersection(link.card["features"])
        self.transfers: LargeMessages | None = None
        self.stripes: Any = None
        """A `stripes.Stripes`, if the pair has several rails."""
        self.has_address = self.hello_received = False
        self.terminating = self.close_acknowledged = self.peer_terminating = False
        self.progress_check = ProgressCheck(self, transport.call_later)


class ProgressCheck:
    """Detects, with pings on the OOB connection, that the fabric no longer carries a vc.

    A provider may refuse a post for ever, and it reports a failed injection or receive without
    naming the peer. A peer that answers pings is polling, so a message that it still lacks after
    many pings is lost. A busy peer answers no ping, and is never given up.

    The check runs while its vc is opening, has deferred posts, or may have lost a message. The
    pings also go on while the vc's ``stripes`` wait for something. Those count pongs themselves.
    """

    def __init__(
        self, vc: OfiConnection, call_later: Callable[[float, Callable[[], None]], None]
    ) -> None:
        self.vc = vc
        self.call_later = call_later
        self.running = self.loss_suspected = False
        self.sent = 0
        """The sequence number that the peer must reach, as of the last ping."""
        self.peer_sent: int | None = None
        """The sequence number that we must reach, as of the last pong."""
        self.last_state: tuple[object, ...] = ()
        self.stalled_pongs = 0

    def start(self) -> None:
        """Send a ping soon, if the check is then still needed."""
        if not self.running:
            self.running = True
            self.call_later(PING_INTERVAL, self._ping)

    def suspect_loss(self) -> None:
        """A message that was sent by now, in either direction, may have been lost."""
        self.loss_suspected, self.peer_sent = True, None
        self.start()

    def _is_needed(self) -> bool:
        return not self.vc.open or bool(self.vc.deferred) or self.loss_suspected

    def _ping(self) -> None:
        vc = self.vc
        if vc.broken or not (self._is_needed() or (vc.stripes and vc.stripes.is_waiting())):
            self.running, self.last_state = False, ()
        else:
            self.sent = vc.next_out
            vc.oob_link.send(OobMessage.PING)

    def on_pong(self, taken: int, sent: int, deferred: int) -> bool:
        """Handle an `OobMessage.PONG`. Return False if the vc is lost."""
        vc = self.vc
        peer_missing = taken if precedes(taken, self.sent) else None
        missing = (
            vc.next_in if self.peer_sent is None or precedes(vc.next_in, self.peer_sent) else None
        )
        if peer_missing is None and missing is None:
            self.loss_suspected = False
        self.peer_sent = sent
        # A message may only be waiting behind deferred transfers, at either end.
        last_state = (peer_missing, missing, vc.deferred[0] if vc.deferred else None, deferred)
        stalled = last_state == self.last_state and self._is_needed()
        self.stalled_pongs = self.stalled_pongs + 1 if stalled else 0
        self.last_state = last_state
        self.call_later(PING_INTERVAL, self._ping)
        return self.stalled_pongs < MAX_STALLED_PONGS
