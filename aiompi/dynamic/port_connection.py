"""`PortConnection`: the connection to a port, over which the roots of two groups introduce them.

The caller proves the port's secret with `aiompi._util.handshake`. Nothing is parsed
before that. The messages that follow use `aiompi._util.framing`.
"""

import asyncio
import contextlib
import os
import socket
from typing import Any

import aiompi
from aiompi._util import framing, handshake
from aiompi.transports.table import WIRE_VERSION

MAX_MESSAGE_LENGTH = 256 << 20
"""Room for the credentials of half a million ranks."""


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


class PortConnection:
    """One end. ``nonces`` is the same at both, and new for each connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.nonces = b""

    def close(self) -> None:
        """Hang up, once what was sent has left."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.writer.close()

    def take_socket(self) -> socket.socket:
        """Stop reading, and return a copy of the socket, for another protocol. `send` still works.

        The copy stays connected after `close`.
        """
        if self.is_dead():
            raise PortConnectionError("the other side gave up or died")
        transport: Any = self.writer.transport
        transport.pause_reading()
        sock = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
        sock.setblocking(False)
        return sock

    def is_dead(self) -> bool:
        """Whether the other end is known to have hung up."""
        return self.reader.at_eof() or self.writer.is_closing()

    def spans_hosts(self) -> bool:
        """Whether the other end is on another host."""
        ours, theirs = map(self.writer.get_extra_info, ("sockname", "peername"))
        return bool(ours and theirs and ours[0] != theirs[0] and not ours[0].startswith("127."))

    async def _read(self, count: int) -> bytes:
        try:
            return await self.reader.readexactly(count)
        except (asyncio.IncompleteReadError, OSError):
            raise PortConnectionError("the other side closed the port, gave up or died") from None

    def _write(self, data: bytes) -> None:
        if not self.writer.is_closing():  # the next read says so
            self.writer.write(data)

    async def challenge(self, secret: bytes) -> None:
        """The port's side of the handshake."""
        server = handshake.ServerHandshake(_protocol())
        self._write(server.greeting)
        try:
            server.check_claim(await self._read(handshake.CLAIM.size), secret)
        except handshake.HandshakeError as error:
            self._write(handshake.REJECTION)
            raise PortConnectionError(str(error)) from None
        self._write(server.verdict(True))
        self.nonces = server.transcript

    async def answer(self, secret: bytes, wrong_secret: str = "") -> None:
        """The caller's side of the handshake. ``wrong_secret`` replaces that error's text."""
        client = handshake.ClientHandshake(_protocol(wrong_secret), secret)
        try:
            self._write(client.claim(await client.read_greeting(self._read)))
            client.check_verdict(await self._read(handshake.VERDICT.size))
        except handshake.HandshakeError as error:
            raise PortRejected(str(error)) from None
        self.nonces = client.transcript

    def send(self, message: Any) -> None:
        """Send a message. If the other end is gone, the next `receive` says so."""
        self._write(framing.encode_message(message))

    async def receive(self) -> Any:
        """The next message."""
        header = await self._read(framing.HEADER.size)
        try:
            body = await self._read(framing.decode_header(header, MAX_MESSAGE_LENGTH))
            return framing.decode_body(body)
        except framing.FramingError as error:
            raise PortConnectionError(f"the other side sent {error}") from None
