"""`listen` and `connect`: an intercommunicator between two processes that share only a secret.

The elastic pool and the Dask back end are built on this. Neither process needs to be in a job, and
any number of event loops may use it at once. A connection belongs to the loop that made it.

1. The client connects to the server's address, and both prove the secret (`aiompi.dynamic.ports`).
2. Each sends a `Hello`.
3. For each transport that both allow, the client sends its business card. The server answers with
   its own if that transport reaches the client, and the client then connects by it. If that fails,
   they go on to the next. TCP takes over the socket of step 1, so it needs no other open port.
"""

import asyncio
import contextlib
import errno
import logging
import os
import re
import socket
from _blake2 import blake2b
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from aiompi._util.introspection import entry_point
from aiompi._util.sockets import name_address
from aiompi.comm.communicator import Intercomm
from aiompi.comm.constructors import new_context, new_handle
from aiompi.config import Settings
from aiompi.core.business_card import MALFORMED
from aiompi.core.credits import Budget
from aiompi.core.futures import ignore_outcome
from aiompi.core.leave import LeaveOperation
from aiompi.dynamic import ports
from aiompi.dynamic.port_connection import PortConnection, PortConnectionError, PortRejected
from aiompi.dynamic.ports import find_secret
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.runtime.endpoint import CLIENT, SERVER, ConnectionRank, Endpoint
from aiompi.transports import selection
from aiompi.transports.sockets import SocketTransport
from aiompi.transports.table import Card, PeerId, Transport

__all__ = [
    "Connection",
    "Listener",
    "Rejected",
    "connect",
    "find_secret",
    "listen",
    "parse_addresses",
]

log = logging.getLogger("aiompi")

ADDRESS = re.compile(rf"(?:aiompi://)?({ports.HOST})?:(\d{{1,5}})(?:-(\d{{1,5}}))?", re.ASCII)
PREFERENCE = ("shm", "ofi", "tcp")
CONTEXT = 4
"""The id of a connection's intercommunicator: the first after those of the predefined ones."""


class Rejected(MPIError):
    """What listens at the address has another secret, version or protocol."""


class Hello(NamedTuple):
    """The first message of each side."""

    pid: int
    host: str
    allow_pickle: bool
    transports: list[str]
    window: int


class Connection:
    """One end of a connection. End it with `close` or `abort`, also after the other side has died.

    Attributes:
        comm: An intercommunicator in which the other side is rank 0. Do not free it.
        pid: The other side's process id.
        host: The other side's host name.
        transport: The name of the transport in use.
        allow_pickle: False if either side refuses pickle.
        local_address: The ``host:port`` of this side's socket when the two met.
        peer_address: That of the other side's socket.
    """

    def __init__(self, rank: ConnectionRank, theirs: Hello, addresses: tuple[str, str]) -> None:
        self._rank = rank
        context = new_context(
            rank.alone, CONTEXT, rank.alone.rank_map.members, [rank.other.process]
        )
        context.on_wait = _ignore  # so a wildcard receive too ends when the other side has left
        self.comm: Intercomm = new_handle(context, Intercomm)
        self.pid, self.host = theirs.pid, theirs.host
        self.transport: str = rank.other.transport.name
        self.allow_pickle = rank.codec.allow_pickle
        self.local_address, self.peer_address = addresses
        self._flushed: asyncio.Event | None = None

    def __repr__(self) -> str:
        return f"<connection to process {self.pid} on {self.host} over {self.transport}>"

    @property
    def closed(self) -> bool:
        """Whether `close` or `abort` has been called."""
        return self._rank.peer_table.leaving or self._rank.closed

    @property
    def peer_gone(self) -> bool:
        """Whether the other side has closed or died. What it sent before can still be received."""
        return self._rank.other.gone_error is not None

    @entry_point
    def when_peer_gone(self, callback: Callable[[], None]) -> None:
        """Have the loop call back once `peer_gone` is true. It may call more than once."""
        soon = partial(self._rank.endpoint.loop.call_soon_threadsafe, callback)
        self._rank.failures.callbacks[soon] = None  # type: ignore[index]
        if self.peer_gone:
            soon()

    @entry_point
    async def close(self) -> None:
        """Fail the pending receives, finish the started sends, and close.

        The other side can receive what was sent, and then gets `PeerLeftError`. Sends that it has
        not taken after the grace period, ``AIOMPI_GRACE``, fail.

        If cancelled, it acts as `abort` does.
        """
        rank = self._rank
        if rank.closed:
            return
        if self._flushed is None:
            self._flushed = asyncio.Event()
            leave = LeaveOperation(rank)
            leave.watch(self._flushed.set)
            leave.begin()
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(rank.settings.grace):
                    await self._flushed.wait()
        finally:
            self.abort()

    @entry_point
    def abort(self) -> None:
        """Close at once. Pending calls fail, and the other side gets `ProcFailedError`."""
        self._rank.close("the connection was closed")


def _ignore(source: int) -> None:
    pass


class Handshake:
    """Steps 2 and 3, on one side of an authenticated `PortConnection`."""

    def __init__(
        self, port: PortConnection, side: int, secret: bytes, allow_pickle: bool, settings: Settings
    ) -> None:
        self.port, self.side, self.secret, self.settings = port, side, secret, settings
        names = [name for name in settings.transports or PREFERENCE if name != "self"]
        window = Budget(settings.budget, 2).window
        self.ours = Hello(os.getpid(), socket.gethostname(), allow_pickle, names, window)
        local, peer = port.addresses
        self.addresses = name_address(local), name_address(peer)

    @entry_point
    async def run(self) -> Connection:
        """Return the connection, or raise `PortConnectionError`. It closes the port connection."""
        with contextlib.closing(self.port), Endpoint.of_running_loop(self.settings) as endpoint:
            self.port.send(self.ours)
            theirs = _checked_hello(await self.port.receive())
            server, client = (self.ours, theirs) if self.side == SERVER else (theirs, self.ours)
            common = [name for name in server.transports if name in client.transports]
            for name in common:
                if connection := await self._try(endpoint, name, theirs):
                    return connection
        raise (PortConnectionError if common else PortRejected)(
            f"no transport works between the two: this side allows {','.join(self.ours.transports)}"
            f" and the other {','.join(theirs.transports)}; allow tcp in both"
        )

    async def _try(self, endpoint: Endpoint, name: str, theirs: Hello) -> Connection | None:
        port, transport = self.port, await endpoint.transport(name)
        if self.side == CLIENT:
            port.send(transport and transport.get_business_card())
        card = await port.receive()
        if transport is None or not _reaches(transport, card):
            if self.side == SERVER:
                port.send(None)
            return None
        key = blake2b(port.nonces + name.encode(), key=blake2b(self.secret).digest()).digest()
        identity = PeerId(int.from_bytes(key[:8]), self.side)
        allow_pickle = self.ours.allow_pickle and theirs.allow_pickle
        rank = ConnectionRank(endpoint, identity, key[32:], allow_pickle)
        with contextlib.ExitStack() as undo:
            undo.callback(rank.close, "the connection could not be made")
            rank.use_transport(transport, card, theirs.window)
            connection = Connection(rank, theirs, self.addresses)
            if name == "tcp":
                assert isinstance(transport, SocketTransport)
                await self._hand_over_socket(rank, transport)
                if failure := await self._confirm(connection):
                    raise PortConnectionError(failure)
                if self.port.spans_hosts:
                    rank.watch_host()
            elif failure := await self._connect_by(transport, connection):
                log.info("%r failed, so the next transport is tried: %s", connection, failure)
                return None
            undo.pop_all()
        return connection

    async def _hand_over_socket(self, rank: ConnectionRank, tcp: SocketTransport) -> None:
        """The transport goes on with the port's socket, and with its TLS if it has that."""
        if self.side == SERVER:
            self.port.send(tcp.get_business_card())
        sock = await self.port.take_socket()
        tcp.connection_manager.adopt(tcp.connection(rank.other), sock, self.side == CLIENT)

    async def _connect_by(self, transport: Transport, connection: Connection) -> str:
        """Have the client connect, and tell the server. Return why it failed, if it did."""
        if self.side == CLIENT:
            failure = await self._confirm(connection)
            self.port.send(failure)
            return failure
        self.port.send(transport.get_business_card())
        ignore_outcome(await connection.comm.Irecv(None, 0))
        return str(await self.port.receive())

    async def _confirm(self, connection: Connection) -> str:
        """Send a frame each way. Return why that failed, if it did."""
        comm = connection.comm
        try:
            await (comm.Ssend(None, 0) if self.side == CLIENT else comm.Recv(None, 0))
        except MPIError as error:
            return str(error)
        return ""


def _checked_hello(message: Any) -> Hello:
    match message:
        case [int(), str(), bool(), list(names), int(window)] if 0 <= window < 1 << 31:
            if all(type(name) is str for name in names):
                return Hello(*message)
    raise PortRejected("the other side is a port of Open_port, or calls Connect")


def _reaches(transport: Transport, card: Card | None) -> bool:
    ours, theirs = {transport.name: transport}, {transport.name: card or {}}
    try:
        return card is not None and selection.choose_transport(ours, theirs, True) is not None
    except (*MALFORMED, AttributeError) as error:
        raise PortRejected(f"the other side's business card is malformed: {error!r}") from None


class Listener:
    """Accepts connections at one address. Any number of clients can connect at once.

    Attributes:
        address: The ``host:port`` in use, with the host as it was given.
    """

    def __init__(
        self, sock: socket.socket, host: str, secret: bytes, allow_pickle: bool, settings: Settings
    ) -> None:
        self.address = name_address((host, sock.getsockname()[1]))
        self._allow_pickle, self._settings = allow_pickle, settings
        self._handshakes: set[asyncio.Task[None]] = set()
        self._ready: deque[Connection] = deque()
        self._changed = asyncio.Event()
        self._port = ports.PortListener(sock, self.address, secret, settings, self._on_client)

    def _on_client(self, port: PortConnection) -> None:
        task = asyncio.create_task(self._shake_hands(port), name="aiompi port")
        self._handshakes.add(task)
        task.add_done_callback(self._handshakes.discard)
        task.add_done_callback(lambda _: port.close())  # it may never run

    async def _shake_hands(self, port: PortConnection) -> None:
        handshake = Handshake(port, SERVER, self._port.secret, self._allow_pickle, self._settings)
        try:
            self._ready.append(await handshake.run())
            self._changed.set()
        except (PortConnectionError, OSError) as error:
            log.info("%s could not connect to %s: %s", handshake.addresses[1], self.address, error)

    async def accept(self) -> Connection:
        """Wait for the next connection.

        Raises:
            MPIError: The listener is closed.

        If cancelled, no connection is lost.
        """
        while not self._ready:
            if self._port.sock.fileno() < 0:
                raise MPIError(f"the listener at {self.address} is closed", ErrorClass.PORT)
            self._changed.clear()
            await self._changed.wait()
        return self._ready.popleft()

    def close(self) -> None:
        """Stop listening, and abort the connections that `accept` has not returned."""
        if self._port.sock.fileno() >= 0:
            self._port.close()
            for task in self._handshakes:
                task.cancel()
            while self._ready:
                self._ready.pop().abort()
            self._changed.set()


def _parse(address: Any) -> tuple[str, range]:
    """The host and the ports. No host means every address of this host."""
    if not isinstance(address, str):
        raise ArgumentTypeError(f"the address is {address!r}; give a str", ErrorClass.PORT)
    match = ADDRESS.fullmatch(address.strip())
    numbers = range(int(match[2]), int(match[3] or match[2]) + 1) if match else range(0)
    if not (match and numbers and numbers[-1] <= 0xFFFF and (numbers[0] or len(numbers) == 1)):
        raise ArgumentValueError(
            f"the address is {ports.without_secret(address)!r}; give host:port, or a range of "
            "ports as in host:7000-7003",
            ErrorClass.PORT,
        )
    return (match[1] or "0.0.0.0").strip("[]"), numbers


def parse_addresses(addresses: str | Iterable[str]) -> list[str]:
    """Each ``host:port`` in an address, a range of ports or a list of those, once."""
    given = list(addresses) if isinstance(addresses, list | tuple | set) else [addresses]
    if not given:
        raise ArgumentValueError("there is no address; give host:port", ErrorClass.PORT)
    found = [name_address((host, each)) for host, some in map(_parse, given) for each in some]
    return list(dict.fromkeys(found))


def _settings(spin: float | None) -> Settings:
    settings = Settings.from_environment()._replace(secret="")
    selection.check_names(settings.transports)
    overridden = spin is None or os.environ.get("AIOMPI_SPIN")
    return settings if overridden else settings._replace(spin=spin or 0.0)


async def listen(
    address: str, secret: bytes, *, allow_pickle: bool = True, spin: float | None = None
) -> Listener:
    """Listen at ``host:port``. Port 0 picks a free one, and a range takes its first free one.

    Args:
        address: Where to listen.
        secret: What a client must prove. `find_secret` checks a user's argument.
        allow_pickle: If false, no connection carries pickles, in either direction.
        spin: The default for ``AIOMPI_SPIN`` on these connections.

    Raises:
        MPIError: Of class ``ERR_PORT``, if it can't listen there.

    It does not wait, so it can't be cancelled.
    """
    (host, numbers), settings = _parse(address), _settings(spin)
    for number in numbers:
        try:
            sock = ports.listen_on([host], number)[0]
        except (OSError, UnicodeError) as error:
            if number == numbers[-1] or getattr(error, "errno", 0) != errno.EADDRINUSE:
                raise MPIError(f"can't listen at {address}: {error}", ErrorClass.PORT) from error
        else:
            break
    return Listener(sock, host, secret, allow_pickle, settings)


async def connect(
    address: str, secret: bytes, *, allow_pickle: bool = True, spin: float | None = None
) -> Connection:
    """Make one attempt to connect to the `Listener` at ``host:port``.

    The arguments are as for `listen`. It waits for as long as the listener's process is stopped.

    Raises:
        Rejected: The secret is wrong, or what listens there is no such listener.
        MPIError: Of class ``ERR_PORT``, if nothing listens there or the connection broke.

    If cancelled, the other side may have accepted a connection, which then fails.
    """
    (host, numbers), settings = _parse(address), _settings(spin)
    if len(numbers) > 1:
        raise ArgumentValueError(f"the address is {address!r}; give one port", ErrorClass.PORT)
    try:
        port = await ports.connect_to_port([host], numbers[0], secret, settings)
        return await Handshake(port, CLIENT, secret, allow_pickle, settings).run()
    except (PortConnectionError, OSError) as error:
        kind = Rejected if isinstance(error, PortRejected) else MPIError
        raise kind(f"can't connect to {address}: {error}", ErrorClass.PORT) from None
