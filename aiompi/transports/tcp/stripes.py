"""Striping for "tcp": long frames travel over one more connection for each rail.

A vc's own connection still decides the order. For each stripe it carries a prefix that names the
rail and the length. The receiver reads nothing else until it has that stripe, straight into its
destination. Meanwhile the kernel receives the later stripes on the other rails.

A rail's connection is made at the first long frame, and carries data only from the side that made
it. So keep-alive probes always run at the receiving side, and it is the receiver that ends the vc
when a stripe can't arrive. It names the rail in a last prefix, of length 0. A rail that is lost
between messages is just no longer used.

A link whose MTU is smaller than its cards' passes the handshake and the probes, but no stripe. So a
connection begins with padding, and gets no stripe until that is acknowledged.

Only a rank that has several NICs loads this module.
"""

import contextlib
import errno
import resource
import socket
import struct
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from aiompi._util.sockets import (
    NO_ANSWER,
    NO_ANSWER_REASON,
    TRANSIENT,
    EncryptedSocket,
    allow_backlog,
    family_of,
    socket_error,
    unacknowledged,
)
from aiompi.leaf.memory import Span
from aiompi.leaf.stream import Stream
from aiompi.transports import rails
from aiompi.transports.connect import Route
from aiompi.transports.connection_manager import ConnectionManager
from aiompi.transports.rails import Nic, Rail
from aiompi.transports.table import Card, Link, PeerId

TCP_INFO = struct.Struct("120xQ40x2Q")
"""Of Linux's tcp_info: bytes acknowledged, and microseconds busy and stopped by the receiver."""
RECEIVE_BUFFER = 2 * rails.LONGEST_STRIPE
PROBE_INTERVAL = 16
"""Of the frames that seem too short to stripe, one in this many is, to measure the rails."""
PADDING = 10 << 10
"""More than a jumbo frame, and less than a new socket has room for."""
MOST_CONNECTIONS = 512
"""On all of a rank's rails. Each takes a descriptor, and with TLS two buffers."""


class RailConnection:
    """A connection on one rail. To its `ConnectionManager` it is a vc."""

    sock: socket.socket
    stream: Stream

    def __init__(self, stripes: "Stripes", listener: "RailListener", card: Card) -> None:
        self.stripes, self.listener = stripes, listener
        self.link = Link()
        self.link.identity, self.link.card = stripes.vc.link.identity, card
        self.open = self.initiated = self.terminating = self.ended = False
        self.padding = PADDING
        """How much of it has yet to be read, or at the sending end acknowledged."""

    def close(self) -> None:
        """Close it, or stop connecting."""
        transport = self.stripes.transport
        if not transport.connection_manager.closed:  # a forked child shares the selector
            self.listener.manager.abort_connect(self)
            if self.open and self.sock in transport.selector.get_map():
                transport.selector.unregister(self.sock)
        if self.open:
            transport.by_descriptor.pop(self.stream.descriptor, None)
            self.stream.descriptor = -1
            self.sock.close()
        self.open, self.ended = False, True
        self.listener.connections.discard(self)


class OutgoingRail(RailConnection, Rail):
    """The sending end. It has yet to write ``[start:stop]`` of the current frame."""

    def __init__(self, stripes: "Stripes", listener: "RailListener", number: int) -> None:
        *nic, port = stripes.vc.link.card["rails"][number]
        Rail.__init__(self, listener.nic, Nic(*nic))
        super().__init__(stripes, listener, {"host": self.theirs.address, "port": port})
        self.number = number
        """The peer's number for its NIC."""
        self.start = self.stop = 0
        self.acknowledged, self.busy_time = 0, 0.0

    def on_open(self) -> None:
        """Send the padding. Until `is_working` finds it acknowledged, the host timeout applies."""
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.listener.selector.register(self.sock, EVENT_READ, self.on_ready)
        padding = Span(bytes(PADDING))
        if self.stream.write(padding, 0, 0, padding, 0, PADDING) != PADDING:
            self.listener.end(self, "its connection took no data")

    def is_working(self) -> bool:
        """Whether it is open, and is known to carry long packets."""
        if self.open and self.padding and not unacknowledged(self.sock):
            self.padding = 0
            allow_backlog(self.sock)
            self.acknowledged, self.busy_time = self.totals()
        return self.open and not self.padding

    def totals(self) -> tuple[int, float]:
        """The bytes that the kernel has moved, and the seconds that it has needed."""
        info = self.sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
        acknowledged, busy, stopped = TCP_INFO.unpack(info.ljust(TCP_INFO.size, b"\0"))
        return acknowledged, (busy - stopped) / 1e6

    def update_rate(self) -> None:
        """Measure what the kernel has moved since the last call."""
        acknowledged, busy_time = self.totals()
        self.measure(acknowledged - self.acknowledged, busy_time - self.busy_time)
        self.acknowledged, self.busy_time = acknowledged, busy_time

    def write(self, payload: Span, offset: int) -> None:
        """Go on with its stripe of the frame at ``offset``."""
        if not self.open or self.start == self.stop:
            return
        count = self.stream.write(
            payload, 0, 0, payload, offset + self.start, self.stop - self.start
        )
        if count < 0 and -count not in (errno.EAGAIN, *TRANSIENT):
            self._fail(-count)
            return
        self.start += max(0, count)
        if self.start < self.stop:
            self.listener.selector.modify(self.sock, EVENT_READ | EVENT_WRITE, self.on_ready)

    def on_ready(self, events: int) -> None:
        """It has room, or else it has ended: the peer sends nothing on it."""
        if self.open and events & EVENT_READ:
            self._fail(self.sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
        elif self.open:
            self.listener.selector.modify(self.sock, EVENT_READ, self.on_ready)
            self.stripes.transport.ready(self.stripes.vc, EVENT_WRITE)

    def _fail(self, error: int) -> None:
        lost_padding = self.padding and unacknowledged(self.sock)
        self.close()
        if error in NO_ANSWER:  # otherwise the peer is closing the vc
            cause = "loses long packets; check its MTU" if lost_padding else NO_ANSWER_REASON
            self.report_unused(f"it {cause}", has_worked=True)


class Stripes:
    """The rails of one vc. ``transport`` is the `TcpTransport`."""

    def __init__(self, transport: Any, vc: Any, listeners: "list[RailListener]") -> None:
        self.transport, self.vc, self.listeners = transport, vc, listeners
        self.outgoing: list[OutgoingRail] | None = None
        self.in_use: list[OutgoingRail] = []
        """The rails of the frame that is being written."""
        self.quick_frames = 0
        self.assigned = 0
        """How much of that frame has been given to rails."""
        self.unannounced: tuple[int, int] | None = None
        """The rail and the length of a stripe whose prefix is not written yet."""
        self.incoming: dict[int, RailConnection] = {}
        self.awaited: RailConnection | None = None

    def takes_frame(self, nbytes: int) -> bool:
        """Whether a long frame is for `write`. The first call starts to connect."""
        if self.outgoing is None:
            self.outgoing = self._connect()
        if not (self.in_use or self.vc.partly_sent):
            working = [rail for rail in self.outgoing if rail.is_working()]
            if len(working) > 1 and self._is_worth_striping(working, nbytes):
                self.in_use = working
                for rail in working:
                    rail.update_rate()
        return bool(self.in_use)

    def _is_worth_striping(self, working: list[OutgoingRail], nbytes: int) -> bool:
        if nbytes >= rails.SHORTEST_TIME * max(rail.rate for rail in working):
            return True
        self.quick_frames += 1
        return self.quick_frames % PROBE_INTERVAL == 1

    def _connect(self) -> list[OutgoingRail]:
        theirs = rails.read_nics(self.vc.link.card.get("rails", []), int)
        pairs = rails.pair([each.nic for each in self.listeners], theirs)
        pairs = [(here, there) for here, there in pairs if self.listeners[here].has_room()]
        pairs = pairs[: self.transport.host.settings.rails]
        if len(pairs) < 2:
            return []
        made = [OutgoingRail(self, self.listeners[here], there) for here, there in pairs]
        for rail in made:
            rail.listener.connections.add(rail)
            rail.listener.manager.connect(rail)
        return made

    def write(self, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        """As `Transport.send`."""
        for rail in self.in_use:
            rail.write(payload, offset)
            if rail.open:
                rail.queued = (unacknowledged(rail.sock) or 0) + rail.stop - rail.start
        while self._announce(header) and self.assigned < nbytes:
            # If all have ended, a stripe that does not come makes the receiver end the vc.
            working = [rail for rail in self.in_use if rail.open] or self.in_use
            rail, length = rails.next_stripe(working, nbytes - self.assigned)
            if rail.start < rail.stop:
                break
            rail.start, rail.stop = self.assigned, self.assigned + length
            rail.queued += length
            self.assigned += length
            self.unannounced = rail.number, length
            announced = self._announce(header)
            rail.write(payload, offset)
            if not announced:
                break
        unwritten = self.unannounced or any(rail.start < rail.stop for rail in self.in_use)
        self.vc.partly_sent = bool(unwritten)
        if unwritten:
            self.vc.blocked = True
        else:
            self.in_use, self.assigned = [], 0
        return not unwritten

    def _announce(self, header: Span) -> bool:
        if self.unannounced and self.transport.announce_stripe(self.vc, header, *self.unannounced):
            self.unannounced = None
        return self.unannounced is None

    def is_flushed(self) -> bool:
        """Whether the peer's kernel has all that the rails were given."""
        used = (rail for rail in self.outgoing or () if rail.open and not rail.padding)
        return not any(unacknowledged(rail.sock) for rail in used)

    def watch(self, rail: RailConnection | None) -> None:
        """Have the selector report input only on ``rail``, or only on the vc's own connection."""
        selector = self.transport.selector
        if rail is not self.awaited:
            if self.awaited is not None:
                selector.unregister(self.awaited.sock)
            if rail is not None:
                selector.register(rail.sock, EVENT_READ, self.vc.on_events)
            self.awaited = rail
            self.transport.set_event(self.vc, EVENT_READ, rail is None)

    def read(self, header: Span, remaining: int) -> int:
        """Pass the next part of the awaited stripe to the link, and return its length."""
        rail = self.awaited
        assert rail is not None
        link, listener = self.vc.link, rail.listener
        landing = None if rail.padding else link.landing(header, remaining)
        target = listener.bounce_buffer() if landing is None else Span(landing)
        most = min(rail.padding or remaining, target.nbytes, self.transport.read_share())
        count = rail.stream.read(target, 0, most)
        if count > 0 and rail.padding:
            rail.padding -= count
            return 0
        if count > 0 and landing is None:
            link.deliver(header, target, 0, count)
        elif count > 0:
            target.release()
            link.landed(header, count)
        elif count == 0:
            self.transport.end(self.vc, f"its connection to {listener.nic} closed")
        elif -count in NO_ANSWER:
            if not self.vc.written:
                self.transport.announce_stripe(self.vc, header, listener.number, 0)
            self.transport.end(self.vc, f"its link to {listener.nic} {NO_ANSWER_REASON}")
        elif count != -errno.EAGAIN and not self.transport.survives(self.vc, socket_error(-count)):
            cause = socket_error(-count).strerror
            self.transport.end(self.vc, f"its connection to {listener.nic} broke: {cause}")
        return max(0, count)

    def describe_loss(self, number: int) -> str:
        """Why the vc ends, when the peer has missed a stripe on its rail ``number``."""
        lost = (str(rail) for rail in self.outgoing or () if rail.number == number)
        return f"{next(lost, 'a link')} {NO_ANSWER_REASON}"

    def close(self) -> None:
        """The vc has ended."""
        for rail in [*(self.outgoing or ()), *self.incoming.values()]:
            rail.close()
        self.outgoing, self.incoming, self.in_use, self.awaited = [], {}, [], None


class RailListener:
    """Accepts and makes the connections of one NIC, with the same handshake as any other."""

    def __init__(self, transport: Any, nic: Nic, number: int) -> None:
        self.transport, self.nic, self.number = transport, nic, number
        self.name, self.host, self.selector = transport.name, transport.host, transport.selector
        self.prepare: Callable[[socket.socket], None] = transport.prepare
        self.tls_policy: Callable[[socket.socket], int] = transport.tls_policy
        self._bounce_buffer = Span()
        self.connections: set[RailConnection] = set()
        listener = socket.create_server((nic.address, 0), family=family_of(nic.address))
        self.prepare(listener)
        self.entry = [*nic, listener.getsockname()[1]]
        """Its part of the business card."""
        self.manager: ConnectionManager[RailConnection] = ConnectionManager(self, listener)

    def has_room(self) -> bool:
        """Whether one more connection leaves enough descriptors for the vcs and the program."""
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        spare = max(limit - self.host.size, limit // 4)  # few ranks of a large job talk to all
        most = min(MOST_CONNECTIONS, spare // 4)
        return len(self.connections) < most // len(self.transport.multi_host.nics)

    def bounce_buffer(self) -> Span:
        """Memory for the stripes that can't be read in place."""
        if not self._bounce_buffer.nbytes:
            self._bounce_buffer.allocate(2 * rails.SHORTEST_STRIPE)
        return self._bounce_buffer

    def addresses(self, card: Card) -> list[Route]:
        """The one route of a `RailConnection` with this card."""
        return [(family_of(card["host"]), (card["host"], card["port"]), self.nic.address)]

    def incoming_connection(self, peer: PeerId) -> RailConnection | None:
        """A rail for a peer that has an open vc."""
        link = self.host.link(peer, self.transport)
        if link is None or link.vc is None or not link.vc.open:
            return None
        stripes = self.transport.stripes_of(link.vc)
        earlier = stripes.incoming.get(self.number)
        if earlier is not None:  # the peer's side of that handshake failed
            if earlier is stripes.awaited:
                return None
            stripes.incoming.pop(self.number).close()
        rail = RailConnection(stripes, self, {})
        rail.ended = not self.has_room()  # then it is declined, and the peer does not try again
        return rail

    def grant(self, vc: RailConnection) -> list[int]:
        """No descriptors are passed."""
        return []

    def attach(self, vc: RailConnection, sock: socket.socket, descriptors: list[int]) -> None:
        """`open` does it all."""

    def open(self, vc: RailConnection, sock: socket.socket) -> None:
        """Begin to use a connection that has completed its handshake."""
        vc.sock, vc.open = sock, True
        vc.stream = sock.stream if isinstance(sock, EncryptedSocket) else Stream(sock)
        if isinstance(vc, OutgoingRail):
            vc.on_open()
            return
        self.connections.add(vc)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)  # for the padding
        # The kernel must hold a stripe while another is read. This enlarges its buffer, and unlike
        # SO_RCVBUF it is not held to a low limit, and does not stop the automatic tuning.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, RECEIVE_BUFFER)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        vc.stripes.incoming[self.number] = vc
        self.transport.by_descriptor[sock.fileno()] = vc.stripes.vc

    def end(self, vc: RailConnection, reason: str) -> None:
        """A connect has failed."""
        if isinstance(vc, OutgoingRail) and not vc.ended:
            vc.close()
            vc.report_unused(reason, has_worked=False)
