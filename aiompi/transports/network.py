"""`Network`: what the "tcp" transport needs beyond loopback. Only then is it loaded.

A connection that carries frames can't tell a lost host from a peer that is not reading. So each
other host that has an open vc also has one idle connection, to a listener there, which the kernel
probes. No process on either side has to run for that.
"""

import errno
import selectors
import socket
from functools import partial

from aiompi._util.sockets import (
    NO_ANSWER,
    allow_backlog,
    expect_answers,
    family_of,
    listen_everywhere,
)
from aiompi.transports import interfaces
from aiompi.transports.sockets import SocketConnection, SocketTransport
from aiompi.transports.table import Card

REDIAL_DELAY = 0.5


class Watch:
    """The open vcs to one address of another host, and the idle connection to it."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.vcs: dict[SocketConnection, None] = {}
        self.sock: socket.socket | None = None


class Network:
    """The addresses of one transport, and its watch on other hosts."""

    def __init__(self, transport: SocketTransport) -> None:
        settings = transport.host.settings
        self._transport = transport
        self._timeout = settings.host_timeout
        working = interfaces.own_addresses()
        self._own = working + interfaces.own_addresses(with_carrier=False)
        chosen = interfaces.choose(settings.interface, working)
        # One of these may be the only way here for some host, and work by the time it calls.
        chosen += interfaces.awaiting_carrier(settings.interface)
        self._offered = list(dict.fromkeys(str(each.value.ip) for each in chosen))
        self._watches: dict[str, Watch] = {}

    def listen(self) -> socket.socket:
        """A listener that every offered address leads to."""
        first, *others = self._offered
        if others:
            listener = listen_everywhere()
        else:
            listener = socket.create_server((first, 0), family=family_of(first))
        self.prepare(listener)
        return listener

    def card(self, port: int) -> Card:
        """``host`` is the likeliest address. With ``others``, loopback leads here too."""
        return {"host": self._offered[0], "others": self._offered[1:], "port": port}

    def hosts(self, card: Card) -> list[str]:
        """The addresses at which to call the owner of ``card``, best first."""
        return self._foreign(card) or ["127.0.0.1" if card.get("others") else card["host"]]

    def prepare(self, sock: socket.socket) -> None:
        """Bound the time that ``sock`` can wait for a host."""
        expect_answers(sock, self._timeout)

    def opened(self, vc: SocketConnection, sock: socket.socket) -> None:
        """Watch the host of a vc that is about to open."""
        allow_backlog(sock)
        try:
            address = sock.getpeername()[0].removeprefix("::ffff:")
        except OSError:
            return  # it has been reset, as reading will show
        if foreign := self._foreign(vc.link.card):
            # A caller's own address need not be one that it listens on.
            address = address if address in foreign else foreign[0]
            watch = self._watches.setdefault(address, Watch(address))
            watch.vcs[vc] = None
            self._dial(watch)

    def closed(self, vc: SocketConnection) -> None:
        """Stop watching a host that has no other vc."""
        for watch in [each for each in self._watches.values() if vc in each.vcs]:
            del watch.vcs[vc]
            if not watch.vcs:
                self._hang_up(watch)
                del self._watches[watch.address]

    def _foreign(self, card: Card) -> list[str]:
        return interfaces.worth_trying([card["host"], *card.get("others", ())], self._own)

    def _dial(self, watch: Watch) -> None:
        if watch.sock is not None or not watch.vcs:
            return
        port = next(iter(watch.vcs)).link.card["port"]
        try:
            sock = watch.sock = socket.socket(family_of(watch.address))
        except OSError as error:
            self._dial_failed(watch, error)
            return
        sock.setblocking(False)
        self.prepare(sock)
        self._transport.selector.register(sock, selectors.EVENT_READ, partial(self._hear, watch))
        if (failure := sock.connect_ex((watch.address, port))) not in (0, errno.EINPROGRESS):
            self._dial_failed(watch, OSError(failure, errno.errorcode[failure]))

    def _hear(self, watch: Watch, _events: int) -> None:
        try:
            if watch.sock is not None and not watch.sock.recv(4096):  # the greeting is dropped
                raise ConnectionResetError
        except BlockingIOError:
            pass
        except OSError as error:
            self._dial_failed(watch, error)

    def _dial_failed(self, watch: Watch, error: OSError) -> None:
        self._hang_up(watch)
        if error.errno in NO_ANSWER:
            self._transport.switchboard.call_later(0, partial(self._give_up, watch))
        else:  # the host is there; that one listener has closed, or has too many callers
            self._transport.switchboard.call_later(REDIAL_DELAY, partial(self._dial, watch))

    def _give_up(self, watch: Watch) -> None:
        reason = f"its host {watch.address} stopped answering; see AIOMPI_HOST_TIMEOUT"
        for vc in list(watch.vcs):
            self._transport.end(vc, reason)

    def _hang_up(self, watch: Watch) -> None:
        if watch.sock is not None:
            if not self._transport.switchboard.closed:  # a forked child shares the selector
                self._transport.selector.unregister(watch.sock)
            watch.sock.close()
            watch.sock = None
