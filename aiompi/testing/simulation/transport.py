"""The "sim" transport: frames between the ranks of one process, carried by a `Network`.

A vc is two `Wire` ends. What one end sends keeps its order: CALL or ACCEPT, then frames, then END.
An end that hears END answers with its own, and closes.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from aiompi.leaf.memory import Span
from aiompi.transports.table import HEADER_SIZE, Card, Connection, Host, Link, Transport

NAME = "sim"
FRAME, CALL, ACCEPT, END, REFUSED, ROOM = range(6)
Packet = tuple[int, "Wire", Any]
"""A kind, a wire and the frame. The wire is the sender's, but for REFUSED and ROOM our own."""


class Wire(Connection):
    """One end of a vc."""

    def __init__(self, link: Link, owner: "MemoryTransport", remote: "MemoryTransport") -> None:
        super().__init__(link)
        self.owner = owner
        self.remote = remote
        self.other: Wire | None = None
        self.room = owner.network.capacity(owner.host)
        self.refused = False
        self.said_end = False
        self.ended = False
        self.delay = 0.0
        self.last_arrival = 0.0


class Network:
    """Joins the transports of one job. In this base class nothing takes any time."""

    def __init__(self) -> None:
        self.transports: dict[int, MemoryTransport] = {}

    def capacity(self, host: Host) -> float:
        """The bytes that one direction of a vc holds."""
        return host.settings.ring_size

    def carry(self, wire: Wire, packet: Packet, nbytes: int) -> None:
        """Bring ``packet`` to the far end of ``wire``, after those that went before."""
        wire.remote.arrive(packet)


class MemoryTransport(Transport):
    """Has no descriptor: ``on_arrival`` stands for it. ``on_idle`` follows a poll in vain."""

    def __init__(self, network: Network) -> None:
        super().__init__(NAME)
        self.network = network
        self.inbox: deque[Packet] = deque()
        self.wires: dict[Wire, None] = {}
        self.listening = False
        self.on_arrival: Callable[[], None] = lambda: None
        self.on_idle: Callable[[], None] = lambda: None

    def init(self, host: Host, restart: bool) -> None:
        self.host = host
        self.listening = True
        self.network.transports[host.identity.rank] = self

    def finalize(self) -> None:
        self.listening = False
        for wire in list(self.wires):
            self.vc_destroy(wire)
        while self.inbox:
            self.arrive(self.inbox.popleft())

    def reaches(self, card: Card) -> bool:
        return True

    def vc_init(self, link: Link) -> Connection:
        wire = self._new_wire(link, self.network.transports[link.identity.rank])
        self.network.carry(wire, (CALL, wire, None), 0)
        return wire

    def _new_wire(self, link: Link, remote: "MemoryTransport") -> Wire:
        wire = Wire(link, self, remote)
        self.wires[wire] = None
        return wire

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, Wire)
        if vc.open:
            self._say_end(vc)

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, Wire)
        vc.open, vc.ended = False, True
        self.wires.pop(vc, None)
        self._say_end(vc)

    def _say_end(self, wire: Wire) -> None:
        if not wire.said_end:
            wire.said_end = True
            if wire.other is None or not wire.other.ended:
                self.network.carry(wire, (END, wire, None), 0)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, Wire)
        if vc.room <= 0 or vc.said_end:
            vc.refused = True
            return False
        frame = header.read(0, HEADER_SIZE)
        if nbytes:
            frame += payload.view(offset, nbytes)
        vc.room -= len(frame)
        self.network.carry(vc, (FRAME, vc, frame), len(frame))
        return True

    def arrive(self, packet: Packet) -> None:
        """Take a packet from the network, for the next poll."""
        if self.listening:
            self.inbox.append(packet)
            self.on_arrival()
        elif packet[0] == CALL:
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
            kind, wire, frame = inbox.popleft()
            if kind == FRAME:
                self._on_frame(wire, frame)
            elif kind == CALL:
                self._on_call(wire)
            else:
                self._on_signal(kind, wire if kind in (REFUSED, ROOM) else wire.other)
        return True

    def _on_frame(self, theirs: Wire, frame: bytes) -> None:
        ours = theirs.other
        if ours is None or ours.ended:
            return
        span = Span(frame)
        ours.link.deliver(span, span, HEADER_SIZE, len(frame) - HEADER_SIZE)
        theirs.room += len(frame)
        if theirs.refused and theirs.room > 0:
            theirs.refused = False
            theirs.owner.arrive((ROOM, theirs, None))

    def _on_call(self, theirs: Wire) -> None:
        if theirs.other is not None:
            # Both called at once, and ours came first: this call serves as the answer.
            self._on_signal(ACCEPT, theirs.other)
            return
        link = self.host.link(theirs.owner.host.identity, self)
        ours = None if link is None else link.vc or self._new_wire(link, theirs.owner)
        if not isinstance(ours, Wire) or ours.ended:
            theirs.owner.arrive((REFUSED, theirs, None))
            return
        ours.other, theirs.other = theirs, ours
        self.network.carry(ours, (ACCEPT, ours, None), 0)
        self._on_signal(ACCEPT, ours)

    def _on_signal(self, kind: int, ours: Wire | None) -> None:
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
