"""`Dial`: finds which of a peer's addresses leads to it.

The addresses are tried in order, each without waiting long for those before it, and the first on
which a listener speaks is taken. One that leads nowhere is not tried again, so however often a
call is repeated, it waits only once for the kernel to give up.
"""

import errno
import os
import selectors
import socket
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from aiompi._util.handshake import HandshakeError
from aiompi._util.sockets import NO_ANSWER, TRANSIENT, name_address
from aiompi.transports.table import Card

if TYPE_CHECKING:
    from aiompi.transports.sockets import SocketTransport

HEAD_START = 0.25
"""How long an address has before the next is tried beside it."""
FINAL = (*NO_ANSWER, errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL, errno.EACCES, errno.EPERM)

Route = tuple[int, Any]


class Dial:
    """The attempts to reach one peer. Each `start` ends in ``on_answer`` or ``on_failure``."""

    def __init__(
        self,
        transport: "SocketTransport",
        card: Card,
        on_answer: Callable[[socket.socket, Route], None],
        on_failure: Callable[[], None],
    ) -> None:
        self.rounds = 0
        self.hopeful = transport.addresses(card)
        """The routes that may yet work."""
        self._transport = transport
        self._on_answer = on_answer
        self._on_failure = on_failure
        self._errors: dict[Route, Exception] = {}
        self._untried: list[Route] = []
        self._ringing: dict[socket.socket, Route] = {}

    @property
    def refused(self) -> bool:
        """Whether nothing listens on any route that leads somewhere."""
        return all(
            isinstance(self._errors.get(each), ConnectionRefusedError) for each in self.hopeful
        )

    def start(self) -> None:
        """Go through the hopeful routes once."""
        self.rounds += 1
        self._untried = list(self.hopeful)
        self._try_next()

    def note(self, route: Route, error: Exception) -> None:
        """``route`` has failed. It goes last, or away if it would fail again."""
        self._errors[route] = error
        self.hopeful.remove(route)
        if not (isinstance(error, HandshakeError) or getattr(error, "errno", 0) in FINAL):
            self.hopeful.append(route)

    def describe_failures(self) -> str:
        """Each address that was tried, and what came of it."""
        return ", ".join(
            f"{name_address(address)} ({getattr(error, 'strerror', None) or error})"
            for (_, address), error in self._errors.items()
        )

    def stop(self) -> None:
        """End the round."""
        self._untried = []
        for sock in list(self._ringing):
            self._release(sock)
            sock.close()

    def close(self) -> None:
        """As `stop`, but the selector is not touched."""
        for sock in self._ringing:
            sock.close()

    def _try_next(self) -> None:
        while self._untried:
            route = self._untried.pop(0)
            try:
                self._ring(route)
            except OSError as error:
                self.note(route, error)
                continue
            if self._untried:
                later = partial(self._widen, self.rounds, len(self._untried))
                self._transport.switchboard.call_later(HEAD_START, later)
            return
        if not self._ringing:
            self._on_failure()

    def _widen(self, rounds: int, untried: int) -> None:
        if (rounds, untried) == (self.rounds, len(self._untried)):
            self._try_next()

    def _ring(self, route: Route) -> None:
        sock = socket.socket(route[0])
        sock.setblocking(False)
        self._transport.prepare(sock)
        if (failure := sock.connect_ex(route[1])) not in (0, errno.EINPROGRESS):
            sock.close()
            raise OSError(failure, os.strerror(failure))
        self._ringing[sock] = route
        # The greeting, or an error, makes the socket readable: no need to watch for writable.
        self._transport.selector.register(sock, selectors.EVENT_READ, partial(self._hear, sock))

    def _hear(self, sock: socket.socket, _events: int) -> None:
        if sock not in self._ringing:
            return  # dropped earlier in this same poll
        try:
            if not sock.recv(1, socket.MSG_PEEK):
                raise ConnectionResetError("the other end hung up during the handshake")
        except BlockingIOError:
            return
        except OSError as error:
            if error.errno in TRANSIENT:
                return
            self.note(self._release(sock), error)
            sock.close()
            self._try_next()
            return
        route = self._release(sock)
        self.stop()
        self._on_answer(sock, route)

    def _release(self, sock: socket.socket) -> Route:
        self._transport.selector.unregister(sock)
        return self._ringing.pop(sock)
