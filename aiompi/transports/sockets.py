"""The part of the table that is the same for every transport with one stream socket a peer."""

import selectors
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.sockets import TRANSIENT
from aiompi.errors import UnsupportedError
from aiompi.transports.connection_manager import ConnectionManager
from aiompi.transports.table import Card, Connection, Host, Link, Transport

RETRY_DELAY = 0.002
"""How soon a system call is repeated after a transient error."""


class SocketConnection(Connection):
    """A vc with a socket, once it is open."""

    sock: socket.socket

    def __init__(self, link: Link) -> None:
        Connection.__init__(self, link)
        self.dialled = False
        self.terminating = False
        self.ended = False
        self.first_error = self.last_error = float("-inf")
        """When the latest run of transient errors began, and when it was last continued."""


class SocketTransport(Transport):
    """A subclass says how to listen and call, and what to do with an open socket."""

    def listen(self) -> socket.socket:
        """A bound socket for peers to call."""
        raise UnsupportedError(f"transport {self.name!r} does not listen")

    def address(self, card: Card) -> tuple[int, Any]:
        """The family and address at which the owner of ``card`` listens."""
        raise UnsupportedError(f"transport {self.name!r} has no addresses")

    def addresses(self, card: Card) -> list[tuple[int, Any]]:
        """Every `address` worth trying, best first."""
        return [self.address(card)]

    def prepare(self, sock: socket.socket) -> None:
        """Set the options of a socket that is about to call."""

    def new_connection(self, link: Link) -> SocketConnection:
        """A vc of this transport's own class."""
        return SocketConnection(link)

    def grant(self, vc: SocketConnection) -> list[int]:
        """Descriptors to give an accepted caller. They are closed afterwards."""
        return []

    def attach(self, vc: SocketConnection, sock: socket.socket, descriptors: list[int]) -> None:
        """Set up a vc that is about to open, with what `grant` gave at either end."""

    def detach(self, vc: Any) -> None:
        """Let go of what `attach` set up. The vc has ended, perhaps during a delivery."""

    def ready(self, vc: Any, events: int) -> None:
        """The socket of an open vc has ``events``."""

    def init(self, host: Host, restart: bool) -> None:
        Transport.init(self, host, restart)
        self.connections: list[Any] = []
        self.resting = True
        listener = self.listen()
        self.selector = selectors.DefaultSelector()
        self.switchboard = ConnectionManager(self, listener)

    def finalize(self) -> None:
        self.switchboard.close()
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

    def vc_init(self, link: Link) -> Connection:
        vc = self.connection(link)
        vc.dialled = True
        self.switchboard.call(vc)
        return vc

    def open(self, vc: SocketConnection, sock: socket.socket) -> None:
        """Take over a socket that has proved itself."""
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
        """Serve every socket that is ready."""
        found = self.selector.select(0)
        for key, events in found:
            key.data(events)
        return bool(found)

    def retry(self, vc: SocketConnection, error: OSError, again: Callable[[], object]) -> None:
        """Call ``again`` soon, because no event tells when ``error`` has passed."""

        def attempt() -> None:
            if vc.open and self._tolerates(vc, error):
                again()

        self.switchboard.call_later(RETRY_DELAY, attempt)

    def survives(self, vc: SocketConnection, error: OSError) -> bool:
        """Whether a read that raised ``error`` is to be repeated. The socket stays readable."""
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
        """`end` an open vc as soon as that loses nothing."""
        self.end(vc, "closed")

    def vc_terminate(self, vc: Connection) -> None:
        assert isinstance(vc, SocketConnection)
        vc.terminating = True
        if vc.open:
            self.switchboard.call_later(0, partial(self.linger, vc))
        elif vc not in self.switchboard.calls:
            self.switchboard.call_later(0, partial(self.end, vc, "never connected"))

    def vc_destroy(self, vc: Connection) -> None:
        assert isinstance(vc, SocketConnection)
        self.switchboard.hang_up(vc)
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
