"""`PortConnection`: the connection to a port, over which the roots of two groups introduce them.

The caller proves the port's secret with `aiompi._util.handshake`, which may also start TLS.
Nothing is parsed before that. The messages that follow use `aiompi._util.framing`.
"""

import asyncio
import contextlib
import errno
import socket
from collections.abc import Iterator
from typing import Any

import aiompi
from aiompi._util import framing, handshake
from aiompi._util.sockets import TRANSIENT, leaves_host
from aiompi.transports.table import WIRE_VERSION

MAX_MESSAGE_LENGTH = 256 << 20
"""Room for the credentials of half a million ranks."""
READ_SIZE = 64 << 10
GONE = "the other side closed the port, gave up or died"


class PortConnectionError(Exception):
    """The other end is gone, or is not what it should be."""


class PortRejected(PortConnectionError):
    """The other end has another secret, version or protocol, so trying again will not help."""


def _protocol(wrong_secret: str = "") -> handshake.HandshakeProtocol:
    return handshake.HandshakeProtocol(
        magic=b"aiompi-port",
        version=f"{aiompi.__version__} (wire {WIRE_VERSION})",
        identity_format="",
        wrong_protocol="what listens there is not an aiompi port",
        wrong_version=(
            "it runs aiompi {theirs} and this rank {ours}; run the same aiompi in both jobs"
        ),
        wrong_secret=wrong_secret or "the secret is not that port's; give both sides the same one",
    )


async def challenge(sock: socket.socket, secret: bytes, tls: str) -> "PortConnection":
    """The port's side of the handshake. It takes over ``sock``."""
    with _shaking_hands(sock) as pending:
        server = handshake.ServerHandshake(_protocol(), policy=handshake.tls_policy(tls, sock))
        claim = await pending.run(pending.greet(server), server.policy)
        try:
            server.check_claim(claim, secret)
        except handshake.HandshakeError:
            pending.send(handshake.REJECTION)
            raise
        pending.send(server.verdict(True))
        return PortConnection(pending.sock, server.transcript)


async def answer(
    sock: socket.socket, secret: bytes, tls: str, wrong_secret: str = ""
) -> "PortConnection":
    """The caller's side. It takes over ``sock``. ``wrong_secret`` replaces that error's text."""
    with _shaking_hands(sock) as pending:
        policy = handshake.tls_policy(tls, sock)
        client = handshake.ClientHandshake(_protocol(wrong_secret), secret, policy=policy)
        greeting = await pending.run(pending.read_greeting(client), policy)
        await pending.run(pending.prove(client, greeting), policy)
        return PortConnection(pending.sock, client.transcript)


@contextlib.contextmanager
def _shaking_hands(sock: socket.socket) -> Iterator[handshake.HandshakeSocket]:
    """After a failure, close the socket and raise `PortConnectionError`."""
    pending = handshake.HandshakeSocket(sock)
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield pending
    except BaseException as error:
        pending.sock.close()
        if isinstance(error, handshake.HandshakeError):
            raise PortRejected(str(error)) from error
        if isinstance(error, OSError):
            raise _broken(error) from None
        raise


def _broken(error: OSError) -> PortConnectionError:
    from_tls = error.errno == errno.EBADMSG or type(error) is ConnectionAbortedError
    return PortConnectionError(error.strerror or str(error) if from_tls else GONE)


class PortConnection:
    """One end. ``nonces`` is the same at both, and new for each connection.

    It does its own I/O, because an asyncio transport would bypass a `TlsSocket`.
    """

    def __init__(self, sock: socket.socket, nonces: bytes) -> None:
        self.sock, self.nonces = sock, nonces
        self.addresses = sock.getsockname(), sock.getpeername()
        """Ours and theirs."""
        self.spans_hosts = leaves_host(sock)
        self._loop = asyncio.get_running_loop()
        self._unsent = bytearray()
        self._flushed, self._readable = asyncio.Event(), asyncio.Event()
        self._flushed.set()
        self._closed = False

    def move_to_running_loop(self) -> None:
        """Go on in another loop. Nothing may have been sent yet, and no `receive` may wait."""
        self._loop, self._readable = asyncio.get_running_loop(), asyncio.Event()

    def close(self) -> None:
        """Close it, once what was sent has left. A `receive` that waits fails."""
        if not self._closed:
            self._closed = True
            if not self._loop.is_closed():
                self._loop.remove_reader(self.sock.fileno())
                self._readable.set()
            if not self._unsent or self._loop.is_closed():
                self.sock.close()

    async def take_socket(self) -> socket.socket:
        """Wait until what was sent has left, and give up the socket, for another protocol."""
        await self._flushed.wait()
        if self._closed:
            raise PortConnectionError(GONE)
        self._closed = True
        return self.sock

    def is_dead(self) -> bool:
        """Whether the other end is known to have closed."""
        try:
            return self._closed or not socket.socket.recv(self.sock, 1, socket.MSG_PEEK)
        except OSError as error:
            return not _can_wait(error)

    def send(self, message: Any) -> None:
        """Send a message. If the other end is gone, the next `receive` says so."""
        if not self._closed:
            self._unsent += framing.encode_message(message)
            self._flush()

    def _flush(self) -> None:
        try:
            del self._unsent[: self.sock.send(self._unsent, socket.MSG_NOSIGNAL)]
        except OSError as error:
            if not _can_wait(error):
                self._unsent.clear()
        if self._unsent:
            self._flushed.clear()
            self._loop.add_writer(self.sock.fileno(), self._flush)
        elif not self._flushed.is_set():
            self._flushed.set()
            self._loop.remove_writer(self.sock.fileno())
            if self._closed:
                self.sock.close()

    async def receive(self) -> Any:
        """The next message."""
        header = await self._read(framing.HEADER.size)
        try:
            body = await self._read(framing.decode_header(header, MAX_MESSAGE_LENGTH))
            return framing.decode_body(body)
        except framing.FramingError as error:
            raise PortConnectionError(f"the other side sent {error}") from None

    async def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            try:
                part = b"" if self._closed else self.sock.recv(min(count - len(data), READ_SIZE))
            except OSError as error:
                if not _can_wait(error):
                    raise _broken(error) from None
                await self._wait_readable()
            else:
                if not part:
                    raise PortConnectionError(GONE)
                data += part
        return data

    async def _wait_readable(self) -> None:
        self._readable.clear()
        self._loop.add_reader(self.sock.fileno(), self._readable.set)
        try:
            await self._readable.wait()
        finally:
            if not self._closed:
                self._loop.remove_reader(self.sock.fileno())


def _can_wait(error: OSError) -> bool:
    return error.errno in (errno.EAGAIN, *TRANSIENT)
