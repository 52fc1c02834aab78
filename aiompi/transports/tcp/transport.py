"""The "tcp" netmod: length-prefixed frames on one connection for each peer.

Short frames are read many at a time into the vc's read buffer. The payload of a long frame is read
directly into its destination.
"""

import contextlib
import fcntl
import socket
import sys
import termios
from functools import partial
from selectors import EVENT_READ, EVENT_WRITE
from socket import MSG_NOSIGNAL
from typing import TYPE_CHECKING, Any

from aiompi._util.sockets import family_of
from aiompi.leaf.memory import Span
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

LENGTH_SIZE = 8
PREFIX_SIZE = LENGTH_SIZE + HEADER_SIZE
READ_BUFFER_SIZE = 2 * (PREFIX_SIZE + WHOLE_FRAME)
COPY_LIMIT = 4096
"""Up to this size, copying a payload after its header costs less than a second iovec."""
LINGER_INTERVAL = 0.002


class TcpConnection(SocketConnection):
    """``read_buffer[start:stop]`` has been read and not yet delivered."""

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


class TcpTransport(SocketTransport):
    """Listens on loopback, unless the settings name interfaces."""

    def init(self, host: Host, restart: bool) -> None:
        self.host = host
        self.multi_host: MultiHost | None = None
        if host.settings.interface:
            from aiompi.transports.tcp import multi_host

            self.multi_host = multi_host.MultiHost(self)
        SocketTransport.init(self, host, restart)
        self.max_payload = max(WHOLE_FRAME, host.settings.slice_size)
        self.write_buffer = Span(bytearray(PREFIX_SIZE + COPY_LIMIT))

    def listen(self) -> socket.socket:
        return (
            self.multi_host.listen() if self.multi_host else socket.create_server(("127.0.0.1", 0))
        )

    def get_business_card(self) -> Card:
        host, port = self.connection_manager.listener.getsockname()[:2]
        return self.multi_host.card(port) if self.multi_host else {"host": host, "port": port}

    def reaches(self, card: Card) -> bool:
        return True

    def address(self, card: Card) -> tuple[int, Any]:
        return self.addresses(card)[0]

    def addresses(self, card: Card) -> list[tuple[int, Any]]:
        hosts = (
            self.multi_host.hosts(card)
            if self.multi_host
            else [card["host"], *card.get("others", ())]
        )
        return [(family_of(host), (host, card["port"])) for host in hosts]

    def prepare(self, sock: socket.socket) -> None:
        if self.multi_host:
            self.multi_host.prepare(sock)

    def new_connection(self, link: Link) -> SocketConnection:
        return TcpConnection(link)

    def attach(self, vc: SocketConnection, sock: socket.socket, descriptors: list[int]) -> None:
        assert isinstance(vc, TcpConnection)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        vc.read_buffer.allocate(READ_BUFFER_SIZE)

    def open(self, vc: SocketConnection, sock: socket.socket) -> None:
        if self.multi_host:
            self.multi_host.opened(vc, sock)
        SocketTransport.open(self, vc, sock)

    def detach(self, vc: Any) -> None:
        if self.multi_host:
            self.multi_host.closed(vc)

    def send(self, vc: Connection, header: Span, payload: Span, offset: int, nbytes: int) -> bool:
        assert isinstance(vc, TcpConnection)
        return self._write(vc, header, payload, offset, nbytes)

    def _write(
        self, vc: TcpConnection, header: Span, payload: Span, offset: int, nbytes: int
    ) -> bool:
        write_buffer, written = self.write_buffer, vc.written
        write_buffer.set_word(0, nbytes)
        write_buffer.write(LENGTH_SIZE, header, 0, HEADER_SIZE)
        try:
            if nbytes <= COPY_LIMIT:
                write_buffer.write(PREFIX_SIZE, payload, offset, nbytes)
                rest = write_buffer.read(written, PREFIX_SIZE + nbytes - written)
                written += vc.sock.send(rest, MSG_NOSIGNAL)
            else:
                skipped = max(0, written - PREFIX_SIZE)
                prefix = write_buffer.read(0, PREFIX_SIZE)[written:]
                parts: list[Any] = [prefix, payload.view(offset + skipped, nbytes - skipped)]
                written += vc.sock.sendmsg(parts, (), MSG_NOSIGNAL)
        except BlockingIOError:
            pass
        except OSError as error:
            # If the connection is broken, reading finds that, after the peer's last frames.
            self.retry(vc, error, partial(_write_again, vc))
            return False
        if written == PREFIX_SIZE + nbytes:
            vc.written = 0
            vc.partly_sent = False
            return True
        vc.written = written
        vc.partly_sent = written > 0
        self._set_blocked(vc, True)
        return False

    def _set_blocked(self, vc: TcpConnection, blocked: bool) -> None:
        vc.blocked = blocked
        events = EVENT_READ | EVENT_WRITE if blocked else EVENT_READ
        self.selector.modify(vc.sock, events, self.selector.get_key(vc.sock).data)

    def poll(self, what: int) -> bool:
        count = len(self.connections)
        if count == 1 and not what & POLL_CONTROL:
            vc: TcpConnection = self.connections[0]
            if not vc.blocked:
                # Reading the only socket saves the system call that would ask about it.
                return bool(what & POLL_IN) and self._read(vc)
        return (count > 0 or what & POLL_CONTROL != 0) and self.select()

    def ready(self, vc: Any, events: int) -> None:
        if events & EVENT_READ:
            self._read(vc)
        if events & EVENT_WRITE and vc.open and vc.blocked:
            self._set_blocked(vc, False)
            vc.link.writable()

    def _read(self, vc: TcpConnection) -> bool:
        landing = vc.link.landing(vc.header, vc.long_remaining) if vc.long_remaining else None
        # After a long frame another is likely: read only its prefix, to avoid a copy of it too.
        room = PREFIX_SIZE if vc.after_long else READ_BUFFER_SIZE - vc.stop
        try:
            count = vc.sock.recv_into(
                vc.read_buffer.view(vc.stop, room) if landing is None else landing
            )
        except BlockingIOError:
            return False
        except OSError as error:
            if self.survives(vc, error):
                return False
            self.end(vc, f"its connection broke: {error.strerror}")
            return True
        if count == 0:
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
            vc.header.write(0, read_buffer, start + LENGTH_SIZE, HEADER_SIZE)
            if nbytes > WHOLE_FRAME:
                vc.long_remaining = nbytes
                vc.start += PREFIX_SIZE
            elif available < PREFIX_SIZE + nbytes:
                break
            else:
                vc.start += PREFIX_SIZE + nbytes
                vc.link.deliver(vc.header, read_buffer, start + PREFIX_SIZE, nbytes)
        read_buffer.write(0, read_buffer, vc.start, vc.stop - vc.start)
        vc.stop -= vc.start
        vc.start = 0

    def linger(self, vc: Any) -> None:
        # A close with input unread sends a reset, and that drops what is not yet acknowledged.
        if not vc.open:
            return
        if unacknowledged(vc.sock) == 0:
            self.end(vc, "closed")
            return
        with contextlib.suppress(OSError):
            vc.sock.shutdown(socket.SHUT_WR)
        self.host.call_later(LINGER_INTERVAL, partial(self.linger, vc))


def _write_again(vc: TcpConnection) -> None:
    vc.link.writable()


def unacknowledged(sock: socket.socket) -> int | None:
    """The bytes that the peer's kernel has not acknowledged. Only Linux reports this."""
    if sys.platform != "linux":
        return None
    return int.from_bytes(fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)), sys.byteorder)
