"""Ports: listening sockets whose names carry a secret, and the way to call one."""

import asyncio
import contextlib
import logging
import os
import re
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

from aiompi._util.sockets import allow_backlog, expect_answers, listen_everywhere, name_address
from aiompi.comm.communicator import COMM_SELF
from aiompi.comm.info import INFO_NULL, Info, hints_of
from aiompi.dynamic.port_connection import PortConnection, PortConnectionError
from aiompi.dynamic.remote_processes import RemoteProcesses
from aiompi.dynamic.setup import text
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError
from aiompi.transports import interfaces

log = logging.getLogger("aiompi")

HOST = r"(?:\[[\w.:%-]+\]|[\w.-]+)"
NAME = re.compile(rf"aiompi://({HOST}(?:,{HOST})*):(\d{{1,5}})/([0-9a-f]{{32}})", re.ASCII)
LOOPBACK = "127.0.0.1"
MOST_UNPROVEN = 64
"""Past this many callers that have yet to prove the secret, the oldest is dropped."""
OUT_OF_DESCRIPTORS_PAUSE = 0.1
HEAD_START = 0.25
"""For this long an ``Accept`` waits for the oldest caller alone, and then for any."""


def shown(port_name: str) -> str:
    """A port's name without its secret, for messages."""
    return re.sub(r"/[0-9a-f]{8,}", "/...", port_name.strip())[:120]


class Port:
    """Callers prove themselves as they come, and then wait in turn for an ``Accept``."""

    def __init__(
        self, guests: RemoteProcesses, hosts: Sequence[str] = (LOOPBACK,), number: int = 0
    ) -> None:
        self.listener, hosts = _listen_on(hosts, number)
        self.listener.listen(socket.SOMAXCONN)
        self.listener.setblocking(False)
        _notice_lost_host(self.listener, guests.owner.settings.host_timeout)
        self.secret = os.urandom(16)
        where = ",".join(f"[{host}]" if ":" in host else host for host in hosts)
        self.name = f"aiompi://{where}:{self.listener.getsockname()[1]}/{self.secret.hex()}"
        self.unproven: dict[asyncio.Task[None], None] = {}
        self.waiting: dict[PortConnection, asyncio.Task[Any] | None] = {}
        """Oldest first. A caller that has been made an offer has a task that reads its answer."""
        self.closed = False
        self.resources = guests.resources
        self.resources[self.name] = self
        self.loop = asyncio.get_running_loop()
        self.changed, self.choosing = asyncio.Event(), asyncio.Lock()
        self._listen()

    def _listen(self) -> None:
        if not self.closed:
            self.loop.add_reader(self.listener.fileno(), self._on_caller)

    def _on_caller(self) -> None:
        try:
            sock, _ = self.listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:
            log.warning("the port %s can't take a caller: %s", shown(self.name), error)
            self.loop.remove_reader(self.listener.fileno())
            self.loop.call_later(OUT_OF_DESCRIPTORS_PAUSE, self._listen)
            return
        if len(self.unproven) >= MOST_UNPROVEN:
            oldest = next(iter(self.unproven))
            del self.unproven[oldest]
            oldest.cancel()
        task = self.loop.create_task(self._challenge(sock), name="aiompi port")
        self.unproven[task] = None
        task.add_done_callback(partial(self._on_challenged, sock))

    def _on_challenged(self, sock: socket.socket, task: "asyncio.Task[None]") -> None:
        self.unproven.pop(task, None)
        if task.cancelled():
            sock.close()  # it may never have run
        elif task.exception() is not None:
            log.debug("the port %s dropped a caller: %s", shown(self.name), task.exception())

    async def _challenge(self, sock: socket.socket) -> None:
        line = PortConnection(*await asyncio.open_connection(sock=sock))
        try:
            await line.challenge(self.secret)
        except BaseException:
            line.close()
            raise
        for dead in [each for each in self.waiting if each.is_dead()]:
            self._hang_up(dead)
        self.waiting[line] = None
        self.changed.set()

    def _hang_up(self, line: PortConnection) -> None:
        answer = self.waiting.pop(line)
        line.close()
        if answer is not None and not self.loop.is_closed():
            answer.cancel()

    async def next_caller(self, offer: Any) -> tuple[PortConnection, Any]:
        """Send ``offer`` to the callers, and give the first that answers, with its answer.

        The others go on waiting, so one whose loop is blocked holds up nobody. Cancelling this
        loses no caller.
        """
        if self.loop is not asyncio.get_running_loop():  # the rank has moved to another
            self._stop_serving()
            self.loop = asyncio.get_running_loop()
            self.changed, self.choosing = asyncio.Event(), asyncio.Lock()
            self._listen()
        async with self.choosing:
            asked: set[PortConnection] = set()
            ask_all_at: float | None = self.loop.time() + HEAD_START
            while (found := self._take_answer(asked)) is None:
                if self.closed:
                    raise PortConnectionError("the port was closed")
                asked &= self.waiting.keys()
                for line, answer in list(self.waiting.items()):
                    if answer is None and (not asked or ask_all_at is None):
                        if ask_all_at is not None:
                            ask_all_at = self.loop.time() + HEAD_START
                        asked.add(line)
                        self._ask(line, offer)
                self.changed.clear()
                try:
                    async with asyncio.timeout_at(ask_all_at if asked else None):
                        await self.changed.wait()
                except TimeoutError:
                    ask_all_at = None
            return found

    def _ask(self, line: PortConnection, offer: Any) -> None:
        def on_answer(answer: "asyncio.Task[Any]") -> None:
            if (answer.cancelled() or answer.exception()) and line in self.waiting:
                self._hang_up(line)
            self.changed.set()

        line.send(offer)
        answer = self.waiting[line] = self.loop.create_task(line.receive(), name="aiompi port")
        answer.add_done_callback(on_answer)

    def _take_answer(self, asked: set[PortConnection]) -> tuple[PortConnection, Any] | None:
        """The oldest of ``asked`` that has answered. Answers to an earlier offer are dropped."""
        for line, answer in self.waiting.items():
            if answer is not None and answer.done():
                if answer.cancelled() or answer.exception():
                    continue  # its callback is about to hang up
                if line in asked:
                    del self.waiting[line]
                    return line, answer.result()
                self.waiting[line] = None
        return None

    def _stop_serving(self) -> None:
        if not self.loop.is_closed():
            self.loop.remove_reader(self.listener.fileno())
            for task in self.unproven:
                task.cancel()
            self.changed.set()
        for line in list(self.waiting):
            self._hang_up(line)

    def delays_leave(self) -> bool:
        """Never."""
        return False

    def close(self) -> None:
        """Stop listening, and hang up on the callers that wait."""
        if not self.closed:
            self.closed = True
            del self.resources[self.name]
            self._stop_serving()
            self.listener.close()

    def close_in_child(self) -> None:
        """Close a forked child's copy of the listener."""
        self.closed = True
        self.listener.close()


def own_port(guests: RemoteProcesses, port_name: Any, call: str) -> Port:
    """The open port of this rank that has this name."""
    port = guests.resources.get(text(port_name, f"{call}: port_name", ErrorClass.PORT).strip())
    if not isinstance(port, Port):
        raise ArgumentValueError(
            f"{call}: {shown(port_name)!r} is no open port of this rank; give a name that "
            "Open_port returned here",
            ErrorClass.PORT,
        )
    return port


def parse(port_name: Any, call: str) -> tuple[list[str], int, bytes]:
    """The addresses, the number and the secret in a port's name."""
    match = NAME.fullmatch(text(port_name, f"{call}: port_name", ErrorClass.PORT).strip())
    if match is None or int(match[2]) > 0xFFFF:
        raise ArgumentValueError(
            f"{call}: {shown(port_name)!r} is no port name; give all of what Open_port or "
            "Lookup_name returned",
            ErrorClass.PORT,
        )
    hosts = [host.strip("[]") for host in match[1].split(",")]
    return hosts, int(match[2]), bytes.fromhex(match[3])


async def dial(hosts: list[str], number: int, secret: bytes, timeout: float) -> PortConnection:
    """A line to a port, once both ends have proved its secret. All addresses are tried at once."""
    with contextlib.suppress(ValueError):  # a host's name, which the user has put in
        hosts = interfaces.worth_trying(hosts, interfaces.own_addresses()) or hosts
    opened: list[PortConnection] = []
    failures: dict[str, Exception] = {}

    async def call(host: str) -> None:
        try:
            async with asyncio.timeout(timeout):
                opened.append(PortConnection(*await asyncio.open_connection(host, number)))
        except (OSError, UnicodeError) as error:
            failures[name_address((host, number))] = error

    calls = {asyncio.ensure_future(call(host)) for host in hosts}
    try:
        while calls and not opened:
            _, calls = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
        if not opened:
            raise PortConnectionError(_why_unreached(failures))
        for task in calls:
            task.cancel()
        _notice_lost_host(opened[0].writer.get_extra_info("socket"), timeout)
        await opened[0].answer(secret)
        return opened.pop(0)
    finally:
        for task in calls:
            task.cancel()
        for line in opened:
            line.close()


def _why_unreached(failures: dict[str, Exception]) -> str:
    if any(isinstance(error, ConnectionRefusedError) for error in failures.values()):
        return "nothing listens there: the port was closed, or its job ended"
    tried = (f"{where} ({str(error) or 'no answer'})" for where, error in failures.items())
    return f"it can't be reached; tried {', '.join(tried)}"


def _notice_lost_host(sock: socket.socket, timeout: float) -> None:
    with contextlib.suppress(OSError):  # it has closed already, and the next read says so
        expect_answers(sock, timeout)
        allow_backlog(sock)


def _addresses(interface: Sequence[str]) -> list[str]:
    chosen = interfaces.choose(interface, interfaces.own_addresses())
    return list(dict.fromkeys(str(each.value.ip) for each in chosen))


def _listen_on(hosts: Sequence[str], number: int) -> tuple[socket.socket, Sequence[str]]:
    """A listener, and the addresses by which others can call it."""
    if len(hosts) > 1:
        return listen_everywhere(number), hosts
    family, _, _, _, where = socket.getaddrinfo(hosts[0], number, type=socket.SOCK_STREAM)[0]
    host = str(where[0])
    hosts = _addresses([f"{host}/0"]) if host in ("0.0.0.0", "::") else [host]
    return socket.create_server(where, family=family), hosts


def Open_port(info: Info = INFO_NULL) -> str:
    """Open a port for `Intracomm.Accept`, and return its name. Whoever has the name can connect.

    It listens where the job does: on loopback, unless the job has several hosts or
    ``AIOMPI_INTERFACE`` is set. ``info`` may have an ``ip_address`` and an ``ip_port``. The port
    closes when the rank leaves.
    """
    hints = hints_of(info, "Open_port: info")
    guests = RemoteProcesses.of(COMM_SELF._live(), "Open_port")
    interface = guests.owner.settings.interface
    address = hints.get("ip_address", "").strip()
    hosts = _addresses(interface) if interface and not address else [address or LOOPBACK]
    number = hints.get("ip_port", "0").strip()
    if not number.isdecimal() or int(number) > 0xFFFF:
        raise ArgumentValueError(
            f"Open_port: info has ip_port={number!r}; give 0 to 65535", ErrorClass.INFO_VALUE
        )
    try:
        return Port(guests, hosts, int(number)).name
    except (OSError, UnicodeError) as error:
        raise MPIError(
            f"Open_port: can't listen on {','.join(hosts)!r}, port {number}: {error}",
            ErrorClass.PORT,
        ) from None


def Close_port(port_name: str) -> None:
    """Close a port of this rank. Any ``Accept`` or ``Connect`` that waits on it fails."""
    own_port(RemoteProcesses.of(COMM_SELF._live(), "Close_port"), port_name, "Close_port").close()
