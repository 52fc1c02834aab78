"""The three fixed-size messages by which two sockets prove the job's secret. No I/O.

The listener greets with a nonce. The caller claims an identity, with a MAC over both nonces and
both identities. The listener answers with a verdict under a MAC of its own.
"""

import hmac
import os
import struct
import sys

from aiompi.transports.table import WIRE_VERSION, PeerId

MAGIC = b"aiompi" + sys.byteorder[0].encode()
GREETING = struct.Struct("!7sH16s")
CLAIM = struct.Struct("!QI16s32s")
VERDICT = struct.Struct("!?32s")


class HandshakeError(Exception):
    """The other end is not the peer that it should be."""


def _mac(secret: bytes, role: bytes, nonces: bytes, caller: PeerId, listener: PeerId) -> bytes:
    return hmac.digest(secret, role + nonces + struct.pack("!QIQI", *caller, *listener), "sha256")


def claimant(claim: bytes) -> PeerId:
    """Who the caller says that it is, which decides the secret that it has to prove."""
    return PeerId(*CLAIM.unpack(claim)[:2])


class Listening:
    """The side that accepted the socket."""

    def __init__(self, secret: bytes, identity: PeerId) -> None:
        self.secret = secret
        self.identity = identity
        self.nonces = os.urandom(16)
        self.greeting = GREETING.pack(MAGIC, WIRE_VERSION, self.nonces)

    def check_claim(self, claim: bytes) -> PeerId:
        """Who is calling, or `HandshakeError`."""
        job, rank, nonce, mac = CLAIM.unpack(claim)
        self.caller = PeerId(job, rank)
        self.nonces += nonce
        expected = _mac(self.secret, b"claim", self.nonces, self.caller, self.identity)
        if not hmac.compare_digest(mac, expected):
            raise HandshakeError("the caller did not prove the job's secret")
        return self.caller

    def verdict(self, accepted: bool) -> bytes:
        """The last message. A caller is turned down when the opposite call is to be used."""
        role = b"accept" if accepted else b"decline"
        mac = _mac(self.secret, role, self.nonces, self.caller, self.identity)
        return VERDICT.pack(accepted, mac)


class Calling:
    """The side that connected."""

    def __init__(self, secret: bytes, identity: PeerId, listener: PeerId) -> None:
        self.secret = secret
        self.identity = identity
        self.listener = listener
        self.nonces = b""

    def claim(self, greeting: bytes) -> bytes:
        """The answer to a greeting, or `HandshakeError`."""
        magic, version, theirs = GREETING.unpack(greeting)
        if magic != MAGIC:
            raise HandshakeError("what listens there is not aiompi with this byte order")
        if version != WIRE_VERSION:
            raise HandshakeError(f"it speaks wire version {version}, and we {WIRE_VERSION}")
        ours = os.urandom(16)
        self.nonces = theirs + ours
        mac = _mac(self.secret, b"claim", self.nonces, self.identity, self.listener)
        return CLAIM.pack(*self.identity, ours, mac)

    def check_verdict(self, verdict: bytes) -> bool:
        """Whether the call was accepted, or `HandshakeError`."""
        accepted, mac = VERDICT.unpack(verdict)
        role = b"accept" if accepted else b"decline"
        expected = _mac(self.secret, role, self.nonces, self.identity, self.listener)
        if not hmac.compare_digest(mac, expected):
            raise HandshakeError("the listener did not prove the job's secret")
        return bool(accepted)
