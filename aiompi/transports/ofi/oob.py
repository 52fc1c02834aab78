"""A TCP connection beside each vc, which carries no frame.

A reliable-datagram endpoint neither checks who sends to it nor says when a peer has died. The
lifeline proves the job's secret, settles crossed calls, hands over the ticket, and closes when its
process ends.
"""

import struct
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from aiompi.leaf.memory import Span
from aiompi.transports.ofi.audit import Audit
from aiompi.transports.ofi.copies import Copies
from aiompi.transports.ofi.messages import Channel
from aiompi.transports.ofi.notes import Signal
from aiompi.transports.table import HEADER_SIZE, Host, Link, PeerId, Transport

if TYPE_CHECKING:
    from aiompi.transports.ofi.transport import OfiTransport

LAYOUT = struct.Struct(f"4q{HEADER_SIZE - 32}x")


class Lifeline(Link):
    """Tells the transport what becomes of one vc's TCP connection."""

    def __init__(self, transport: "OfiTransport", channel: "OfiConnection") -> None:
        self.transport = transport
        self.channel = channel
        self.identity, self.card = channel.link.identity, channel.link.card["lifeline"]
        self.vc = None
        self.unsent: deque[Span] = deque()

    def signal(self, signal: Signal, first: int = 0, second: int = 0, third: int = 0) -> None:
        """Tell the peer."""
        if self.vc is not None and self.vc.open:
            self.unsent.append(Span(LAYOUT.pack(signal, first, second, third)))
            if len(self.unsent) == 1:
                self.writable()

    def writable(self) -> None:
        assert self.vc is not None
        unsent = self.unsent
        while unsent and self.transport.lifelines.send(self.vc, unsent[0], unsent[0], 0, 0):
            unsent.popleft()

    def opened(self) -> None:
        self.signal(Signal.TICKET, self.channel.number, self.channel.ticket)

    def deliver(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        self.transport.on_signal(self.channel, *LAYOUT.unpack(header.read(0, HEADER_SIZE)))
        return False

    def closed(self, reason: str) -> None:
        self.transport.on_hang_up(self.channel, reason)


class OfiConnection(Channel):
    """A vc with its lifeline. It opens once a greeting has gone each way over the fabric."""

    def __init__(self, transport: "OfiTransport", link: Link, number: int) -> None:
        Channel.__init__(self, link, number)
        self.lifeline = Lifeline(transport, self)
        self.shared = transport.endpoint.capabilities.features.intersection(link.card["features"])
        self.copies: Copies | None = None
        self.directed = self.greeted = False
        self.terminating = self.goodbye_heard = self.peer_terminating = False
        self.audit = Audit(self, transport.call_later)


class LifelineHost(Host):
    """The rank, as the transport of the lifelines sees it."""

    def __init__(self, transport: "OfiTransport") -> None:
        self.transport = transport
        self.host = host = transport.host
        self.identity, self.size, self.settings = host.identity, host.size, host.settings

    def secret(self) -> bytes:
        return self.host.secret()

    def secret_with(self, peer: PeerId) -> bytes:
        return self.host.secret_with(peer)

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        link = self.host.link(peer, self.transport)
        vc = None if link is None else self.transport.connection(link)
        return None if vc is None or vc.ended else vc.lifeline

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.host.call_later(delay, callback)
