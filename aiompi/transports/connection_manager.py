"""Makes one authenticated socket for each peer: listens, calls, retries, and settles crossed calls.

When two peers call each other at once, the call of the lower identity stands. Each handshake is a
generator that yields how many bytes it needs next.
"""

import logging
import os
import selectors
import socket
import sys
from array import array
from collections.abc import Callable, Generator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from aiompi._util.handshake import (
    CLAIM,
    GREETING,
    VERDICT,
    ClientHandshake,
    HandshakeError,
    HandshakeProtocol,
    ServerHandshake,
)
from aiompi._util.sockets import TRANSIENT
from aiompi.transports.connect import Dial, Route
from aiompi.transports.descriptors import RETRY_INTERVAL, shortage
from aiompi.transports.table import WIRE_VERSION, Link, PeerId

if TYPE_CHECKING:
    from aiompi.transports.sockets import SocketConnection, SocketTransport

log = logging.getLogger("aiompi")

RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
SPARE_CALLERS = 64
"""How many unproven callers are kept beyond one for each rank. Past that the oldest is dropped."""

PROTOCOL = HandshakeProtocol(
    magic=b"aiompi-vc-" + sys.byteorder[0].encode(),
    version=str(WIRE_VERSION),
    identity_format="!QI",
    wrong_protocol="what listens there is not aiompi with this byte order",
    wrong_version="it speaks wire version {theirs}, and we {ours}",
    wrong_secret="the listener did not prove the job's secret",
)
"""An identity is a `PeerId`. The verdict is false when the opposite connection is to be used."""

Script = Generator[int, bytes, None]


class Handshake:
    """A socket that has not proved itself yet."""

    def __init__(self, sock: socket.socket, on_failure: Callable[[Exception], None]) -> None:
        self.sock = sock
        self.on_failure = on_failure
        self.script: Script
        self.wanted = 0
        self.received = b""
        self.descriptors: list[int] = []
        self.takes_descriptor = False

    def say(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        """Send a message, for which a new socket has room. SIGPIPE may be fatal here."""
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
        self.sock.sendmsg([message], rights if descriptors else [], socket.MSG_NOSIGNAL)

    def advance(self) -> None:
        """Read what the script waits for, and no more: frames may follow."""
        missing = self.wanted - len(self.received)
        try:
            if self.takes_descriptor and not self.descriptors:
                data, self.descriptors, _, _ = socket.recv_fds(self.sock, missing, 1)
            else:
                data = self.sock.recv(missing)  # the kernel closes any descriptor that came with it
        except OSError as error:
            if error.errno in TRANSIENT:
                return  # the other end may have opened its vc, and would take a close for a death
            raise
        if not data:
            raise ConnectionResetError("the other end hung up during the handshake")
        self.received += data
        if len(self.received) == self.wanted:
            message, self.received = self.received, b""
            self.wanted = self.script.send(message)

    def close_descriptors(self) -> None:
        """Close what was granted or received."""
        while self.descriptors:
            os.close(self.descriptors.pop())


class ConnectionManager:
    """The listener and the handshakes of one `SocketTransport`."""

    def __init__(self, transport: "SocketTransport", listener: socket.socket) -> None:
        self.transport = transport
        self.host = transport.host
        self.selector = transport.selector
        self.listener = listener
        self.callers: dict[Handshake, None] = {}
        self.calls: dict[SocketConnection, Dial] = {}
        self.answered: dict[SocketConnection, Handshake] = {}
        self.closed = self.short = False
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self.selector.register(listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        """Close every socket. The selector is not touched: a forked child shares it."""
        self.closed = True
        for dial in self.calls.values():
            dial.close()
        for handshake in [*self.callers, *self.answered.values()]:
            handshake.close_descriptors()
            handshake.sock.close()
        self.listener.close()

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        """As `Host.call_later`, but nothing is called once this switchboard has closed."""

        def unless_closed() -> None:
            if not self.closed:
                callback()

        self.host.call_later(delay, unless_closed)

    def call(self, vc: "SocketConnection") -> None:
        """Connect to the peer of ``vc``, unless that has become needless."""
        if not (vc.open or vc.ended):
            on_answer, on_failure = partial(self._on_answer, vc), partial(self._call_failed, vc)
            self._dial(vc, Dial(self.transport, vc.link.card, on_answer, on_failure))

    def hang_up(self, vc: "SocketConnection") -> None:
        """Drop our own call to the peer of ``vc``, if there is one."""
        if dial := self.calls.pop(vc, None):
            dial.stop()
        if handshake := self.answered.pop(vc, None):
            self._drop(handshake)

    def _dial(self, vc: "SocketConnection", dial: Dial) -> None:
        if not (vc.open or vc.ended):
            self.calls[vc] = dial
            dial.start()

    def _on_answer(self, vc: "SocketConnection", sock: socket.socket, route: Route) -> None:
        def on_failure(error: Exception) -> None:
            del self.answered[vc]
            self.calls[vc].note(route, error)
            self._call_failed(vc)

        handshake = self.answered[vc] = Handshake(sock, on_failure)
        self._begin(handshake, self._calling(handshake, vc))
        self._run(handshake, selectors.EVENT_READ)

    def _calling(self, handshake: Handshake, vc: "SocketConnection") -> Script:
        peer = vc.link.identity
        client = ClientHandshake(PROTOCOL, self.host.secret_with(peer), self.host.identity, peer)
        handshake.say(client.claim((yield GREETING.size)))
        handshake.takes_descriptor = True
        if client.check_verdict((yield VERDICT.size)):
            self.transport.attach(vc, handshake.sock, handshake.descriptors)
            del self.calls[vc], self.answered[vc]
            self._hand_over(handshake, vc)
        elif vc.terminating:
            raise ConnectionAbortedError("the call was declined")
        else:
            self.hang_up(vc)  # the peer's own call is on its way

    def _call_failed(self, vc: "SocketConnection") -> None:
        dial = self.calls.pop(vc)
        # Another job's launcher sends no notices: there, a listener that is gone is the news.
        gone = dial.refused and vc.link.identity.job != self.host.identity.job
        if gone or vc.terminating or not dial.hopeful or dial.rounds > len(RETRY_DELAYS):
            reason = f"can't connect over {self.transport.name}; tried {dial.describe_failures()}"
            self.call_later(0, partial(self.transport.end, vc, reason))
        else:
            self.call_later(RETRY_DELAYS[dial.rounds - 1], partial(self._dial, vc, dial))

    def _accept(self, _events: int) -> None:
        if reason := shortage(self.listener.fileno()):
            self._postpone_accepting(reason)
            return
        try:
            sock, _ = self.listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # Linux also reports the new connection's own errors here
            self._postpone_accepting(str(error))
            return
        self.short = False
        if len(self.callers) >= self.host.size + SPARE_CALLERS:
            self._drop(next(iter(self.callers)))
        handshake = Handshake(sock, partial(log.debug, "dropped a caller: %s"))
        self.callers[handshake] = None
        self._begin(handshake, self._listening(handshake))

    def _postpone_accepting(self, reason: str) -> None:
        if not self.short:
            log.warning("rank %d has to keep a caller waiting: %s", self.host.identity.rank, reason)
        self.short = True
        self.selector.unregister(self.listener)
        listen = partial(self.selector.register, self.listener, selectors.EVENT_READ, self._accept)
        self.call_later(RETRY_INTERVAL, listen)

    def _listening(self, handshake: Handshake) -> Script:
        server = ServerHandshake(PROTOCOL, self.host.identity)
        handshake.say(server.greeting)
        claim = yield CLAIM.size
        caller = PeerId(*PROTOCOL.claimed_identity(claim))
        server.check_claim(claim, self.host.secret_with(caller))
        link = self.host.link(caller, self.transport)
        if link is None:
            raise HandshakeError(f"{caller} is not expected")
        vc = self.transport.connection(link)
        if vc.open or vc.ended or self._our_call_stands(link, vc):
            handshake.say(server.verdict(False))
            self._drop(handshake)
            return
        descriptors = self.transport.grant(vc)
        handshake.descriptors += descriptors
        self.transport.attach(vc, handshake.sock, descriptors)
        handshake.say(server.verdict(True), descriptors)
        self.hang_up(vc)
        self._hand_over(handshake, vc)

    def _our_call_stands(self, link: Link, vc: "SocketConnection") -> bool:
        return vc.dialled and self.host.identity < link.identity

    def _begin(self, handshake: Handshake, script: Script) -> None:
        handshake.sock.setblocking(False)
        handshake.script = script
        self.selector.register(handshake.sock, selectors.EVENT_READ, partial(self._run, handshake))
        self._run(handshake, 0)

    def _run(self, handshake: Handshake, _events: int) -> None:
        if handshake.sock.fileno() < 0:
            return  # dropped earlier in this same poll
        try:
            if handshake.wanted:
                handshake.advance()
            else:
                handshake.wanted = next(handshake.script)
        except (StopIteration, BlockingIOError):
            pass
        except (OSError, HandshakeError) as error:
            self._drop(handshake)
            handshake.on_failure(error)

    def _forget(self, handshake: Handshake) -> None:
        self.callers.pop(handshake, None)
        self.selector.unregister(handshake.sock)
        handshake.close_descriptors()

    def _drop(self, handshake: Handshake) -> None:
        self._forget(handshake)
        handshake.sock.close()

    def _hand_over(self, handshake: Handshake, vc: "SocketConnection") -> None:
        self._forget(handshake)
        self.transport.open(vc, handshake.sock)
