"""`ConnectionManager`: makes one authenticated socket for each peer.

It listens, connects and retries. If two peers connect to each other at the same time, the
connection from the lower identity is kept.
"""

import logging
import os
import selectors
import socket
import sys
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, Protocol, TypeVar

from aiompi._util.handshake import (
    ClientHandshake,
    HandshakeError,
    HandshakeProtocol,
    HandshakeSocket,
    Script,
    ServerHandshake,
    TlsSettingError,
)
from aiompi._util.sockets import SHORTAGE_RETRY_DELAY, descriptor_shortage
from aiompi.transports.connect import Connector, Route
from aiompi.transports.table import WIRE_VERSION, Card, Host, Link, PeerId

log = logging.getLogger("aiompi")

RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0, 2.0)
SPARE_INCOMING = 64
"""Unauthenticated sockets to keep, beyond one for each rank. Then the oldest is dropped."""

PROTOCOL = HandshakeProtocol(
    magic=b"aiompi-vc-" + sys.byteorder[0].encode(),
    version=str(WIRE_VERSION),
    identity_format="!QI",
    wrong_protocol="what listens there is not aiompi with this byte order",
    wrong_version="it speaks wire version {theirs}, and we {ours}",
    wrong_secret="the listener did not prove the job's secret",
)
"""An identity is a `PeerId`. The verdict is false when the opposite connection is to be used."""


class ManagedConnection(Protocol):
    """The part of a `sockets.SocketConnection` that the manager reads."""

    link: Link
    open: bool
    initiated: bool
    terminating: bool
    ended: bool


VC = TypeVar("VC", bound=ManagedConnection)


class ManagedTransport(Protocol[VC]):
    """The part of a `sockets.SocketTransport` that the manager uses."""

    name: str
    host: Host
    selector: selectors.DefaultSelector

    def addresses(self, card: Card) -> list[Route]: ...

    def prepare(self, sock: socket.socket) -> None: ...

    def tls_policy(self, sock: socket.socket) -> int: ...

    def incoming_connection(self, peer: PeerId) -> VC | None: ...

    def grant(self, vc: VC) -> list[int]: ...

    def attach(self, vc: VC, sock: socket.socket, descriptors: list[int]) -> None: ...

    def open(self, vc: VC, sock: socket.socket) -> None: ...

    def end(self, vc: VC, reason: str) -> None: ...


class PendingSocket(HandshakeSocket):
    """A socket whose handshake is in progress. On a UNIX socket, that can pass descriptors."""

    def __init__(self, sock: socket.socket, on_failure: Callable[[Exception], None]) -> None:
        super().__init__(sock)
        self.on_failure = on_failure
        self.descriptors: list[int] = []
        self.takes_descriptor = self.ended = False

    def send(self, message: bytes, descriptors: Sequence[int] = ()) -> None:
        if descriptors:
            rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", descriptors))]
            self.sock.sendmsg([message], rights, socket.MSG_NOSIGNAL)
        else:
            super().send(message)

    def recv(self, count: int) -> bytes:
        if self.takes_descriptor and not self.descriptors:
            data, self.descriptors, _, _ = socket.recv_fds(self.sock, count, 1)
            return data
        return self.sock.recv(count)  # the kernel closes any descriptor that came with it

    def close_descriptors(self) -> None:
        """Close what was granted or received."""
        while self.descriptors:
            os.close(self.descriptors.pop())


def _log_dropped(error: Exception) -> None:
    level = logging.WARNING if isinstance(error, TlsSettingError) else logging.DEBUG
    log.log(level, "dropped an incoming connection: %s", error)


class ConnectionManager(Generic[VC]):
    """The listener and the handshakes of one `SocketTransport`."""

    def __init__(self, transport: ManagedTransport[VC], listener: socket.socket) -> None:
        self.transport = transport
        self.host = transport.host
        self.selector = transport.selector
        self.listener = listener
        self.incoming: dict[PendingSocket, None] = {}
        self.connectors: dict[VC, Connector] = {}
        self.outgoing: dict[VC, PendingSocket] = {}
        self.closed = self.out_of_resources = False
        self._listeners: list[socket.socket] = []
        self.add_listener(listener)

    def add_listener(self, listener: socket.socket) -> None:
        """Take over a bound socket, and accept on it."""
        self._listeners.append(listener)
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        self._watch(listener)

    def _watch(self, listener: socket.socket) -> None:
        self.selector.register(listener, selectors.EVENT_READ, partial(self._accept, listener))

    def close(self) -> None:
        """Close every socket. The selector is not touched: a forked child shares it."""
        self.closed = True
        for connector in self.connectors.values():
            connector.close()
        for pending in [*self.incoming, *self.outgoing.values()]:
            pending.close_descriptors()
            pending.sock.close()
        for listener in self._listeners:
            listener.close()

    def call_later(self, delay: float, callback: Callable[[], object]) -> None:
        """As `Host.call_later`, but nothing is called once this manager has closed."""

        def unless_closed() -> None:
            if not self.closed:
                callback()

        self.host.call_later(delay, unless_closed)

    def connect(self, vc: VC) -> None:
        """Connect to the peer of ``vc``, unless the vc is already open or has ended."""
        if not (vc.open or vc.ended):
            on_connected, on_failure = (
                partial(self._on_connected, vc),
                partial(self._on_connect_failed, vc),
            )
            routes, prepare = self.transport.addresses(vc.link.card), self.transport.prepare
            connector = Connector(
                routes, self.selector, prepare, self.call_later, on_connected, on_failure
            )
            self._start_connector(vc, connector)

    def adopt(self, vc: VC, sock: socket.socket, as_client: bool) -> None:
        """Open ``vc`` on a socket that is connected to its peer already. There is no retry."""

        def on_failure(error: Exception) -> None:
            del self.outgoing[vc]
            self.transport.end(vc, f"can't connect over {self.transport.name}: {error}")

        pending = self.outgoing[vc] = PendingSocket(sock, on_failure)
        script = (
            self._client_handshake(pending, vc) if as_client else self._server_handshake(pending)
        )
        self._begin(pending, script)
        self.call_later(0, partial(self._run, pending, 0))  # only a poll may call the link

    def abort_connect(self, vc: VC) -> None:
        """Abandon our own attempt to connect to the peer of ``vc``, if there is one."""
        if connector := self.connectors.pop(vc, None):
            connector.stop()
        if pending := self.outgoing.pop(vc, None):
            self._drop(pending)

    def _start_connector(self, vc: VC, connector: Connector) -> None:
        if not (vc.open or vc.ended):
            self.connectors[vc] = connector
            connector.start()

    def _on_connected(self, vc: VC, sock: socket.socket, route: Route) -> None:
        def on_failure(error: Exception) -> None:
            del self.outgoing[vc]
            self.connectors[vc].record_failure(route, error)
            self._on_connect_failed(vc)

        pending = self.outgoing[vc] = PendingSocket(sock, on_failure)
        self._begin(pending, self._client_handshake(pending, vc))
        self._run(pending, 0)

    def _client_handshake(self, pending: PendingSocket, vc: VC) -> Script[None]:
        peer = vc.link.identity
        secret, policy = self.host.secret_with(peer), self.transport.tls_policy(pending.sock)
        client = ClientHandshake(PROTOCOL, secret, *self.host.identities(peer), policy)
        greeting = yield from pending.read_greeting(client)
        pending.takes_descriptor = pending.sock.family == socket.AF_UNIX
        if (yield from pending.prove(client, greeting)):
            self.transport.attach(vc, pending.sock, pending.descriptors)
            self.connectors.pop(vc, None)
            del self.outgoing[vc]
            self._hand_over(pending, vc)
        elif vc.terminating:
            raise ConnectionAbortedError("the peer declined the connection")
        else:
            self.abort_connect(vc)  # the peer's own connection is on its way

    def _on_connect_failed(self, vc: VC) -> None:
        connector = self.connectors.pop(vc)
        # Another job's launcher sends us no notices, so a refusal means that its rank is gone.
        gone = connector.refused and vc.link.identity.job != self.host.identity.job
        if gone or vc.terminating or not connector.routes or connector.rounds > len(RETRY_DELAYS):
            reason = (
                f"can't connect over {self.transport.name}; tried {connector.describe_failures()}"
            )
            self.call_later(0, partial(self.transport.end, vc, reason))
        else:
            self.call_later(
                RETRY_DELAYS[connector.rounds - 1], partial(self._start_connector, vc, connector)
            )

    def _accept(self, listener: socket.socket, _events: int) -> None:
        if reason := descriptor_shortage(listener.fileno()):
            self._postpone_accepting(listener, reason)
            return
        try:
            sock, _ = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # Linux also reports the new connection's own errors here
            self._postpone_accepting(listener, str(error))
            return
        self.out_of_resources = False
        if len(self.incoming) >= self.host.size + SPARE_INCOMING:
            self._drop(next(iter(self.incoming)))
        pending = PendingSocket(sock, _log_dropped)
        self.incoming[pending] = None
        self._begin(pending, self._server_handshake(pending))
        self._run(pending, 0)

    def _postpone_accepting(self, listener: socket.socket, reason: str) -> None:
        if not self.out_of_resources:
            log.warning(
                "rank %d cannot accept a connection yet: %s", self.host.identity.rank, reason
            )
        self.out_of_resources = True
        self.selector.unregister(listener)
        self.call_later(SHORTAGE_RETRY_DELAY, partial(self._watch, listener))

    def _server_handshake(self, pending: PendingSocket) -> Script[None]:
        policy = self.transport.tls_policy(pending.sock)
        server = ServerHandshake(PROTOCOL, self.host.identity, policy)
        claim = yield from pending.greet(server)
        peer = PeerId(*PROTOCOL.claimed_identity(claim))
        server.check_claim(claim, self.host.secret_with(peer))
        vc = self.transport.incoming_connection(peer)
        if vc is None:
            raise HandshakeError(f"{peer} is not expected")
        if vc.open or vc.ended or self._our_connect_wins(vc):
            pending.send(server.verdict(False))
            self._drop(pending)
            return
        descriptors = self.transport.grant(vc)
        pending.descriptors += descriptors
        self.transport.attach(vc, pending.sock, descriptors)
        pending.send(server.verdict(True), descriptors)
        if self.outgoing.get(vc) is pending:  # it was adopted
            del self.outgoing[vc]
        self.abort_connect(vc)
        self._hand_over(pending, vc)

    def _our_connect_wins(self, vc: VC) -> bool:
        return vc.initiated and self.host.identity < vc.link.identity

    def _begin(self, pending: PendingSocket, script: Script[None]) -> None:
        pending.sock.setblocking(False)
        pending.script = script
        self.selector.register(pending.sock, selectors.EVENT_READ, partial(self._run, pending))

    def _run(self, pending: PendingSocket, _events: int) -> None:
        if pending.ended:
            return  # earlier in this same poll
        try:
            pending.advance()
        except StopIteration:
            pass
        except (OSError, HandshakeError) as error:
            self._drop(pending)
            pending.on_failure(error)

    def _forget(self, pending: PendingSocket) -> None:
        pending.ended = True
        self.incoming.pop(pending, None)
        self.selector.unregister(pending.sock)
        pending.close_descriptors()

    def _drop(self, pending: PendingSocket) -> None:
        self._forget(pending)
        pending.sock.close()

    def _hand_over(self, pending: PendingSocket, vc: VC) -> None:
        self._forget(pending)
        self.transport.open(vc, pending.sock)
