"""`Endpoint`: the progress engine and the transports of one loop's client-server connections.

Each connection is a job of two ranks, `SERVER` and `CLIENT`, with a random job number. So it has
its own queues, credit and transport connection, and its end affects no other. Only the engine and
the transports are shared. Nothing here touches the launcher or the job that the process may be in.
"""

import asyncio
import functools
import logging
import os
import weakref
from collections.abc import Callable

from aiompi._util.introspection import entry_point
from aiompi._util.sockets import NO_ANSWER_REASON, is_unanswered
from aiompi.config import Settings
from aiompi.core.progress import ProgressEngine
from aiompi.core.rank import Rank
from aiompi.counters import new_counters
from aiompi.errors import MPIError
from aiompi.runtime.signal_handlers import defer_signal_handlers
from aiompi.runtime.wiring import wire_rank
from aiompi.transports import selection
from aiompi.transports.sockets import SocketConnection
from aiompi.transports.table import Card, Host, Link, PeerId, Transport, stop_copies

log = logging.getLogger("aiompi")

SERVER, CLIENT = 0, 1
LISTENER = PeerId(0, SERVER)
"""The identity of every endpoint's listeners, which greet a client before they know its job."""
EXPECTED_CLIENTS = 1024
"""In place of a job's size: how many handshakes a transport keeps open at once."""


class ConnectionRank(Rank):
    """This process's rank in the job of one connection."""

    def __init__(
        self, endpoint: "Endpoint", identity: PeerId, secret: bytes, allow_pickle: bool
    ) -> None:
        super().__init__(
            identity,
            2,
            endpoint.settings,
            endpoint.engine,
            allow_pickle=allow_pickle,
            fetch_card=lambda rank: b"",
            fetch_secret=lambda: secret,
        )
        wire_rank(self)
        self.engine.on_error = endpoint.on_internal_error
        self.endpoint = endpoint
        self.other = self.peer(self.process ^ 1)
        self.peer_table.may_connect = identity.rank == CLIENT
        self.host_check: asyncio.TimerHandle | None = None
        endpoint.ranks[self.other.identity] = self

    def use_transport(self, transport: Transport, card: Card, window: int) -> None:
        """Reach the other rank by ``transport``. ``window`` is the credit that it gives."""
        self.other.use_transport(transport, card, new_counters(transport.copies_directly), window)

    @entry_point
    def watch_host(self) -> None:
        """From now on, end a TCP connection if the other host stops answering."""
        vc, timeout = self.other.vc, self.settings.host_timeout
        if not (isinstance(vc, SocketConnection) and vc.open):
            return
        if is_unanswered(vc.sock, timeout):
            self.other.cut(f"its host {NO_ANSWER_REASON}")
        else:
            self.host_check = self.endpoint.loop.call_later(timeout / 6, self.watch_host)

    def close(self, why: str) -> None:
        """Close only this job's connection. The engine and the transports are the endpoint's."""
        if self.closed:
            return
        self.closed, other = True, self.other
        self.stop_receiving(why)
        stop_copies([send.copy for send in other.send_queue.active_sends()])
        other.stop_sending(lambda call: MPIError(f"{call.describe()} did not complete: {why}"))
        other.cut(why)
        other.vc = None
        self.peer_table.anyone_gone = True
        if self.host_check is not None:
            self.host_check.cancel()
        for context in list(self.contexts.values()):  # or their messages wait for the collector
            self.peer_table.queue_table.close(context.id, context.rank)
        del self.endpoint.ranks[other.identity]
        self.endpoint.close_if_unused()


class TransportHost(Host):
    """The `Host` of one of an endpoint's transports. It finds a link by the job's number."""

    def __init__(self, endpoint: "Endpoint", settings: Settings) -> None:
        self.endpoint = endpoint
        self.identity, self.size, self.settings = LISTENER, EXPECTED_CLIENTS, settings

    def secret(self) -> bytes:
        return os.urandom(32)  # for a peer of no known job, which then can't prove it

    def secret_with(self, peer: PeerId) -> bytes:
        rank = self.endpoint.ranks.get(peer)
        return self.secret() if rank is None else rank.connections.secret()

    def identities(self, peer: PeerId) -> tuple[PeerId, PeerId]:
        return (PeerId(peer.job, CLIENT), LISTENER) if peer.rank == SERVER else (LISTENER, peer)

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        rank = self.endpoint.ranks.get(peer)
        expected = rank is not None and rank.other.transport is transport and not rank.other.ended
        return rank.other if rank is not None and expected else None

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.endpoint.engine.call_later(delay, callback)


class Endpoint:
    """It is open while it has a rank, or a connection is being made in its ``with`` block."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.closed = settings, False
        self.loop = asyncio.get_running_loop()
        self.engine = ProgressEngine(None, settings.spin, False)
        self.engine.on_error = self.on_internal_error
        self.engine.attach(self.loop)
        defer_signal_handlers()
        self.ranks: dict[PeerId, ConnectionRank] = {}
        """By the identity of the other rank."""
        self.transports: dict[str, Transport | None] = {}
        """Those that have been asked for. None if one is not available."""
        self.connecting = 0

    @classmethod
    def of_running_loop(cls, settings: Settings) -> "Endpoint":
        """The open endpoint that has these settings, or a new one."""
        key = asyncio.get_running_loop(), settings
        endpoint = _endpoints().get(key)
        if endpoint is None or endpoint.closed:
            endpoint = _endpoints()[key] = cls(settings)
        return endpoint

    def __enter__(self) -> "Endpoint":
        self.connecting += 1
        return self

    def __exit__(self, *details: object) -> None:
        self.connecting -= 1
        self.close_if_unused()

    async def transport(self, name: str) -> Transport | None:
        """The transport ``name``, started now if necessary. None if it is not available here."""
        if name in self.transports:
            return self.transports[name]
        # TCP uses the socket that made the connection, so it accepts nothing from other hosts.
        interface = () if name == "tcp" else self.settings.interface or ("all",)
        settings = self.settings._replace(interface=interface)
        try:
            transport = selection.create(name)
            if prepare := transport.preparation(settings):
                await asyncio.to_thread(prepare)
            if name not in self.transports and not self.closed:
                transport.init(TransportHost(self, settings), False)
                self.transports[name] = transport
                self.engine.transports.append(transport)
                self.engine.watch(transport.fileno())
        except (ImportError, OSError) as error:
            was_named = isinstance(error, selection.RequiredTransportError) or settings.transports
            level = logging.WARNING if was_named or name != "ofi" else logging.DEBUG
            log.log(level, "transport %r is not available: %s", name, error)
            if name == "ofi":  # it is slow to try. The others fail only for lack of descriptors.
                self.transports[name] = None
        return self.transports.get(name)

    def on_internal_error(self, error: Exception) -> None:
        """End every connection. Later ones get a new endpoint."""
        log.error("%d connections can no longer communicate", len(self.ranks), exc_info=error)
        with self:
            for rank in list(self.ranks.values()):
                rank.close(f"this process can no longer communicate: {error!r}")
        self._close()

    def close_if_unused(self) -> None:
        """Release every resource, if nothing needs them."""
        if not (self.ranks or self.connecting):
            self._close()

    def _close(self) -> None:
        if not self.closed:
            self.engine.detach()
            self.engine.alarms.clear()
            self._close_transports()

    def _close_transports(self) -> None:
        self.closed = True
        transports, self.engine.transports, self.transports = self.engine.transports, [], {}
        for transport in transports:
            transport.finalize()

    def close_in_child(self) -> None:
        """After a fork: close the child's copies of the sockets, and nothing else."""
        self.engine.close_in_child()
        for rank in self.ranks.values():
            rank.closed = True
        self._close_transports()

    def __del__(self) -> None:
        if not self.closed:  # its loop has closed, and the program left a connection open
            self.close_in_child()


@functools.cache
def _endpoints() -> "weakref.WeakValueDictionary[object, Endpoint]":
    """By loop and settings. A loop keeps its open endpoints alive, through their descriptors."""
    endpoints: weakref.WeakValueDictionary[object, Endpoint] = weakref.WeakValueDictionary()

    def close_in_child() -> None:
        while endpoints:
            endpoints.popitem()[1].close_in_child()

    os.register_at_fork(after_in_child=close_in_child)
    return endpoints
