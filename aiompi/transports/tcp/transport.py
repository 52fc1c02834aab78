"""The "tcp" netmod: length-prefixed frames on one connection for each peer.

Short frames are read many at a time into the vc's read buffer. The payload of a long frame is read
directly into its destination. With several network cards, `stripes` carries those payloads.

Each packet costs the kernel far more than a write does. So a *burst*, a quick series of short
frames with no poll between them, turns on Nagle's algorithm: the kernel combines the frames that it
is given while an earlier one is unacknowledged. The sender's next poll turns that off again. If the
sender computes instead, its kernel still sends them, because a receiver that has read a frame
marked `IN_BURST` acknowledges it after `ACK_DELAY`, or before it sleeps.
"""

import contextlib
import errno
import socket
from collections.abc import Callable
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from typing import TYPE_CHECKING, Any

from aiompi._util.handshake import load_tls, tls_policy
from aiompi._util.sockets import NO_ANSWER, EncryptedSocket, family_of, socket_error, unacknowledged
from aiompi.config import Settings
from aiompi.leaf import stream, system_clock
from aiompi.leaf.memory import Span
from aiompi.leaf.stream import Stream
from aiompi.transports.connect import Route
from aiompi.transports.sockets import SocketConnection, SocketTransport
from aiompi.transports.table import (
    HEADER_SIZE,
    POLL_CONTROL,
    POLL_IN,
    WHOLE_FRAME,
    Card,
    Connection,
    Host,
    Link,
)

if TYPE_CHECKING:
    from aiompi.transports.tcp.multi_host import MultiHost
    from aiompi.transports.tcp.stripes import RailListener, Stripes

LENGTH_SIZE = 8
PREFIX_SIZE = LENGTH_SIZE + HEADER_SIZE
READ_BUFFER_SIZE = 2 * (PREFIX_SIZE + WHOLE_FRAME)
COPY_LIMIT = 4096
"""Up to this size, copying a payload after its header costs less than a second iovec."""
SLICES_PER_FRAME = 4
"""Each write ends with a short packet, so fewer and longer writes move a payload faster."""
SLICES_PER_TLS_FRAME = 2
"""An encrypted byte takes twice as long, and a frame must not hold up the loop for longer."""
LINGER_INTERVAL = 0.002
WOULD_BLOCK = -errno.EAGAIN
IN_BURST = 1 << 62
"""In the word that holds a frame's length: later frames may wait for its acknowledgement."""
RAIL_SHIFT = 32
"""Above this bit of that word: 1 more than the rail that carries the payload, if one does."""
BURST_START = 3
"""The frame with which a series becomes a burst. It leaves at once, as do those before it."""
BURST_GAP = 20e-6
"""The longest time between two frames of a burst."""
ACK_DELAY = 30e-6
"""A sooner acknowledgement would cut a burst into more packets."""
CAN_ACKNOWLEDGE = hasattr(socket, "TCP_QUICKACK")


class TcpConnection(SocketConnection):
    """``read_buffer[start:stop]`` has been read and not yet delivered."""

    stream: Stream

    def __init__(self, link: Link) -> None:
        SocketConnection.__init__(self, link)
        self.read_buffer = Span()
        self.start = 0
        self.stop = 0
        self.header = Span(bytearray(HEADER_SIZE))
        self.long_remaining = 0
        self.after_long = False
        self.written = 0
        self.blocked = False
        self.needs_watch = False
        """Whether the next write starts `MultiHost.watch_writes`."""
        self.series = 0
        """How many short frames have been written in quick succession, up to `BURST_START`."""
        self.last_write = 0.0
        self.last_poll = 0
        """The transport's ``polls`` at the last write."""
        self.combining = self.peer_combining = False
        self.events = EVENT_READ
        """What the selector watches ``sock`` for. With none, it is not registered."""
        self.on_events: Callable[[int], None] | None = None
        self.stripes: Stripes | None = None
        self.rail: Stream | None = None
        """If set, the ``long_remaining`` bytes come from there, and before all other input."""


class TcpTransport(SocketTransport):
    """Listens on loopback, unless the settings name interfaces."""

    def preparation(self, settings: Settings) -> Callable[[], object] | None:
        expects_tls = settings.tls == "always" or (settings.tls == "auto" and settings.interface)
        return load_tls if expects_tls else None

    def init(self, host: Host, restart: bool) -> None:
        self.host = host
        self.multi_host: MultiHost | None = None
        if host.settings.interface:
            from aiompi.transports.tcp import multi_host

            self.multi_host = multi_host.MultiHost(self)
        SocketTransport.init(self, host, restart)
        self.max_payload = max(WHOLE_FRAME, SLICES_PER_FRAME * host.settings.slice_size)
        self.write_buffer = Span(bytearray(PREFIX_SIZE + COPY_LIMIT))
        self.landing = Span()
        self.by_descriptor: dict[int, TcpConnection] = {}
        self.selector_descriptor = self.selector.fileno()
        self.ready_descriptors = Span(bytearray(8 * 64))
        self.polls = 0
        self.combining: list[TcpConnection] = []
        """The vcs on which a burst has begun since the last poll."""
        self.acks_due: dict[TcpConnection, None] = {}
        self.ack_time = 0.0
        self.rails: list[RailListener] = []
        if self.multi_host and len(self.multi_host.nics) > 1 and host.settings.rails > 1:
            self._listen_on_rails(self.multi_host)

    def _listen_on_rails(self, multi_host: "MultiHost") -> None:
        from aiompi.transports.tcp import stripes

        for nic in multi_host.nearest:
            with contextlib.suppress(OSError):  # such as an IPv6 address that is not ready
                self.rails.append(stripes.RailListener(self, nic, len(self.rails)))

    def stripes_of(self, vc: TcpConnection) -> "Stripes":
        """The rails of an open vc, if this rank has any."""
        if vc.stripes is None:
            from aiompi.transports.tcp import stripes

            vc.stripes = stripes.Stripes(self, vc, self.rails)
        return vc.stripes

    def finalize(self) -> None:
        self._end_bursts()
        for rail in self.rails:
            rail.manager.close()
        SocketTransport.finalize(self)

    def listen(self) -> socket.socket:
        if self.multi_host:
            return self.multi_host.listen()
        listener = socket.create_server(("127.0.0.1", 0))
        self.prepare(listener)
        return listener

    def listen_on_network(self) -> list[str]:
        """Accept from other hosts too, under the same port. Returns the addresses, best first."""
        if self.multi_host is None:
            from aiompi.transports.tcp import multi_host

            made = multi_host.MultiHost(self)
            made.listen_also(self.connection_manager.listener.getsockname()[1])
            self.multi_host = made
        return self.multi_host.offered

    def get_business_card(self) -> Card:
        host, port = self.connection_manager.listener.getsockname()[:2]
        card = self.multi_host.card(port) if self.multi_host else {"host": host, "port": port}
        return card | {"rails": [rail.entry for rail in self.rails]} if self.rails else card

    def reaches(self, card: Card) -> bool:
        if self.rails:
            from aiompi.transports.rails import read_nics

            read_nics(card.get("rails", ()), int)  # raises now, and not in the first long send
        return True

    def address(self, card: Card) -> tuple[int, Any]:
        return self.addresses(card)[0][:2]

    def addresses(self, card: Card) -> list[Route]:
        if self.multi_host:
            return self.multi_host.routes(card)
        hosts = [card["host"], *card.get("others", ())]
        return [(family_of(host), (host, card["port"])) for host in hosts]

    def prepare(self, sock: socket.socket) -> None:
        if self.multi_host:
            self.multi_host.prepare(sock)
        else:
            # Loopback has no congestion, and an algorithm that paces, such as BBR, only slows it.
            with contextlib.suppress(OSError, AttributeError):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")

    def tls_policy(self, sock: socket.socket) -> int:
        return tls_policy(self.host.settings.tls, sock)

    def new_connection(self, link: Link) -> SocketConnection:
        return TcpConnection(link)

    def attach(self, vc: SocketConnection, sock: socket.socket, descriptors: list[int]) -> None:
        assert isinstance(vc, TcpConnection)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        vc.read_buffer.allocate(READ_BUFFER_SIZE)
        if isinstance(sock, EncryptedSocket):
            vc.stream = sock.stream
            slice_size = self.host.settings.slice_size
            self.max_payload = max(WHOLE_FRAME, SLICES_PER_TLS_FRAME * slice_size)
        else:
            vc.stream = Stream(sock)

    def open(self, vc: SocketConnection, sock: socket.socket) -> None:
        assert isinstance(vc, TcpConnection)
        if self.multi_host:
            vc.needs_watch = self.multi_host.opened(vc, sock)
        self.by_descriptor[sock.fileno()] = vc
        vc.on_events = partial(self._dispatch, vc)
        SocketTransport.open(self, vc, sock)
        if vc.open and vc.stream.buffered:
            self._read(vc)  # the frames that came with the handshake's last message

    def detach(self, vc: Any) -> None:
        if vc.stripes is not None:
            vc.stripes.close()
        vc.stripes = vc.rail = vc.on_events = None
        del self.by_descriptor[vc.stream.descriptor]
        vc.stream.descriptor = -1  # the number may now be given to another file
        if self.multi_host:
            self.multi_host.closed(vc)

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, TcpConnection)
        if vc.open:
            self.set_event(vc, EVENT_READ, True)  # the base class unregisters it
        SocketTransport.vc_destroy(self, vc)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, TcpConnection)
        if nbytes > WHOLE_FRAME and self.rails and self.stripes_of(vc).takes_frame(nbytes):
            return self.stripes_of(vc).write(header, payload, offset, nbytes)
        return self._write(vc, nbytes, header, payload, offset, nbytes)

    def announce_stripe(self, vc: TcpConnection, header: Span, rail: int, nbytes: int) -> bool:
        """As `send`, for the prefix of ``nbytes`` that travel on the peer's rail ``rail``."""
        vc.series = 0
        return self._write(vc, (rail + 1) << RAIL_SHIFT | nbytes, header, header, 0, 0)

    def _write(
        self, vc: TcpConnection, length: int, header: Span, payload: Span, offset: int, nbytes: int
    ) -> bool:
        if vc.needs_watch and self.multi_host is not None:
            self.multi_host.watch_writes(vc)
        write_buffer, written = self.write_buffer, vc.written
        combine = written == 0 and self._continues_burst(vc, nbytes)
        write_buffer.set_word(0, length | IN_BURST if combine else length)
        write_buffer.write(LENGTH_SIZE, header, 0, HEADER_SIZE)
        if nbytes <= COPY_LIMIT:
            write_buffer.write(PREFIX_SIZE, payload, offset, nbytes)
            count = vc.stream.write(write_buffer, written, PREFIX_SIZE + nbytes, payload, 0, 0)
        else:
            start = min(written, PREFIX_SIZE)
            skipped = written - start
            count = vc.stream.write(
                write_buffer, start, PREFIX_SIZE, payload, offset + skipped, nbytes - skipped
            )
        whole = written + count == PREFIX_SIZE + nbytes
        if vc.combining != (combine and whole):
            self._set_combining(vc, not vc.combining)
        if whole:
            vc.written = 0
            vc.partly_sent = False
            vc.last_write = system_clock.monotonic()
        elif count < 0 and count != WOULD_BLOCK:
            # If the connection is broken, reading finds that, after the peer's last frames.
            self.retry(vc, socket_error(-count), partial(_write_again, vc))
        else:
            vc.written += max(0, count)
            vc.partly_sent = vc.written > 0
            self._set_blocked(vc, True)
        return whole

    def _continues_burst(self, vc: TcpConnection, nbytes: int) -> bool:
        if nbytes > WHOLE_FRAME:
            vc.series = 0
        elif vc.last_poll != self.polls or system_clock.monotonic() - vc.last_write > BURST_GAP:
            vc.series, vc.last_poll = 1, self.polls
        elif vc.series < BURST_START:
            vc.series += 1
        return vc.series == BURST_START and CAN_ACKNOWLEDGE

    def _set_combining(self, vc: TcpConnection, combining: bool) -> None:
        vc.combining = combining
        vc.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, not combining)
        if combining:
            self.combining.append(vc)

    def _end_bursts(self) -> None:
        """Send the frames that our kernel holds."""
        while self.combining:
            vc = self.combining.pop()
            if vc.open and vc.combining:
                self._set_combining(vc, False)

    def _acknowledge(self) -> None:
        """Have the peers' kernels send the frames that they hold."""
        while self.acks_due:
            vc = self.acks_due.popitem()[0]
            if vc.open and vc.peer_combining and CAN_ACKNOWLEDGE:
                vc.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)
                # Later acknowledgements can again travel with our own frames.
                vc.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 0)

    def _set_blocked(self, vc: TcpConnection, blocked: bool) -> None:
        vc.blocked = blocked
        self.set_event(vc, EVENT_WRITE, blocked)

    def set_event(self, vc: TcpConnection, event: int, wanted: bool) -> None:
        """Start or stop watching the socket of an open vc for ``event``."""
        before, vc.events = vc.events, vc.events | event if wanted else vc.events & ~event
        if not vc.events and before:
            self.selector.unregister(vc.sock)
        elif vc.events != before:
            change = self.selector.modify if before else self.selector.register
            change(vc.sock, vc.events, vc.on_events)

    def poll(self, what: int) -> bool:
        self.polls += 1
        if self.combining:
            self._end_bursts()
        if self.acks_due and system_clock.monotonic() >= self.ack_time:
            self._acknowledge()
        if what & POLL_CONTROL == 0 and len(self.connections) == 1:
            vc: TcpConnection = self.connections[0]
            if not vc.blocked:
                # Reading the only socket saves the system call that would ask about it.
                return what & POLL_IN != 0 and self._read(vc)
        return self._read_ready()

    def _read_ready(self) -> bool:
        count = stream.find_ready(self.selector_descriptor, self.ready_descriptors)
        needs_selector = count < 0
        for index in range(count):
            vc = self.by_descriptor.get(self.ready_descriptors.word(8 * index))
            if vc is None or vc.blocked:
                needs_selector = True
            else:
                self._read(vc)
        return (needs_selector and self.select()) or count > 0

    def arm(self) -> bool:
        self._end_bursts()
        self._acknowledge()
        return True

    def ready(self, vc: Any, events: int) -> None:
        if events & EVENT_READ:
            self._read(vc)
        if events & EVENT_WRITE and vc.open and vc.blocked:
            self._set_blocked(vc, False)
            vc.link.writable()

    def _read(self, vc: TcpConnection) -> bool:
        worked = self._read_once(vc)
        # No descriptor would report what the stream holds, so it must hold nothing after a poll.
        while vc.open and (vc.stream.buffered if vc.rail is None else vc.rail.buffered):
            worked |= self._read_once(vc)
        return worked

    def read_share(self) -> int:
        """The longest read. One poll may read from every peer, and must not hold up the loop."""
        return self.max_payload // min(len(self.connections), SLICES_PER_FRAME)

    def _read_stripe(self, vc: TcpConnection) -> bool:
        stripes = self.stripes_of(vc)
        count = stripes.read(vc.header, vc.long_remaining)
        vc.long_remaining -= count
        if vc.long_remaining == 0:
            vc.rail = None
            self._deliver(vc)
            if vc.open and vc.rail is None:
                stripes.watch(None)
        return count > 0

    def _await_stripe(self, vc: TcpConnection, length: int) -> None:
        number, vc.long_remaining = (length >> RAIL_SHIFT) - 1, length & 0xFFFFFFFF
        rail = None if vc.stripes is None else vc.stripes.incoming.get(number)
        if vc.stripes is not None and vc.long_remaining == 0:
            self.end(vc, vc.stripes.describe_loss(number))
        elif rail is None:
            self.end(vc, f"it sent a frame of length {length}")
        else:
            vc.rail = rail.stream
            self.stripes_of(vc).watch(rail)

    def _read_once(self, vc: TcpConnection) -> bool:
        if vc.rail is not None:
            return self._read_stripe(vc)
        landing = vc.link.landing(vc.header, vc.long_remaining) if vc.long_remaining else None
        # After a long frame another is likely: read only its prefix, to avoid a copy of it too.
        room = PREFIX_SIZE if vc.after_long else READ_BUFFER_SIZE - vc.stop
        if landing is None:
            count = vc.stream.read(vc.read_buffer, vc.stop, room)
        else:
            self.landing.hold(landing)
            count = vc.stream.read(self.landing, 0, min(self.landing.nbytes, self.read_share()))
            self.landing.release()
        if count == WOULD_BLOCK:
            return False
        if count < 0:
            error = socket_error(-count)
            if self.survives(vc, error):
                return False
            reason = f"its connection broke: {error.strerror}"
            if self.multi_host is not None and error.errno in NO_ANSWER:
                reason = self.multi_host.describe_loss(vc) or reason
            self.end(vc, reason)
        elif count == 0:
            self.end(vc, "its connection closed")
        elif landing is None:
            vc.stop += count
            vc.after_long = False
            self._deliver(vc)
        else:
            vc.long_remaining -= count
            vc.after_long = vc.long_remaining == 0
            vc.link.landed(vc.header, count)
        return True

    def _deliver(self, vc: TcpConnection) -> None:
        read_buffer = vc.read_buffer
        while vc.open and vc.start < vc.stop:
            start, available = vc.start, vc.stop - vc.start
            if vc.long_remaining:
                nbytes = min(available, vc.long_remaining)
                vc.long_remaining -= nbytes
                vc.start += nbytes
                vc.link.deliver(vc.header, read_buffer, start, nbytes)
                continue
            if available < PREFIX_SIZE:
                break
            nbytes = read_buffer.word(start)
            if nbytes < 0:
                self.end(vc, f"it sent a frame of length {nbytes}")
                return
            vc.peer_combining = nbytes & IN_BURST != 0
            nbytes &= ~IN_BURST
            vc.header.write(0, read_buffer, start + LENGTH_SIZE, HEADER_SIZE)
            if nbytes > WHOLE_FRAME:
                vc.long_remaining = nbytes
                vc.start += PREFIX_SIZE
                if nbytes >> RAIL_SHIFT:
                    self._await_stripe(vc, nbytes)
                    break
            elif available < PREFIX_SIZE + nbytes:
                break
            else:
                vc.start += PREFIX_SIZE + nbytes
                vc.link.deliver(vc.header, read_buffer, start + PREFIX_SIZE, nbytes)
        read_buffer.write(0, read_buffer, vc.start, vc.stop - vc.start)
        vc.stop -= vc.start
        vc.start = 0
        if vc.peer_combining:
            if not self.acks_due:
                self.ack_time = system_clock.monotonic() + ACK_DELAY
            self.acks_due[vc] = None

    def linger(self, vc: Any) -> None:
        # A close with input unread sends a reset, and that drops what is not yet acknowledged.
        if not vc.open:
            return
        if unacknowledged(vc.sock) == 0 and (vc.stripes is None or vc.stripes.is_flushed()):
            self.end(vc, "closed")
            return
        with contextlib.suppress(OSError):
            vc.sock.shutdown(socket.SHUT_WR)
        self.host.call_later(LINGER_INTERVAL, partial(self.linger, vc))


def _write_again(vc: TcpConnection) -> None:
    vc.link.writable()
