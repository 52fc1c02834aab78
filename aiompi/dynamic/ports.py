"""Ports: listening sockets that admit whoever proves a secret, and how a client connects to one."""

import asyncio
import contextlib
import functools
import logging
import os
import re
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from aiompi import config
from aiompi._util.handshake import TlsSettingError
from aiompi._util.introspection import entry_point
from aiompi._util.shared_lock import SharedLock
from aiompi._util.sockets import allow_backlog, expect_answers, listen_everywhere, name_address
from aiompi.bootstrap import environment
from aiompi.comm.communicator import COMM_SELF
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.dynamic import port_connection
from aiompi.dynamic.port_connection import PortConnection, PortConnectionError
from aiompi.dynamic.remote_processes import LOOPBACK, RemoteProcesses
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError
from aiompi.transports import interfaces

log = logging.getLogger("aiompi")

HOST = r"(?:\[[\w.:%-]+\]|[\w.-]+)"
NAME = re.compile(rf"aiompi://({HOST}(?:,{HOST})*):(\d{{1,5}})(?:/([0-9a-f]{{32}}))?", re.ASCII)
MAX_UNAUTHENTICATED = 128
HANDSHAKE_TIME = 0.5
"""With that many clients in the handshake, one that has had this long makes room for the next."""
OUT_OF_DESCRIPTORS_PAUSE = 0.1
HEAD_START = 0.25
"""For this many seconds an ``Accept`` waits only for the oldest client, and then for any."""


def checked_str(value: Any, what: str, error_class: int) -> str:
    """``value``, which must be a str."""
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} is {value!r}; give a str", error_class)
    return value


def timeout_hint(hints: dict[str, str], call: str) -> float | None:
    """The seconds that the hint ``timeout`` gives."""
    try:
        return config.seconds(hints["timeout"].strip()) if "timeout" in hints else None
    except ValueError as wanted:
        raise ArgumentValueError(
            f"{call}: info has timeout={hints['timeout']!r}; give {wanted}", ErrorClass.INFO_VALUE
        ) from None


def secret_hint(hints: dict[str, str], call: str) -> bytes | None:
    """The secret that the hint ``secret`` gives."""
    return find_secret(hints["secret"], f"{call}: info") if "secret" in hints else None


def find_secret(given: Any, call: str) -> bytes:
    """The secret ``given``, or for None that in ``AIOMPI_SECRET``. Raises `ValueError` for none."""
    if given is None:
        given = {**environment.removed, **os.environ}.get("AIOMPI_SECRET", "").strip()
    if not isinstance(given, str | bytes):
        raise ArgumentTypeError(f"{call}: the secret is a {type(given).__name__}; give a str")
    if not given:
        raise ArgumentValueError(
            f"{call}: there is no secret; give one, or set AIOMPI_SECRET, to a random text that "
            "both sides know, such as the output of `openssl rand -hex 16`",
            ErrorClass.PORT,
        )
    return os.fsencode(given)


def without_secret(port_name: str) -> str:
    """A port's name without its secret, for messages."""
    return re.sub(r"(?<=/)[0-9a-f]{8,}|[0-9a-f]{20,}", "...", port_name.strip())[:120]


def call_on_loop(loop: Any, callback: Callable[..., object], *arguments: Any) -> bool:
    """Call back now, or soon if ``loop`` runs in another thread. False if there is no open loop."""
    if loop is None or loop.is_closed():
        return False
    if loop.is_running() and loop is not asyncio._get_running_loop():
        loop.call_soon_threadsafe(callback, *arguments)
    else:
        callback(*arguments)
    return True


class PortListener:
    """Accepts on a listening socket, and calls ``on_client`` for each that proves the secret."""

    def __init__(
        self,
        sock: socket.socket,
        name: str,
        secret: bytes,
        settings: config.Settings,
        on_client: Callable[[PortConnection], None],
    ) -> None:
        self.sock, self.name, self.secret, self.on_client = sock, name, secret, on_client
        sock.listen(socket.SOMAXCONN)
        sock.setblocking(False)
        _enable_keepalive(sock, settings.host_timeout)
        self.tls = settings.tls
        self.unauthenticated: dict[asyncio.Task[None], float] = {}
        """The time at which each was accepted, oldest first."""
        self.pause: asyncio.TimerHandle | None = None
        self.loop: Any = None
        """Without a running loop, clients wait in the kernel's backlog until `start`."""
        _open_listeners().add(self)
        if asyncio._get_running_loop() is not None:
            self.start()

    def start(self) -> None:
        """Accept on the running loop."""
        if self.pause is not None:
            self.pause.cancel()
        self.loop, self.pause = asyncio.get_running_loop(), None
        self.loop.add_reader(self.sock.fileno(), self._accept)

    def stop(self) -> None:
        """Stop accepting, and drop the clients that are in the handshake."""
        loop, self.loop = self.loop, None
        call_on_loop(loop, self._forget, loop, self.sock.fileno(), self.pause, self.unauthenticated)
        self.pause, self.unauthenticated = None, {}

    @staticmethod
    def _forget(loop: Any, descriptor: int, pause: Any, tasks: Any) -> None:
        loop.remove_reader(descriptor)
        for each in [*tasks] if pause is None else [*tasks, pause]:
            each.cancel()

    def close(self) -> None:
        """`stop`, and close the socket."""
        if self.sock.fileno() >= 0:
            loop = self.loop
            self.stop()
            if not call_on_loop(loop, self.sock.close):
                self.sock.close()

    def _pause_for(self, seconds: float) -> None:
        """New clients wait in the kernel's backlog until then, or until a handshake ends."""
        self.loop.remove_reader(self.sock.fileno())
        self.pause = self.loop.call_later(seconds, self.start)

    def _accept(self) -> None:
        if self.loop is not asyncio.get_running_loop():  # another thread has just stopped it
            return
        if len(self.unauthenticated) >= MAX_UNAUTHENTICATED:
            oldest, accepted = next(iter(self.unauthenticated.items()))
            if (time_left := accepted + HANDSHAKE_TIME - self.loop.time()) > 0:
                self._pause_for(time_left)
                return
            del self.unauthenticated[oldest]
            oldest.cancel()
        try:
            sock, _ = self.sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("the port %s can't accept a client: %s", self.name, error)
            self._pause_for(OUT_OF_DESCRIPTORS_PAUSE)
            return
        task = self.loop.create_task(self._authenticate(sock), name="aiompi port")
        self.unauthenticated[task] = self.loop.time()
        task.add_done_callback(partial(self._on_handshake_end, sock))

    def _on_handshake_end(self, sock: socket.socket, task: "asyncio.Task[None]") -> None:
        if self.unauthenticated.pop(task, None) is not None and self.pause is not None:
            self.start()
        if task.cancelled():
            sock.close()  # it may never have run
        elif (error := task.exception()) is not None:
            misconfigured = isinstance(error.__cause__, TlsSettingError)
            level = logging.WARNING if misconfigured else logging.DEBUG
            log.log(level, "the port %s dropped a client: %s", self.name, error)

    async def _authenticate(self, sock: socket.socket) -> None:
        self.on_client(await port_connection.challenge(sock, self.secret, self.tls))


@functools.cache
def _open_listeners() -> "weakref.WeakSet[PortListener]":
    """A forked child closes its copies of these, or a port would outlive its process."""
    listeners: weakref.WeakSet[PortListener] = weakref.WeakSet()

    def close_in_child() -> None:
        while listeners:
            listeners.pop().sock.close()

    os.register_at_fork(after_in_child=close_in_child)
    return listeners


class Port:
    """A port of `Open_port`. Authenticated clients wait in order for an ``Accept``.

    Without a ``secret`` it makes one, and puts it in its name.
    """

    def __init__(
        self,
        remote_processes: RemoteProcesses,
        hosts: Sequence[str] = (LOOPBACK,),
        number: int = 0,
        secret: bytes | None = None,
    ) -> None:
        sock, hosts = listen_on(hosts, number)
        where = ",".join(f"[{host}]" if ":" in host else host for host in hosts)
        self.name = address = f"aiompi://{where}:{sock.getsockname()[1]}"
        if secret is None:
            secret = os.urandom(16)
            self.name += f"/{secret.hex()}"
        self.waiting: dict[PortConnection, asyncio.Task[Any] | None] = {}
        """Oldest first. A client that has been sent an offer has a task that reads its answer."""
        self.closed = False
        self.resources = remote_processes.resources
        self.resources[self.name] = self
        self.loop: Any = asyncio._get_running_loop()
        self.changed, self.choosing = asyncio.Event(), SharedLock()
        settings = remote_processes.owner.settings
        self.listener = PortListener(sock, address, secret, settings, self._on_client)

    @entry_point
    def _on_client(self, connection: PortConnection) -> None:
        if self.loop is not asyncio.get_running_loop():  # the port has just moved
            self.loop.call_soon_threadsafe(self._on_client, connection)
            return
        connection.move_to_running_loop()
        for dead in [each for each in self.waiting if each.is_dead()]:
            self._close_connection(dead)
        self.waiting[connection] = None
        self.changed.set()

    def _close_connection(self, connection: PortConnection) -> None:
        answer = self.waiting.pop(connection)
        if not call_on_loop(self.loop, connection.close):
            connection.close()
        if answer is not None:
            call_on_loop(self.loop, answer.cancel)

    async def next_client(self, offer: Any) -> tuple[PortConnection, Any]:
        """Send ``offer`` to the clients, and return the first that answers, with its answer.

        The others go on waiting, so a client whose loop is blocked delays nobody. If cancelled, it
        loses no client.
        """
        async with self.choosing:
            if self.loop is not asyncio.get_running_loop():
                self._move_to_running_loop()
            asked: set[PortConnection] = set()
            ask_all_at: float | None = self.loop.time() + HEAD_START
            while (found := self._take_answer(asked)) is None:
                if self.closed:
                    raise PortConnectionError("the port was closed")
                asked &= self.waiting.keys()
                for connection, answer in list(self.waiting.items()):
                    if answer is None and (not asked or ask_all_at is None):
                        if ask_all_at is not None:
                            ask_all_at = self.loop.time() + HEAD_START
                        asked.add(connection)
                        self._ask(connection, offer)
                self.changed.clear()
                try:
                    async with asyncio.timeout_at(ask_all_at if asked else None):
                        await self.changed.wait()
                except TimeoutError:
                    ask_all_at = None
            return found

    def _move_to_running_loop(self) -> None:
        """The clients that have had no offer move too."""
        moving = [connection for connection, answer in self.waiting.items() if answer is None]
        for connection in moving:
            del self.waiting[connection]
            connection.move_to_running_loop()
        self._stop_serving()
        self.loop, self.changed = asyncio.get_running_loop(), asyncio.Event()
        self.waiting = dict.fromkeys(moving)
        self.listener.start()

    def _ask(self, connection: PortConnection, offer: Any) -> None:
        def on_answer(answer: "asyncio.Task[Any]") -> None:
            if (answer.cancelled() or answer.exception()) and connection in self.waiting:
                self._close_connection(connection)
            self.changed.set()

        connection.send(offer)
        answer = self.waiting[connection] = self.loop.create_task(
            connection.receive(), name="aiompi port"
        )
        answer.add_done_callback(on_answer)

    def _take_answer(self, asked: set[PortConnection]) -> tuple[PortConnection, Any] | None:
        """The oldest of ``asked`` that has answered. Answers to an earlier offer are dropped."""
        for connection, answer in self.waiting.items():
            if answer is not None and answer.done():
                if answer.cancelled() or answer.exception():
                    continue  # its callback is about to close it
                if connection in asked:
                    del self.waiting[connection]
                    return connection, answer.result()
                self.waiting[connection] = None
        return None

    def _stop_serving(self) -> None:
        self.listener.stop()
        call_on_loop(self.loop, self.changed.set)
        for connection in list(self.waiting):
            self._close_connection(connection)

    def delays_leave(self) -> bool:
        """Never."""
        return False

    def close(self) -> None:
        """Stop listening, and close the connections of the waiting clients."""
        if not self.closed:
            self.closed = True
            del self.resources[self.name]
            self._stop_serving()
            self.listener.close()

    def close_in_child(self) -> None:
        """The listener closes its own socket."""
        self.closed = True


def find_port(remote_processes: RemoteProcesses, port_name: Any, call: str) -> Port:
    """The open port of this rank that has this name."""
    port = remote_processes.resources.get(
        checked_str(port_name, f"{call}: port_name", ErrorClass.PORT).strip()
    )
    if not isinstance(port, Port):
        raise ArgumentValueError(
            f"{call}: {without_secret(port_name)!r} is no open port of this rank; give a name that "
            "Open_port returned here",
            ErrorClass.PORT,
        )
    return port


def parse_port_name(port_name: Any, call: str) -> tuple[list[str], int, bytes | None]:
    """The addresses, the number and any secret in a port's name."""
    match = NAME.fullmatch(checked_str(port_name, f"{call}: port_name", ErrorClass.PORT).strip())
    if match is None or int(match[2]) > 0xFFFF:
        raise ArgumentValueError(
            f"{call}: {without_secret(port_name)!r} is no port name; give all of what Open_port or "
            "Lookup_name returned",
            ErrorClass.PORT,
        )
    hosts = [host.strip("[]") for host in match[1].split(",")]
    return hosts, int(match[2]), bytes.fromhex(match[3]) if match[3] else None


async def connect_to_port(
    hosts: list[str], number: int, secret: bytes, settings: config.Settings, wrong_secret: str = ""
) -> PortConnection:
    """An authenticated connection to a port. All addresses are tried at once."""
    if len(hosts) > 1:
        with contextlib.suppress(ValueError):  # a host's name, which the user has put in
            hosts = interfaces.worth_trying(hosts, interfaces.own_addresses()) or hosts
    opened: list[socket.socket] = []
    failures: dict[str, Exception] = {}

    async def attempt(host: str) -> None:
        try:
            async with asyncio.timeout(settings.host_timeout):
                opened.append(await _open_socket(host, number))
        except (OSError, UnicodeError) as error:
            failures[name_address((host, number))] = error

    attempts = {asyncio.ensure_future(attempt(host)) for host in hosts}
    try:
        while attempts and not opened:
            _, attempts = await asyncio.wait(attempts, return_when=asyncio.FIRST_COMPLETED)
        if not opened:
            raise PortConnectionError(_why_unreachable(failures))
        for task in attempts:
            task.cancel()
        _enable_keepalive(opened[0], settings.host_timeout)
        return await port_connection.answer(opened.pop(0), secret, settings.tls, wrong_secret)
    finally:
        for task in attempts:
            task.cancel()
        for sock in opened:
            sock.close()


async def _open_socket(host: str, number: int) -> socket.socket:
    """Connect to the first of the host's addresses that accepts."""
    loop = asyncio.get_running_loop()
    try:  # a numeric address needs no thread
        found = socket.getaddrinfo(host, number, 0, socket.SOCK_STREAM, 0, socket.AI_NUMERICHOST)
    except socket.gaierror:
        found = await loop.getaddrinfo(host, number, type=socket.SOCK_STREAM)
    errors = []
    for family, _, _, _, address in found:
        try:
            with contextlib.ExitStack() as stack:
                sock = stack.enter_context(socket.socket(family))
                sock.setblocking(False)
                await loop.sock_connect(sock, address)
                if sock.getsockname() == sock.getpeername():
                    raise ConnectionRefusedError  # the kernel gave the client that very port
                stack.pop_all()
                return sock
        except OSError as error:
            errors.append(error)
    raise errors[0]


def _why_unreachable(failures: dict[str, Exception]) -> str:
    if any(isinstance(error, ConnectionRefusedError) for error in failures.values()):
        return "nothing listens there: the port was closed, or its job ended"
    tried = (f"{where} ({str(error) or 'no answer'})" for where, error in failures.items())
    return f"it can't be reached; tried {', '.join(tried)}"


def _enable_keepalive(sock: socket.socket, timeout: float) -> None:
    with contextlib.suppress(OSError):  # it has closed already, and the next read says so
        expect_answers(sock, timeout)
        allow_backlog(sock)


def offered_addresses(interface: Sequence[str]) -> list[str]:
    """The addresses of this host that ``interface`` chooses, best first."""
    chosen = interfaces.choose(interface, interfaces.own_addresses())
    return list(dict.fromkeys(str(each.value.ip) for each in chosen))


def listen_on(hosts: Sequence[str], number: int) -> tuple[socket.socket, Sequence[str]]:
    """A listening socket, and the addresses at which others can reach it."""
    if len(hosts) > 1:
        return listen_everywhere(number), hosts
    family, _, _, _, where = socket.getaddrinfo(hosts[0], number, type=socket.SOCK_STREAM)[0]
    host = str(where[0])
    hosts = offered_addresses([f"{host}/0"]) if host in ("0.0.0.0", "::") else [host]
    return socket.create_server(where, family=family), hosts


@entry_point
def Open_port(info: Info = INFO_NULL) -> str:
    """Open a port for `Intracomm.Accept`.

    It listens on loopback, unless the job has several hosts or ``AIOMPI_INTERFACE`` is set. It
    stays open until `Close_port`, or until the rank leaves.

    Args:
        info: May have ``ip_address`` and ``ip_port``, which say where to listen, and ``secret``,
            which a client must then give to `Intracomm.Connect` in the same way.

    Returns:
        The port's name. With the key ``secret`` it is only an address, such as
        ``aiompi://127.0.0.1:7000``, which can be printed and is the same after a restart.
        Otherwise it ends in a random secret. Whoever has it can connect, so treat it as a password.

    Raises:
        MPIError: Of class ``ERR_PORT``, if it can't listen there.
        MPIError: In a simulation, which has only one job.
    """
    hints = hints_of(info, "Open_port: info")
    remote_processes = RemoteProcesses.of(COMM_SELF._live(), "Open_port")
    interface = remote_processes.owner.settings.interface
    address = hints.get("ip_address", "").strip()
    hosts = offered_addresses(interface) if interface and not address else [address or LOOPBACK]
    number = hints.get("ip_port", "0").strip()
    if not number.isdecimal() or int(number) > 0xFFFF:
        raise ArgumentValueError(
            f"Open_port: info has ip_port={number!r}; give 0 to 65535", ErrorClass.INFO_VALUE
        )
    secret = secret_hint(hints, "Open_port")
    try:
        return Port(remote_processes, hosts, int(number), secret).name
    except (OSError, UnicodeError) as error:
        raise MPIError(
            f"Open_port: can't listen on {','.join(hosts)!r}, port {number}: {error}",
            ErrorClass.PORT,
        ) from None


@entry_point
def Close_port(port_name: str) -> None:
    """Close a port of this rank. Any ``Accept`` or ``Connect`` that waits on it fails.

    Communicators that were created through the port are not affected.

    Args:
        port_name: What `Open_port` returned on this rank.

    Raises:
        ValueError: This rank has no open port of that name.
    """
    find_port(RemoteProcesses.of(COMM_SELF._live(), "Close_port"), port_name, "Close_port").close()
