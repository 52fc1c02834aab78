"""`SocketTransport`: the base class of transports that use one stream socket for each peer."""

import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.handshake import TLS_OPTIONAL
from aiompi._util.sockets import TRANSIENT
from aiompi.errors import UnsupportedError
from aiompi.transports.connect import Route
from aiompi.transports.connection_manager import ConnectionManager
from aiompi.transports.table import Card, Connection, Host, Link, PeerId, Transport

RETRY_DELAY = 0.002
"""How soon a system call is repeated after a transient error."""


class SocketConnection(Connection):
    """A vc on a stream socket. ``sock`` is set once it is open."""

    sock: socket.socket

    def __init__(self, link: Link) -> None:
        Connection.__init__(self, link)
        self.initiated = False
        self.terminating = False
        self.ended = False
        self.first_error = self.last_error = float("-inf")
        """The times of the first and the latest error in the current series of transient errors."""


class SocketTransport(Transport):
    """Implements the handshake, retries and simultaneous connects for a subclass.

    A subclass implements `listen`, `address` and `ready`, and the table's ``get_business_card``,
    ``reaches``, ``send`` and ``poll``. It handles transient errors with `retry` and `survives`.

    Attributes:
        connections: The open vcs.
        selector: Has every socket registered, with a callback as its data.
        connection_manager: Accepts and makes connections. Its ``listener`` is from `listen`.
    """

    @property
    def switchboard(self) -> ConnectionManager[SocketConnection]:
        """Another name for ``connection_manager``, which released plug-ins use."""
        return self.connection_manager

    def listen(self) -> socket.socket:
        """Create the bound socket that peers connect to."""
        raise UnsupportedError(f"transport {self.name!r} does not listen")

    def address(self, card: Card) -> tuple[int, Any]:
        """The family and address at which the owner of ``card`` listens."""
        raise UnsupportedError(f"transport {self.name!r} has no addresses")

    def addresses(self, card: Card) -> list[Route]:
        """Every `address` worth trying, best first."""
        return [self.address(card)]

    def prepare(self, sock: socket.socket) -> None:
        """Set the options of a socket before it connects."""

    def tls_policy(self, sock: socket.socket) -> int:
        """What the handshake on a connected socket asks for. Only "tcp" asks for TLS."""
        return TLS_OPTIONAL

    def new_connection(self, link: Link) -> SocketConnection:
        """Create a vc of this transport's own class."""
        return SocketConnection(link)

    def grant(self, vc: SocketConnection) -> list[int]:
        """Descriptors to pass to an accepted peer. They are closed afterwards."""
        return []

    def attach(self, vc: SocketConnection, sock: socket.socket, descriptors: list[int]) -> None:
        """Set up a vc that is about to open. Both ends get the descriptors from `grant`."""

    def detach(self, vc: Any) -> None:
        """Release what `attach` set up. The vc has ended, possibly during a delivery."""

    def ready(self, vc: Any, events: int) -> None:
        """Handle the selector ``events`` on the socket of an open vc."""

    def init(self, host: Host, restart: bool) -> None:
        Transport.init(self, host, restart)
        self.connections: list[Any] = []
        self.resting = True
        listener = self.listen()
        self.selector = selectors.DefaultSelector()
        self.connection_manager: ConnectionManager[SocketConnection] = ConnectionManager(
            self, listener
        )

    def finalize(self) -> None:
        self.connection_manager.close()
        for vc in self.connections:
            vc.open = False
            vc.sock.close()
            self.detach(vc)
        self.connections = []
        self.selector.close()

    def fileno(self) -> int | None:
        return self.selector.fileno()

    def connection(self, link: Link) -> SocketConnection:
        """The vc of ``link``, made now if it has none."""
        return link.vc if isinstance(link.vc, SocketConnection) else self.new_connection(link)

    def incoming_connection(self, peer: PeerId) -> SocketConnection | None:
        """The vc for an authenticated peer that has connected, or None to refuse it."""
        link = self.host.link(peer, self)
        return None if link is None else self.connection(link)

    def vc_init(self, link: Link) -> Connection:
        vc = self.connection(link)
        vc.initiated = True
        self.connection_manager.connect(vc)
        return vc

    def open(self, vc: SocketConnection, sock: socket.socket) -> None:
        """Open ``vc`` on a socket that has completed its handshake."""
        vc.sock = sock
        vc.open = True
        vc.terminating = False
        # A new list, so that a poll that is walking the old one is not disturbed.
        self.connections = [*self.connections, vc]
        self.resting = False
        self.selector.register(sock, selectors.EVENT_READ, partial(self._dispatch, vc))
        vc.link.opened()

    def _dispatch(self, vc: SocketConnection, events: int) -> None:
        if vc.open:
            self.ready(vc, events)

    def select(self) -> bool:
        """Handle every socket that is ready. Return True if there was one."""
        found = self.selector.select(0)
        for key, events in found:
            key.data(events)
        return bool(found)

    def retry(self, vc: SocketConnection, error: OSError, again: Callable[[], object]) -> None:
        """Call ``again`` after a short delay, because no event shows that ``error`` has passed."""

        def attempt() -> None:
            if vc.open and self._tolerates(vc, error):
                again()

        self.connection_manager.call_later(RETRY_DELAY, attempt)

    def survives(self, vc: SocketConnection, error: OSError) -> bool:
        """Whether a read that raised ``error`` should be repeated. The socket stays readable."""
        return error.errno in TRANSIENT and self._tolerates(vc, error)

    def _tolerates(self, vc: SocketConnection, error: OSError) -> bool:
        """End the vc once its errors have lasted for the host timeout, with no pause of 1 s."""
        now = time.monotonic()
        if now - vc.last_error > 1:
            vc.first_error = now
        vc.last_error = now
        if now - vc.first_error > self.host.settings.host_timeout:
            self.end(vc, f"its connection kept failing: {error.strerror}")
        return vc.open

    def linger(self, vc: Any) -> None:
        """`end` an open vc as soon as no data can be lost."""
        self.end(vc, "closed")

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, SocketConnection)
        vc.terminating = True
        if vc.open:
            self.connection_manager.call_later(0, partial(self.linger, vc))
        elif vc not in self.connection_manager.connectors:
            self.connection_manager.call_later(0, partial(self.end, vc, "never connected"))

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, SocketConnection)
        self.connection_manager.abort_connect(vc)
        vc.ended = True
        if vc.open:
            vc.open = False
            self.connections = [other for other in self.connections if other is not vc]
            self.selector.unregister(vc.sock)
            vc.sock.close()
            self.detach(vc)

    def end(self, vc: SocketConnection, reason: str) -> None:
        """Destroy a vc and tell its link, once."""
        if not vc.ended:
            self.vc_destroy(vc)
            vc.link.closed(reason)
