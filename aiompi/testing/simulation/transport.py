"""The "sim" transport: frames between the ranks of one process, sent over a `MemoryNetwork`.

A vc has a `MemoryConnection` at each end. The packets of one end keep their order: CONNECT or
ACCEPT, then frames, then END. An end that receives END replies with END, and closes.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi.leaf.memory import Span
from aiompi.transports.table import HEADER_SIZE, Card, Connection, Host, Link, Transport

NAME = "sim"
FRAME, CONNECT, ACCEPT, END, REFUSED, ROOM = range(6)
Packet = tuple[int, "MemoryConnection", Any]
"""A kind, a vc and the frame. The vc is the sender's; for REFUSED and ROOM, the receiver's."""


class MemoryConnection(Connection):
    """One end of a vc."""

    def __init__(self, link: Link, owner: "MemoryTransport", remote: "MemoryTransport") -> None:
        super().__init__(link)
        self.owner = owner
        self.remote = remote
        self.other: MemoryConnection | None = None
        self.room = owner.network.capacity(owner.host)
        self.refused = False
        self.sent_end = False
        self.ended = False
        self.delay = 0.0
        self.last_arrival = 0.0


class MemoryNetwork(ABC):
    """Connects the transports of one job. A subclass decides when packets arrive."""

    def __init__(self) -> None:
        self.transports: dict[int, MemoryTransport] = {}

    def capacity(self, host: Host) -> float:
        """The bytes that one direction of a vc holds."""
        return host.settings.ring_size

    @abstractmethod
    def transmit(self, vc: MemoryConnection, packet: Packet, nbytes: int) -> None:
        """Deliver ``packet`` to the other end of ``vc``, after all earlier packets."""


class MemoryTransport(Transport):
    """It has no descriptor, and calls ``on_arrival`` instead. An empty poll calls ``on_idle``."""

    def __init__(self, network: MemoryNetwork) -> None:
        super().__init__(NAME)
        self.network = network
        self.inbox: deque[Packet] = deque()
        self.vcs: dict[MemoryConnection, None] = {}
        self.listening = False
        self.on_arrival: Callable[[], None] = lambda: None
        self.on_idle: Callable[[], None] = lambda: None

    def init(self, host: Host, restart: bool) -> None:
        self.host = host
        self.listening = True
        self.network.transports[host.identity.rank] = self

    def finalize(self) -> None:
        self.listening = False
        for vc in list(self.vcs):
            self.vc_destroy(vc)
        while self.inbox:
            self.arrive(self.inbox.popleft())

    def reaches(self, card: Card) -> bool:
        return True

    def vc_init(self, link: Link) -> Connection:
        vc = self._new_vc(link, self.network.transports[link.identity.rank])
        self.network.transmit(vc, (CONNECT, vc, None), 0)
        return vc

    def _new_vc(self, link: Link, remote: "MemoryTransport") -> MemoryConnection:
        vc = MemoryConnection(link, self, remote)
        self.vcs[vc] = None
        return vc

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, MemoryConnection)
        if vc.open:
            self._send_end(vc)

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, MemoryConnection)
        vc.open, vc.ended = False, True
        self.vcs.pop(vc, None)
        self._send_end(vc)

    def _send_end(self, vc: MemoryConnection) -> None:
        if not vc.sent_end:
            vc.sent_end = True
            if vc.other is None or not vc.other.ended:
                self.network.transmit(vc, (END, vc, None), 0)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, MemoryConnection)
        if vc.room <= 0 or vc.sent_end:
            vc.refused = True
            return False
        frame = header.read(0, HEADER_SIZE)
        if nbytes:
            frame += payload.view(offset, nbytes)
        vc.room -= len(frame)
        self.network.transmit(vc, (FRAME, vc, frame), len(frame))
        return True

    def arrive(self, packet: Packet) -> None:
        """Take a packet from the network, for the next poll."""
        if self.listening:
            self.inbox.append(packet)
            self.on_arrival()
        elif packet[0] == CONNECT:
            packet[1].owner.arrive((REFUSED, packet[1], None))

    def arm(self) -> bool:
        return not self.inbox

    def poll(self, what: int) -> bool:
        inbox = self.inbox
        if not inbox:
            self.on_idle()
            return False
        for _ in range(len(inbox)):
            if not inbox:
                break  # a link has finalised us
            kind, vc, frame = inbox.popleft()
            if kind == FRAME:
                self._on_frame(vc, frame)
            elif kind == CONNECT:
                self._on_connect(vc)
            else:
                self._on_control(kind, vc if kind in (REFUSED, ROOM) else vc.other)
        return True

    def _on_frame(self, theirs: MemoryConnection, frame: bytes) -> None:
        ours = theirs.other
        if ours is None or ours.ended:
            return
        span = Span(frame)
        ours.link.deliver(span, span, HEADER_SIZE, len(frame) - HEADER_SIZE)
        theirs.room += len(frame)
        if theirs.refused and theirs.room > 0:
            theirs.refused = False
            theirs.owner.arrive((ROOM, theirs, None))

    def _on_connect(self, theirs: MemoryConnection) -> None:
        if theirs.other is not None:
            # Both ends connected at once, and ours arrived first: treat this as ACCEPT.
            self._on_control(ACCEPT, theirs.other)
            return
        link = self.host.link(theirs.owner.host.identity, self)
        ours = None if link is None else link.vc or self._new_vc(link, theirs.owner)
        if not isinstance(ours, MemoryConnection) or ours.ended:
            theirs.owner.arrive((REFUSED, theirs, None))
            return
        ours.other, theirs.other = theirs, ours
        self.network.transmit(ours, (ACCEPT, ours, None), 0)
        self._on_control(ACCEPT, ours)

    def _on_control(self, kind: int, ours: MemoryConnection | None) -> None:
        if ours is None or ours.ended:
            return
        if kind == ROOM:
            ours.link.writable()
        elif kind != ACCEPT:
            self.vc_destroy(ours)
            ours.link.closed("it closed the connection" if kind == END else "it did not answer")
        elif not ours.open:
            ours.open = True
            ours.link.opened()
