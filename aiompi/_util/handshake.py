"""The handshake in which both ends of a socket prove that they know a secret. No I/O.

Transports, ports and the rendezvous server all use it. It has three messages of fixed size:

1. The server's *greeting*: the protocol, its version and a nonce.
2. The client's *claim*: its identity, a nonce and a MAC.
3. The server's *verdict*: a number, whose meaning depends on the protocol, and a MAC.

The secret is never sent. Each MAC covers the protocol, both nonces, both identities and the kind
of message, so it is of no use on another connection, to another server or in the other direction.
"""

import os
import struct

# Not from hashlib and hmac, which would start OpenSSL's digests in every rank.
from _blake2 import blake2b
from _operator import _compare_digest
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

MAGIC_SIZE, VERSION_SIZE, IDENTITY_SIZE, NONCE_SIZE = 11, 48, 48, 16
GREETING = struct.Struct(f"!{MAGIC_SIZE}s{VERSION_SIZE}s{NONCE_SIZE}s")
CLAIM = struct.Struct(f"!{IDENTITY_SIZE}s{NONCE_SIZE}s32s")
VERDICT = struct.Struct("!I32s")
REJECTION = bytes(VERDICT.size)
"""A verdict with no valid MAC. It tells a client that its secret is wrong, and nothing else."""

Identity = tuple[Any, ...]


class HandshakeError(Exception):
    """The other end speaks another protocol, or does not know the secret."""


class HandshakeVersionError(HandshakeError):
    """The other end speaks another version of the protocol."""


class HandshakeProtocol(NamedTuple):
    """One use of the handshake, with the error messages that its clients give."""

    magic: bytes
    """Exactly `MAGIC_SIZE` bytes that name the protocol."""
    version: str
    identity_format: str
    """The `struct` format of an identity, of at most `IDENTITY_SIZE` bytes."""
    wrong_protocol: str
    wrong_version: str
    """A template with the fields ``theirs`` and ``ours``."""
    wrong_secret: str

    def pack(self, identity: Identity) -> bytes:
        """An identity as it is sent and signed. An empty one is anonymous."""
        packed = struct.pack(self.identity_format, *identity) if identity else b""
        return packed.ljust(IDENTITY_SIZE, b"\0")

    def claimed_identity(self, claim: bytes) -> Identity:
        """Who the client says that it is. This is not proven yet."""
        return struct.unpack_from(self.identity_format, claim)


def _mac(secret: bytes, kind: str, transcript: bytes) -> bytes:
    """Keyed BLAKE2b (RFC 7693). HMAC would load a megabyte of OpenSSL into every rank."""
    key = blake2b(secret).digest()  # a key has at most 64 bytes, and a secret any number
    return blake2b(kind.encode() + b"\0" + transcript, key=key, digest_size=32).digest()


class ServerHandshake:
    """The side that accepted the socket. Send `greeting` first."""

    def __init__(self, protocol: HandshakeProtocol, identity: Identity = ()) -> None:
        self.greeting = GREETING.pack(
            protocol.magic, protocol.version.encode(), os.urandom(NONCE_SIZE)
        )
        self.transcript = self.greeting + protocol.pack(identity)
        """What the MACs cover. In the end it is the same at both ends, and unique to them."""
        self._protocol = protocol

    def check_claim(self, claim: bytes, secret: bytes) -> Identity:
        """Return the client's identity. Raises `HandshakeError` unless it proved ``secret``."""
        identity, nonce, mac = CLAIM.unpack(claim)
        self.transcript += identity + nonce
        if not _compare_digest(mac, _mac(secret, "claim", self.transcript)):
            raise HandshakeError("the client did not prove the secret")
        self._secret = secret
        return self._protocol.claimed_identity(claim)

    def verdict(self, value: int) -> bytes:
        """The last message, for a client whose claim was accepted."""
        return VERDICT.pack(value, _mac(self._secret, f"verdict {value:d}", self.transcript))


class ClientHandshake:
    """The side that connected. ``server`` is the identity that the other end must have."""

    def __init__(
        self,
        protocol: HandshakeProtocol,
        secret: bytes,
        identity: Identity = (),
        server: Identity = (),
    ) -> None:
        self.transcript = b""
        """As `ServerHandshake.transcript`."""
        self._protocol, self._secret = protocol, secret
        self._identity, self._server = protocol.pack(identity), protocol.pack(server)

    def claim(self, greeting: bytes) -> bytes:
        """Answer a greeting. Raises `HandshakeError` for another protocol or version."""
        magic, version, _ = GREETING.unpack(greeting)
        protocol = self._protocol
        if magic != protocol.magic:
            raise HandshakeError(protocol.wrong_protocol)
        if (version := version.rstrip(b"\0")) != protocol.version.encode()[:VERSION_SIZE]:
            theirs = version.decode(errors="replace")
            raise HandshakeVersionError(
                protocol.wrong_version.format(theirs=theirs, ours=protocol.version)
            )
        nonce = os.urandom(NONCE_SIZE)
        self.transcript = greeting + self._server + self._identity + nonce
        return CLAIM.pack(self._identity, nonce, _mac(self._secret, "claim", self.transcript))

    def check_verdict(self, verdict: bytes) -> int:
        """Return the verdict's value. Raises `HandshakeError` unless the server proved it."""
        value, mac = VERDICT.unpack(verdict)
        if not _compare_digest(mac, _mac(self._secret, f"verdict {value:d}", self.transcript)):
            raise HandshakeError(self._protocol.wrong_secret)
        return int(value)

    async def read_greeting(self, read_exactly: Callable[[int], Awaitable[bytes]]) -> bytes:
        """Read a greeting. Raises `HandshakeError` as soon as its start shows another protocol."""
        if (magic := await read_exactly(MAGIC_SIZE)) != self._protocol.magic:
            raise HandshakeError(self._protocol.wrong_protocol)
        return magic + await read_exactly(GREETING.size - MAGIC_SIZE)
