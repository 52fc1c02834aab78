"""`Connector`: finds which of a peer's addresses reaches it, like "Happy Eyeballs" (RFC 8305).

The addresses are tried in order, each after a short wait for those before it. The first one on
which a listener sends data is used. An unreachable address is not tried again, so retries wait only
once for the kernel's timeout.
"""

import errno
import os
import selectors
import socket
from collections.abc import Callable
from functools import partial
from typing import Any

from aiompi._util.handshake import HandshakeError
from aiompi._util.sockets import NO_ANSWER, TRANSIENT, name_address

ATTEMPT_DELAY = 0.25
"""Seconds to wait for one address before the next is tried in parallel."""
IP_BIND_ADDRESS_NO_PORT = 24
PERMANENT_ERRORS = (*NO_ANSWER, errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.EPERM)

Route = tuple[int, Any] | tuple[int, Any, str]
"""A family, an address, and perhaps the IP address to connect from."""


def bind_source(sock: socket.socket, address: str) -> None:
    """Have ``sock`` connect from the IP address ``address``."""
    # Or each connection would take a port from all the host's ranks.
    sock.setsockopt(socket.IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1)
    sock.bind((address, 0))


class Connector:
    """The attempts to reach one peer. Each `start` ends in ``on_connected`` or ``on_failure``."""

    def __init__(
        self,
        routes: list[Route],
        selector: selectors.BaseSelector,
        prepare: Callable[[socket.socket], None],
        call_later: Callable[[float, Callable[[], object]], None],
        on_connected: Callable[[socket.socket, Route], None],
        on_failure: Callable[[], None],
    ) -> None:
        self.rounds = 0
        self.routes = routes
        """The routes that may still work."""
        self._selector = selector
        self._prepare = prepare
        self._call_later = call_later
        self._on_connected = on_connected
        self._on_failure = on_failure
        self._errors: dict[Route, Exception] = {}
        self._untried: list[Route] = []
        self._connecting: dict[socket.socket, Route] = {}

    @property
    def refused(self) -> bool:
        """Whether every reachable route refused the connection."""
        return all(
            isinstance(self._errors.get(each), ConnectionRefusedError) for each in self.routes
        )

    def start(self) -> None:
        """Try each of the remaining routes once."""
        self.rounds += 1
        self._untried = list(self.routes)
        self._try_next()

    def record_failure(self, route: Route, error: Exception) -> None:
        """Move a route that failed to the end, or remove it if the error is permanent."""
        self._errors[route] = error
        self.routes.remove(route)
        if not (
            isinstance(error, HandshakeError) or getattr(error, "errno", 0) in PERMANENT_ERRORS
        ):
            self.routes.append(route)

    def describe_failures(self) -> str:
        """Each address that was tried, with its error."""
        return ", ".join(
            dict.fromkeys(
                f"{name_address(route[1])} ({getattr(error, 'strerror', None) or error})"
                for route, error in self._errors.items()
            )
        )

    def stop(self) -> None:
        """Abandon the attempts in progress."""
        self._untried = []
        for sock in list(self._connecting):
            self._release(sock)
            sock.close()

    def close(self) -> None:
        """As `stop`, but the selector is not touched."""
        for sock in self._connecting:
            sock.close()

    def _try_next(self) -> None:
        while self._untried:
            route = self._untried.pop(0)
            try:
                self._connect(route)
            except OSError as error:
                self.record_failure(route, error)
                continue
            if self._untried:
                later = partial(self._try_next_if_slow, self.rounds, len(self._untried))
                self._call_later(ATTEMPT_DELAY, later)
            return
        if not self._connecting:
            self._on_failure()

    def _try_next_if_slow(self, rounds: int, untried: int) -> None:
        if (rounds, untried) == (self.rounds, len(self._untried)):
            self._try_next()

    def _connect(self, route: Route) -> None:
        sock = socket.socket(route[0])
        try:
            sock.setblocking(False)
            self._prepare(sock)
            if len(route) == 3:
                bind_source(sock, route[2])
            if (failure := sock.connect_ex(route[1])) not in (0, errno.EINPROGRESS):
                raise OSError(failure, os.strerror(failure))
        except OSError:
            sock.close()
            raise
        self._connecting[sock] = route
        # The greeting, or an error, makes the socket readable: no need to watch for writable.
        self._selector.register(sock, selectors.EVENT_READ, partial(self._on_readable, sock))

    def _on_readable(self, sock: socket.socket, _events: int) -> None:
        if sock not in self._connecting:
            return  # dropped earlier in this same poll
        try:
            if not sock.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError(
                    "the other end closed the connection during the handshake"
                )
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno in TRANSIENT:
                return
            self.record_failure(self._release(sock), error)
            sock.close()
            self._try_next()
            return
        route = self._release(sock)
        self.stop()
        self._on_connected(sock, route)

    def _release(self, sock: socket.socket) -> Route:
        self._selector.unregister(sock)
        return self._connecting.pop(sock)
