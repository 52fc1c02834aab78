"""The handshake in which both ends of a socket prove that they know a secret, and start TLS.

Transports, ports and the rendezvous server all use it. It has three messages of fixed size:

1. The server's *greeting*: the protocol, its version, its TLS policy and a nonce.
2. The client's *claim*: its TLS policy, its identity, a nonce and a MAC.
3. The server's *verdict*: a number, whose meaning depends on the protocol, and a MAC.

If either policy requires TLS, that starts after the first byte of the claim, which is the policy.
All that follows is encrypted. If the other policy refuses TLS, both ends give up.

The secret is never sent. Each MAC covers the protocol, both policies, both nonces, both identities,
the kind of message and the hash of the server's certificate. So it is of no use on another
connection, to another server, in the other direction, or to a relay with a certificate of its own.

`ServerHandshake` and `ClientHandshake` do no I/O. `HandshakeSocket` runs them on a socket.
"""

import contextlib
import functools
import os
import socket
import struct

# Not from hashlib and hmac, which would start OpenSSL's digests in every rank.
from _blake2 import blake2b
from _operator import _compare_digest
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from aiompi._util.sockets import TRANSIENT, EncryptedSocket, leaves_host, send_all

if TYPE_CHECKING:
    from aiompi._util.tls import TlsSocket

MAGIC_SIZE, VERSION_SIZE, IDENTITY_SIZE, NONCE_SIZE = 11, 48, 48, 15
GREETING = struct.Struct(f"!{MAGIC_SIZE}s{VERSION_SIZE}sB{NONCE_SIZE}s")
CLAIM = struct.Struct(f"!B{IDENTITY_SIZE}s{NONCE_SIZE}s32s")
VERDICT = struct.Struct("!I32s")
REJECTION = bytes(VERDICT.size)
"""A verdict with no valid MAC. It tells a client that its secret is wrong, and nothing else."""
TLS_OPTIONAL, TLS_REQUIRED, TLS_REFUSED = 0xF5, 0xF6, 0xF7
"""The TLS policies. No text starts with these bytes."""

T = TypeVar("T")
Script = Generator[int, bytes, T]
"""One side's steps. It yields how many bytes it needs next, or 0 to wait until there are some."""
Identity = tuple[Any, ...]


class HandshakeError(Exception):
    """The other end speaks another protocol, or does not know the secret."""


class HandshakeVersionError(HandshakeError):
    """The other end speaks another version of the protocol."""


class TlsSettingError(HandshakeError):
    """One end requires TLS, and the other refuses it or can't load it."""


def tls_policy(setting: str, sock: socket.socket) -> int:
    """What ``AIOMPI_TLS=setting`` asks of a connected TCP socket."""
    if isinstance(sock, EncryptedSocket):
        return TLS_OPTIONAL  # an earlier handshake has started it
    if setting == "off":
        return TLS_REFUSED
    return TLS_REQUIRED if setting == "always" or leaves_host(sock) else TLS_OPTIONAL


def _uses_tls(ours: int, theirs: int) -> bool:
    if {ours, theirs} == {TLS_REQUIRED, TLS_REFUSED}:
        off, on = ("this", "the other") if ours == TLS_REFUSED else ("the other", "this")
        raise TlsSettingError(
            f"{off} side has AIOMPI_TLS=off, and {on} side requires TLS; give both the same setting"
        )
    return TLS_REQUIRED in (ours, theirs)


@functools.cache
def load_tls() -> "type[TlsSocket]":
    """Import the TLS code, which is slow the first time. Raises `ImportError`."""
    try:
        from aiompi._util.tls import TlsSocket
    except ImportError as error:
        raise ImportError(
            f"TLS needs the package cryptography ({error}); install a version that aiompi "
            "supports, or on a trusted network set AIOMPI_TLS=off"
        ) from error
    return TlsSocket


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
        return struct.unpack_from(self.identity_format, CLAIM.unpack(claim)[1])


def _mac(secret: bytes, kind: str, transcript: bytes) -> bytes:
    """Keyed BLAKE2b (RFC 7693). HMAC would load a megabyte of OpenSSL into every rank."""
    key = blake2b(secret).digest()  # a key has at most 64 bytes, and a secret any number
    return blake2b(kind.encode() + b"\0" + transcript, key=key, digest_size=32).digest()


class ServerHandshake:
    """The side that accepted the socket. Send `greeting` first."""

    def __init__(
        self, protocol: HandshakeProtocol, identity: Identity = (), policy: int = TLS_OPTIONAL
    ) -> None:
        self.policy = policy
        self.greeting = GREETING.pack(
            protocol.magic, protocol.version.encode(), policy, os.urandom(NONCE_SIZE)
        )
        self.transcript = self.greeting + protocol.pack(identity)
        """What the MACs cover. In the end it is the same at both ends, and unique to them."""
        self.certificate_hash = b""
        self._protocol = protocol

    def check_claim(self, claim: bytes, secret: bytes) -> Identity:
        """Return the client's identity. Raises `HandshakeError` unless it proved ``secret``."""
        policy, identity, nonce, mac = CLAIM.unpack(claim)
        self.transcript += self.certificate_hash + bytes([policy]) + identity + nonce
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
        policy: int = TLS_OPTIONAL,
    ) -> None:
        self.policy = policy
        self.certificate_hash = b""
        self.transcript = b""
        """As `ServerHandshake.transcript`."""
        self._protocol, self._secret = protocol, secret
        self._identity, self._server = protocol.pack(identity), protocol.pack(server)

    def check_magic(self, magic: bytes) -> None:
        """Raise `HandshakeError` if a greeting that starts like this is of another protocol."""
        if magic != self._protocol.magic:
            raise HandshakeError(self._protocol.wrong_protocol)

    def check_greeting(self, greeting: bytes) -> int:
        """Return the server's policy. Raises `HandshakeError` for another protocol or version."""
        magic, version, policy, _ = GREETING.unpack(greeting)
        protocol = self._protocol
        self.check_magic(magic)
        if (version := version.rstrip(b"\0")) != protocol.version.encode()[:VERSION_SIZE]:
            theirs = version.decode(errors="replace")
            raise HandshakeVersionError(
                protocol.wrong_version.format(theirs=theirs, ours=protocol.version)
            )
        return int(policy)

    def claim(self, greeting: bytes) -> bytes:
        """Answer a greeting. Raises what `check_greeting` does."""
        self.check_greeting(greeting)
        fields = bytes([self.policy]) + self._identity + os.urandom(NONCE_SIZE)
        self.transcript = greeting + self._server + self.certificate_hash + fields
        return fields + _mac(self._secret, "claim", self.transcript)

    def check_verdict(self, verdict: bytes) -> int:
        """Return the verdict's value. Raises `HandshakeError` unless the server proved it."""
        value, mac = VERDICT.unpack(verdict)
        if not _compare_digest(mac, _mac(self._secret, f"verdict {value:d}", self.transcript)):
            raise HandshakeError(self._protocol.wrong_secret)
        return int(value)


class HandshakeSocket:
    """A non-blocking socket during its handshake. When TLS starts, ``sock`` is replaced."""

    script: Script[Any]

    def __init__(self, sock: socket.socket) -> None:
        self.sock = sock
        self.wanted = 0
        self.received = b""

    def send(self, message: bytes) -> None:
        """Send a handshake message. A new socket always has room for it."""
        send_all(self.sock, message)

    def recv(self, count: int) -> bytes:
        """Read at most ``count`` bytes for the script."""
        return self.sock.recv(count)

    def advance(self) -> None:
        """Run ``script`` until it must wait for the socket. At its end, raise `StopIteration`.

        It takes only what the script asks for, since other messages may follow.
        """
        if not self.wanted:
            self.wanted = next(self.script)
        while self.wanted:
            try:
                data = self.recv(self.wanted - len(self.received))
            except OSError as error:
                # After a transient error, the peer may have finished and take a close for a death.
                if isinstance(error, BlockingIOError) or error.errno in TRANSIENT:
                    return
                raise
            if not data:
                raise ConnectionResetError(
                    "the other end closed the connection during the handshake"
                )
            self.received += data
            if len(self.received) == self.wanted:
                message, self.received = self.received, b""
                self.wanted = self.script.send(message)

    async def run(self, script: Script[T], policy: int) -> T:
        """Run a script on the event loop, for a side with this TLS policy. Return its result."""
        import asyncio  # not at the top: it would slow the start of the rendezvous server

        if policy == TLS_REQUIRED and not load_tls.cache_info().currsize:
            with contextlib.suppress(ImportError):  # the script raises it again
                await asyncio.to_thread(load_tls)
        loop, descriptor, readable = asyncio.get_running_loop(), self.sock.fileno(), asyncio.Event()
        self.script, self.wanted = script, 0
        loop.add_reader(descriptor, readable.set)
        try:
            while True:
                self.advance()
                await readable.wait()
                readable.clear()
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            loop.remove_reader(descriptor)

    def greet(self, server: ServerHandshake) -> Script[bytes]:
        """The server's steps up to the claim, which it returns unchecked."""
        self.send(server.greeting)
        policy = yield 1
        if _uses_tls(server.policy, policy[0]):
            server.certificate_hash = yield from self._start_tls(as_server=True)
        return policy + (yield CLAIM.size - 1)

    def read_greeting(self, client: ClientHandshake) -> Script[bytes]:
        """The client's first step. It fails as soon as the start shows another protocol."""
        client.check_magic(magic := (yield MAGIC_SIZE))
        return magic + (yield GREETING.size - MAGIC_SIZE)

    def prove(self, client: ClientHandshake, greeting: bytes) -> Script[int]:
        """The client's other steps. It returns the verdict's value."""
        theirs = client.check_greeting(greeting)
        if TLS_REQUIRED in (client.policy, theirs):
            self.send(bytes([client.policy]))  # first, so that the server sees any conflict too
        if _uses_tls(client.policy, theirs):
            client.certificate_hash = yield from self._start_tls(as_server=False)
            self.send(client.claim(greeting)[1:])
        else:
            self.send(client.claim(greeting))
        return client.check_verdict((yield VERDICT.size))

    def _start_tls(self, as_server: bool) -> Script[bytes]:
        try:
            self.sock = sock = load_tls()(self.sock)
        except ImportError as error:
            raise TlsSettingError(str(error)) from None
        return (yield from sock.handshake(as_server))
