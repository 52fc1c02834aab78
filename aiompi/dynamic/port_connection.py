"""`PortConnection`: the connection to a port, over which the roots of two groups introduce them.

The port greets with its version and a nonce. The caller answers with a nonce and a MAC under the
secret in the port's name, and the port with a MAC of its own. Only then is anything parsed: after
that come msgpack letters, each behind its length.
"""

import asyncio
import contextlib
import hmac
import os
import struct
from typing import Any

import msgpack

import aiompi
from aiompi.transports.table import WIRE_VERSION

MAGIC = b"aiompi-port"
GREETING = struct.Struct("!11s48s16s")
PROOF = struct.Struct("!16s32s")
VERDICT = struct.Struct("!32s")
LENGTH = struct.Struct("!I")
LONGEST_LETTER = 256 << 20
"""Room for the passes of half a million ranks."""


class PortConnectionError(Exception):
    """The other end is gone, or is not what it should be."""


def our_version() -> bytes:
    """What must be equal at both ends."""
    return f"{aiompi.__version__} (wire {WIRE_VERSION})".encode()[:48]


class PortConnection:
    """One end. ``nonces`` is the same at both, and new for each line."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.nonces = b""

    def close(self) -> None:
        """Hang up, once what was sent has left."""
        with contextlib.suppress(RuntimeError):  # its loop has closed
            self.writer.close()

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

    def _mac(self, secret: bytes, role: bytes) -> bytes:
        return hmac.digest(secret, role + self.nonces, "sha256")

    async def challenge(self, secret: bytes) -> None:
        """The port's half of the proof."""
        ours = os.urandom(16)
        self._write(GREETING.pack(MAGIC, our_version(), ours))
        theirs, mac = PROOF.unpack(await self._read(PROOF.size))
        self.nonces = ours + theirs
        if not hmac.compare_digest(mac, self._mac(secret, b"caller")):
            self._write(bytes(VERDICT.size))
            raise PortConnectionError("a caller did not prove the port's secret")
        self._write(self._mac(secret, b"port"))

    async def answer(self, secret: bytes) -> None:
        """The caller's half of the proof."""
        magic = await self._read(len(MAGIC))
        if magic != MAGIC:
            raise PortConnectionError("what listens there is not an aiompi port")
        _, version, theirs = GREETING.unpack(magic + await self._read(GREETING.size - len(MAGIC)))
        if (version := version.rstrip(b"\0")) != our_version():
            raise PortConnectionError(
                f"it runs aiompi {version.decode(errors='replace')} and this rank "
                f"{our_version().decode()}; run the same aiompi in both jobs"
            )
        ours = os.urandom(16)
        self.nonces = theirs + ours
        self._write(PROOF.pack(ours, self._mac(secret, b"caller")))
        if not hmac.compare_digest(await self._read(VERDICT.size), self._mac(secret, b"port")):
            raise PortConnectionError(
                "the secret in the name is not that port's; give the name unchanged"
            )

    def send(self, letter: Any) -> None:
        """Send a letter. If the other end is gone, the next `receive` says so."""
        packed = msgpack.packb(letter)
        self._write(LENGTH.pack(len(packed)) + packed)

    async def receive(self) -> Any:
        """The next letter."""
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        if length > LONGEST_LETTER:
            raise PortConnectionError(f"the other side announced a letter of {length} bytes")
        try:
            return msgpack.unpackb(await self._read(length))
        except ValueError:
            raise PortConnectionError("the other side sent a letter that can't be read") from None
