"""`MultiHost`: the part of the "tcp" transport for jobs on several hosts. Only they load it.

A connection that carries frames cannot tell a lost host from a peer that is not reading. So for
each other host with an open vc, there is also one idle connection to a listener on that host. The
kernel sends keep-alive probes on it, which needs no process to run at either end.

A link whose MTU is smaller than its cards' passes those probes, but no long packet. So a timer
checks that what a vc has written is acknowledged. It runs only while something is not.
"""

import contextlib
import errno
import ipaddress
import selectors
import socket
import struct
from functools import partial
from typing import Any

from aiompi._util.sockets import (
    LONG_PACKETS_REASON,
    NO_ANSWER,
    NO_ANSWER_REASON,
    allow_backlog,
    expect_answers,
    family_of,
    listen_everywhere,
    send_position,
    unacknowledged,
)
from aiompi.transports import interfaces, rails
from aiompi.transports.connect import Route, bind_source
from aiompi.transports.sockets import SocketConnection, SocketTransport
from aiompi.transports.table import Card

RECONNECT_DELAY = 0.5


class HostMonitor:
    """The open vcs from ``source`` to an address of another host, and the idle connection to it."""

    def __init__(self, source: str, address: str) -> None:
        self.source, self.address = source, address
        self.vcs: dict[SocketConnection, None] = {}
        self.sock: socket.socket | None = None


class MultiHost:
    """Chooses the addresses of one transport, and monitors the other hosts."""

    def __init__(self, transport: SocketTransport) -> None:
        settings = transport.host.settings
        self._transport = transport
        self._timeout = settings.host_timeout
        interface = settings.interface or (interfaces.EVERY_INTERFACE,)
        working = interfaces.own_addresses()
        self._own = working + interfaces.own_addresses(with_carrier=False)
        chosen = interfaces.choose(interface, working)
        self.nics = rails.ip_nics(interface, chosen)
        """The NICs that it uses, in the same order on each rank of the host."""
        self.nearest = rails.nearest_first(self.nics, transport.host.identity.rank)
        # Some host may reach us only over one of these, which may work by the time it connects.
        chosen += interfaces.awaiting_carrier(interface)
        self.offered = list(dict.fromkeys(str(each.value.ip) for each in chosen))
        self._monitors: dict[tuple[str, str], HostMonitor] = {}
        self._writers: dict[Any, tuple[int | None, float]] = {}
        """The vcs that have written: each one's `send_position`, and for how long it has had it."""
        self._check_interval = max(1, self._timeout / 6)
        self._own_nic: rails.Nic | None = None
        if self.nics:
            self.use(self.nearest[0])

    def use(self, nic: rails.Nic) -> None:
        """Make ``nic`` the first choice for this rank's connections."""
        self._own_nic = nic
        self.offered = list(dict.fromkeys([nic.address, *self.offered]))

    def listen(self) -> socket.socket:
        """A listener that accepts on every offered address."""
        first, *others = self.offered
        if others:
            listener = listen_everywhere()
        else:
            listener = socket.create_server((first, 0), family=family_of(first))
        self.prepare(listener)
        return listener

    def listen_also(self, port: int) -> None:
        """Accept on the offered addresses too, under the ``port`` that is in use on loopback.

        Raises `OSError` if that is possible on none of them.
        """
        addresses, errors = [each for each in self.offered if each != "127.0.0.1"], []
        for address in addresses:
            try:
                listener = socket.create_server((address, port), family=family_of(address))
            except OSError as error:
                errors.append(error)  # a peer goes on to the next address
            else:
                self.prepare(listener)
                self._transport.connection_manager.add_listener(listener)
        if errors and len(errors) == len(addresses):
            raise errors[0]

    def card(self, port: int) -> Card:
        """``host`` is the best address. If there are ``others``, it also accepts on loopback."""
        return {"host": self.offered[0], "others": self.offered[1:], "port": port}

    def routes(self, card: Card) -> list[Route]:
        """The ways to connect to the owner of ``card``, best first."""
        hosts, nic = self._remote_addresses(card), self._own_nic
        sharing = []
        if hosts and nic is not None:
            network = ipaddress.ip_network(nic.network)
            hosts.sort(key=lambda host: ipaddress.ip_address(host) not in network)
            if ipaddress.ip_address(hosts[0]) in network:
                sharing = [each for each in self.nics if each.network == nic.network]
        hosts = hosts or ["127.0.0.1" if card.get("others") else card["host"]]
        routes: list[Route] = [(family_of(host), (host, card["port"])) for host in hosts]
        if nic is not None and len(sharing) > 1:  # only the source address tells them apart
            routes.insert(0, (routes[0][0], routes[0][1], nic.address))
        return routes

    def prepare(self, sock: socket.socket) -> None:
        """Bound the time that ``sock`` can wait for a host."""
        expect_answers(sock, self._timeout)

    def opened(self, vc: SocketConnection, sock: socket.socket) -> bool:
        """Monitor the host of a vc that is about to open. False if that is this host."""
        allow_backlog(sock)
        try:
            address = sock.getpeername()[0].removeprefix("::ffff:")
        except OSError:
            return False  # it has been reset, as reading will show
        if remote := self._remote_addresses(vc.link.card):
            # The source address of a peer need not be one that it listens on.
            # Ours may decide the card, and the monitor must lose its link when the vc does.
            source = sock.getsockname()[0].removeprefix("::ffff:")
            path = (source, address) if address in remote else ("", remote[0])
            monitor = self._monitors.setdefault(path, HostMonitor(*path))
            monitor.vcs[vc] = None
            self._connect(monitor)
        return bool(remote)

    def watch_writes(self, vc: Any) -> None:
        """End ``vc``, a `TcpConnection`, if what it writes from now on is never acknowledged."""
        if not self._writers:
            self._transport.connection_manager.call_later(self._check_interval, self._check_writes)
        vc.needs_watch, self._writers[vc] = False, (None, 0)

    def _check_writes(self) -> None:
        writers, self._writers, stalled = self._writers, {}, []
        for vc, (before, seconds) in writers.items():
            if vc.open and unacknowledged(vc.sock):
                position = send_position(vc.sock)
                stands = position is not None and position == before
                seconds = seconds + self._check_interval if stands else 0
                self._writers[vc] = position, seconds
                # By this time the monitor would have found a host that does not answer at all.
                if seconds > self._timeout + self._check_interval:
                    stalled.append(vc)
            else:
                vc.needs_watch = True
        if self._writers:
            self._transport.connection_manager.call_later(self._check_interval, self._check_writes)
        for vc in stalled:
            if vc.open:
                # A reset is short, so it tells the peer. A FIN would wait behind the data.
                vc.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("2i", 1, 0))
                self._transport.end(vc, self.describe_loss(vc, LONG_PACKETS_REASON))

    def describe_loss(self, vc: SocketConnection, what: str = NO_ANSWER_REASON) -> str:
        """Why ``vc`` ends, with the card that it uses. Empty if its peer is on this host."""
        for monitor in self._monitors.values():
            if vc in monitor.vcs:
                source = vc.sock.getsockname()[0].removeprefix("::ffff:")
                names = (each.interface for each in self._own if str(each.value.ip) == source)
                return f"on {next(names, 'the card')} ({source}), its host {monitor.address} {what}"
        return ""

    def closed(self, vc: SocketConnection) -> None:
        """Stop monitoring a host that has no other vc."""
        for monitor in [each for each in self._monitors.values() if vc in each.vcs]:
            del monitor.vcs[vc]
            if not monitor.vcs:
                self._disconnect(monitor)
                del self._monitors[monitor.source, monitor.address]

    def _remote_addresses(self, card: Card) -> list[str]:
        return interfaces.worth_trying([card["host"], *card.get("others", ())], self._own)

    def _connect(self, monitor: HostMonitor) -> None:
        if monitor.sock is not None or not monitor.vcs:
            return
        port = next(iter(monitor.vcs)).link.card["port"]
        try:
            sock = monitor.sock = socket.socket(family_of(monitor.address))
        except OSError as error:
            self._on_error(monitor, error)
            return
        sock.setblocking(False)
        self.prepare(sock)
        if monitor.source:
            with contextlib.suppress(OSError):  # the address is gone, and the host may not be
                bind_source(sock, monitor.source)
        self._transport.selector.register(
            sock, selectors.EVENT_READ, partial(self._on_readable, monitor)
        )
        if (failure := sock.connect_ex((monitor.address, port))) not in (0, errno.EINPROGRESS):
            self._on_error(monitor, OSError(failure, errno.errorcode[failure]))

    def _on_readable(self, monitor: HostMonitor, _events: int) -> None:
        try:
            if monitor.sock is not None and not monitor.sock.recv(4096):  # the greeting is dropped
                raise ConnectionResetError
        except BlockingIOError:
            pass
        except OSError as error:
            self._on_error(monitor, error)

    def _on_error(self, monitor: HostMonitor, error: OSError) -> None:
        self._disconnect(monitor)
        if error.errno in NO_ANSWER:
            self._transport.connection_manager.call_later(0, partial(self._give_up, monitor))
        else:  # the host is there; that one listener has closed, or has too many connections
            self._transport.connection_manager.call_later(
                RECONNECT_DELAY, partial(self._connect, monitor)
            )

    def _give_up(self, monitor: HostMonitor) -> None:
        for vc in list(monitor.vcs):
            self._transport.end(vc, self.describe_loss(vc))

    def _disconnect(self, monitor: HostMonitor) -> None:
        if monitor.sock is not None:
            if not self._transport.connection_manager.closed:  # a forked child shares the selector
                self._transport.selector.unregister(monitor.sock)
            monitor.sock.close()
            monitor.sock = None
