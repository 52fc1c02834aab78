"""The bootstraps of jobs without PMI or PMIx: those started by hand, or by ``torchrun``.

Rank 0 starts a rendezvous server, which does the work of our launcher. It is a process of its own,
so it answers while rank 0 computes, and outlives a rank 0 that dies. A session's secret is
derived from the job's, and neither is ever sent.
"""

import asyncio
import contextlib
import datetime
import hashlib
import hmac
import importlib
import ipaddress
import itertools
import json
import logging
import os
import re
import signal
import socket
import subprocess
import sys
import threading
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, NoReturn

import aiompi
from aiompi._util.framing import MessageDecoder
from aiompi._util.handshake import (
    ClientHandshake,
    HandshakeError,
    HandshakeSocket,
    HandshakeVersionError,
    TlsSettingError,
    tls_policy,
)
from aiompi._util.sockets import expect_answers, family_of, listen_everywhere, name_address
from aiompi.bootstrap.base import in_background
from aiompi.bootstrap.environment import JobEnvironment
from aiompi.bootstrap.exit import exit_status, flush_output
from aiompi.bootstrap.launcher import LauncherBootstrap
from aiompi.bootstrap.pmi import PmiConnectionError, Reply
from aiompi.bootstrap.rendezvous_protocol import CHANNELS, RANK_TAKEN, handshake_protocol
from aiompi.config import Settings
from aiompi.errors import ArgumentValueError, MPIError

log = logging.getLogger("aiompi")

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
GREETING_TIME = 5.0
FIRST_WARNING, WARNING_INTERVAL = 10, 60
"""In seconds of waiting for the other ranks. Between these, a change is logged as INFO."""
WAIT_AFTER_SIGNAL = 2.0
"""How long a rank 0 that was told to stop waits at exit for the other ranks."""


class RendezvousAddress(NamedTuple):
    """Where a job's rendezvous server listens, and the secret that it asks for."""

    host: str
    port: int
    secret: str


class RendezvousClient:
    """Opens the channels of one rank.

    With ``reread``, ``server`` may be left from an earlier start of the job. Then a refusal is not
    final, and ``reread`` gives the address for each further try.
    """

    def __init__(
        self,
        server: RendezvousAddress,
        rank: int,
        size: int,
        settings: Settings,
        reread: Callable[[], Awaitable[RendezvousAddress]] | None = None,
    ) -> None:
        self.server = server
        self._reread = reread
        self._rank, self._size = rank, size
        self._settings = settings
        self._tried: dict[str, str] = {}

    @property
    def _where(self) -> str:
        return name_address(self.server[:2])

    async def open(self, channel: str) -> socket.socket:
        """A connection that the server has admitted, or `MPIError` within the join timeout."""
        pause, limit = FIRST_PAUSE, self._settings.join_timeout
        try:
            async with asyncio.timeout(limit):
                while (sock := await self._try_all(channel)) is None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LONGEST_PAUSE)
                    if self._reread:
                        self.server = await self._reread()
        except TimeoutError:
            tried = ", ".join(f"{where} ({why})" for where, why in self._tried.items())
            raise MPIError(
                f"rank {self._rank} found no rendezvous at {self._where} in {limit:g} s "
                f"(AIOMPI_JOIN_TIMEOUT); tried {tried}. Is rank 0 running there?"
            ) from None
        return sock

    async def _try_all(self, channel: str) -> socket.socket | None:
        loop = asyncio.get_running_loop()
        self._tried.setdefault(self._where, "no answer")
        try:
            found = await loop.getaddrinfo(*self.server[:2], type=socket.SOCK_STREAM)
        except OSError as error:  # a container's name appears only once it runs
            self._tried[self._where] = str(error.strerror)
            return None
        for family, _, _, _, address in found:
            self._tried.setdefault(where := name_address(address), "no answer")
            try:
                return await self._call(family, address, channel)
            except TimeoutError:
                self._tried[where] = "no answer"
            except OSError as error:
                self._tried[where] = os.strerror(error.errno) if error.errno else str(error)
        return None

    async def _call(self, family: int, address: Any, channel: str) -> socket.socket:
        pending = HandshakeSocket(sock := socket.socket(family))
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            expect_answers(sock, self._settings.host_timeout)
            await asyncio.get_running_loop().sock_connect(sock, address)
            await self._prove(pending, channel)
        except BaseException:
            pending.sock.close()
            raise
        return pending.sock

    async def _prove(self, pending: HandshakeSocket, channel: str) -> None:
        identity = (self._rank, self._size, _this_host(), CHANNELS.index(channel))
        secret = os.fsencode(self.server.secret)
        policy = tls_policy(self._settings.tls, pending.sock)
        client = ClientHandshake(handshake_protocol(), secret, identity, policy=policy)
        try:
            # By now a stale address may belong to a server that never speaks first.
            async with asyncio.timeout(GREETING_TIME if self._reread else None):
                greeting = await pending.run(pending.read_greeting(client), policy)
            verdict = await pending.run(pending.prove(client, greeting), policy)
        except (HandshakeVersionError, TlsSettingError) as error:
            raise self._failure(str(error)) from None
        except HandshakeError as error:
            raise self._refusal(str(error)) from None
        if verdict == RANK_TAKEN:
            raise self._refusal(f"another process has joined as rank {self._rank}")
        if verdict != self._size:
            raise self._refusal(f"it counts {self._size} ranks, and rank 0 counts {verdict}")

    def _refusal(self, reason: str) -> Exception:
        return ConnectionRefusedError(reason) if self._reread else self._failure(reason)

    def _failure(self, reason: str) -> MPIError:
        return MPIError(f"rank {self._rank} can't join the job at {self._where}: {reason}")


def _this_host() -> bytes:
    """What ranks have in common if they can share memory."""
    with open("/proc/sys/kernel/random/boot_id", "rb") as file:
        return hashlib.sha256(file.read() + b"%d" % os.stat("/proc/self/ns/net").st_ino).digest()


ADDRESS = re.compile(r"(?:\[(?P<enclosed>[^]]+)\]|(?P<name>[\w-]+(?:\.[\w-]+)*\.?)):(?P<port>\d+)")
SHORTEST_SECRET = 16
LOOPBACK = "127.0.0.1"
SERVER_MODULE = "aiompi.launch.rendezvous_server"


class RendezvousBootstrap(LauncherBootstrap):
    """A rank that connects when it first enters. A subclass finds the `RendezvousAddress`."""

    finds_deadlocks = False
    _launcher = "the rendezvous server beside rank 0"
    _has_fixed_address = False
    """Whether a rank 0 that starts again listens where the last one did."""

    def __init__(self, job_env: JobEnvironment, name: str) -> None:
        if job_env.size >= 1 << 32:
            raise ArgumentValueError(f"a job of {job_env.size} ranks: expected fewer than 2**32")
        self.job = f"aiompi-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
        self.settings = Settings.from_environment()
        self._job_env = job_env
        self._address: RendezvousAddress | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._channels: list[socket.socket] = []
        self._connected = self._left_cleanly = self._interrupted = False
        self._read_early = b""
        """What the control channel brought before the first session, for `poll` to see too."""
        super().__init__(job_env)

    @abstractmethod
    async def find_server(self) -> RendezvousAddress:
        """The server's address. Rank 0 first calls `serve`, once."""

    def serve(self, host: str | None, port: int, secret: str) -> RendezvousAddress:
        """Start the server, on one numeric address or on all. Returns the address for rank 0."""
        try:
            if host is None:
                listener = listen_everywhere(port)
            else:
                listener = socket.create_server((host, port), family=family_of(host))
        except OSError as error:
            reason = os.strerror(error.errno or 0)
            raise MPIError(f"rank 0 can't listen on port {port}: {reason}") from None
        home = os.path.dirname(os.path.dirname(aiompi.__file__))
        paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), home]))
        with listener:
            self._server = subprocess.Popen(
                [sys.executable, "-P", "-m", SERVER_MODULE, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[listener.fileno()],
                env=os.environ | {"PYTHONPATH": paths},
            )
            assert self._server.stdin is not None
            settings = self.settings.join_timeout, self.settings.host_timeout, self.settings.tls
            self._server.stdin.write(json.dumps([self.size, secret, *settings]).encode() + b"\n")
            return RendezvousAddress(host or LOOPBACK, listener.getsockname()[1], secret)

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        logger = None if self._session else asyncio.ensure_future(self._log_wait())
        try:
            async with _ended_by_sigterm(f"rank {self.rank} can't join the job"):
                while not await self._try_to_enter(card, describe_waits):
                    log.warning("rank 0 ended before the job had formed; waiting for the next one")
        finally:
            if logger is not None:
                logger.cancel()

    async def _try_to_enter(self, card: bytes, describe_waits: Callable[[], object]) -> bool:
        """False if the server ended while the job formed, and another may take its place."""
        try:
            await self._open_channels()
            await super().enter(card, describe_waits)
        except PmiConnectionError:
            if self._session or self.rank == 0 or not self._has_fixed_address:
                raise
            for sock in self._channels:
                sock.close()
            self._connected, self._channels, self._read_early = False, [], b""
            return False
        return True

    async def _log_wait(self) -> None:
        logged = ""
        for seconds in itertools.count(1):
            await asyncio.sleep(1)
            absent = self._absent_ranks()
            if seconds % WARNING_INTERVAL == FIRST_WARNING:
                limit = f"at most {self.settings.join_timeout:g} s (AIOMPI_JOIN_TIMEOUT)"
                log.warning("rank %d waits for %s to join the job, %s", self.rank, absent, limit)
            elif absent != logged:
                log.info("rank %d waits for %s to join the job", self.rank, absent)
            logged = absent

    def _absent_ranks(self) -> str:
        if not self._connected:
            return "rank 0" if self.rank else "the other ranks"
        with contextlib.suppress(MPIError):  # the barrier finds that too
            self._read_early += super()._receive()
        reports = [each for each in MessageDecoder().feed(self._read_early) if "ranks" in each]
        return reports[-1]["ranks"] if reports else "the other ranks"

    def _receive(self) -> bytes:
        data, self._read_early = self._read_early, b""
        return data or super()._receive()

    async def _open_channels(self) -> None:
        if not self._connected:
            self._address = self._address or await self.find_server()
            client = RendezvousClient(self._address, self.rank, self.size, self.settings)
            for channel in CHANNELS[len(self._channels) :]:
                self._channels.append(await client.open(channel))
            super()._connect(self._job_env)
            self._connected = True

    def _pmi_socket(self, job_env: JobEnvironment) -> socket.socket:
        return self._channels[CHANNELS.index("pmi")]

    def _control_socket(self, job_env: JobEnvironment) -> socket.socket:
        return self._channels[CHANNELS.index("control")]

    def secret(self) -> bytes:
        assert self._address is not None
        return hmac.digest(os.fsencode(self._address.secret), super().secret(), "sha256")

    def leave(self, *, clean: bool) -> None:
        if self._inside:
            self._left_cleanly = clean
            stops = asyncio.CancelledError, KeyboardInterrupt
            self._interrupted = isinstance(sys.exception(), stops)
        super().leave(clean=clean)

    def abort(self, status: int) -> NoReturn:
        if self._connected:
            super().abort(status)
        flush_output()
        os._exit(exit_status(status))

    def disown(self) -> None:
        self._disowned = True
        if self._connected:
            super().disown()
        for sock in self._channels:
            sock.close()
        if self._server is not None and self._server.stdin is not None:
            self._server.stdin.close()

    def _connect(self, job_env: JobEnvironment) -> None:
        """Do nothing: connecting waits for rank 0, so `enter` does it."""

    def _barrier_error(self, reply: Reply) -> MPIError:
        if "absent" not in reply:
            return super()._barrier_error(reply)
        names = ", ".join(f"rank {rank}" for rank in reply["absent"].split(","))
        return MPIError(
            f"rank {self.rank} can't join the job: {names} did not reach the rendezvous in time "
            "(AIOMPI_JOIN_TIMEOUT)"
        )

    def _at_exit(self) -> None:
        ours = not self._disowned
        super()._at_exit()
        # A container ends with its first process, and the other ranks may still need the server.
        if ours and self._server is not None and self._left_cleanly:
            with contextlib.suppress(KeyboardInterrupt, subprocess.TimeoutExpired):
                if _outlives_sigterm():
                    signal.signal(signal.SIGTERM, signal.default_int_handler)
                self._server.wait(WAIT_AFTER_SIGNAL if self._interrupted else None)


def _outlives_sigterm() -> bool:
    """Whether a handler takes SIGTERM, or the kernel drops it for a container's first process."""
    handler = signal.getsignal(signal.SIGTERM)
    survives = callable(handler) or (handler == signal.SIG_DFL and os.getpid() == 1)
    return survives and threading.current_thread() is threading.main_thread()


@contextlib.asynccontextmanager
async def _ended_by_sigterm(failure: str) -> AsyncIterator[None]:
    """Raise `MPIError` on SIGTERM. The program's own handler runs too.

    A server such as uvicorn only notes the signal, and acts on it once its start-up has ended.
    """
    loop, previous, waiting = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM), True

    def on_sigterm(number: int, frame: Any) -> None:
        if callable(previous):
            previous(number, frame)
        if waiting:
            loop.call_soon_threadsafe(end_wait)

    def end_wait() -> None:
        if waiting and not limit.expired():
            limit.reschedule(0)

    try:
        async with asyncio.timeout(None) as limit:
            if _outlives_sigterm():
                signal.signal(signal.SIGTERM, on_sigterm)
            yield
    except TimeoutError:
        raise MPIError(f"{failure}: it got SIGTERM while it waited for the other ranks") from None
    finally:
        waiting = False
        if signal.getsignal(signal.SIGTERM) is on_sigterm:
            signal.signal(signal.SIGTERM, previous)


class EnvironmentBootstrap(RendezvousBootstrap):
    """A rank whose ``AIOMPI_*`` variables give its rank, the size, the address and the secret."""

    _has_fixed_address = True

    def __init__(self, job_env: JobEnvironment) -> None:
        settings = Settings.from_environment()
        match = ADDRESS.fullmatch(settings.rendezvous)
        if match is None or not 0 < int(match["port"]) < 65536:
            raise ArgumentValueError(
                f"AIOMPI_RENDEZVOUS={settings.rendezvous!r}: expected rank 0's host and a port, "
                "such as node0:29400 or [fd00::1]:29400"
            )
        if len(settings.secret) < SHORTEST_SECRET:
            raise ArgumentValueError(
                f"AIOMPI_SECRET is too short: expected {SHORTEST_SECRET} characters or more, "
                "such as those of `openssl rand -hex 16`"
            )
        host = match["enclosed"] or match["name"]
        host = LOOPBACK if host == "localhost" else host
        self._given = RendezvousAddress(host, int(match["port"]), settings.secret)
        local_size = job_env.size if _is_loopback(host) else 1
        super().__init__(job_env._replace(local_size=local_size), settings.rendezvous)

    async def find_server(self) -> RendezvousAddress:
        host, port, secret = self._given
        if self.rank != 0:
            return self._given
        # Here, the name that others use may stand for 127.0.1.1, or for a proxy.
        return self.serve(host if _is_loopback(host) else None, port, secret)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class TorchrunBootstrap(RendezvousBootstrap):
    """A rank under ``torchrun``. Torch's store is used only to find the rendezvous server."""

    def __init__(self, job_env: JobEnvironment) -> None:
        self._master, port = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
        if not (self._master and port.isdecimal()):
            raise ArgumentValueError(
                f"MASTER_ADDR={self._master!r}, MASTER_PORT={port!r}: expected a host and a port"
            )
        self._port = int(port)
        self._key = f"aiompi/{os.environ.get('TORCHELASTIC_RUN_ID', '')}"
        self._agent_serves = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        self._store: Any = None
        self._search: Future[RendezvousAddress] | None = None
        super().__init__(job_env, f"{self._master}:{port}/{self._key}")

    async def find_server(self) -> RendezvousAddress:
        self._search = self._search or in_background(self._ask_store)
        server = await asyncio.wrap_future(self._search)
        if self.rank == 0 or not self._agent_serves:
            return server
        # An agent's store outlasts a restart of the workers, and their variables don't name the
        # restart: each agent counts only those that its own workers caused. So the address is known
        # to be this start's only once its server has admitted us.
        client = RendezvousClient(server, self.rank, self.size, self.settings, self._reread_server)
        self._channels.append(await client.open("pmi"))
        return client.server

    async def _reread_server(self) -> RendezvousAddress:
        return await asyncio.wrap_future(in_background(self._ask_store))

    def _ask_store(self) -> RendezvousAddress:
        try:
            distributed = importlib.import_module("torch.distributed")
        except ImportError as error:
            raise MPIError(
                f"WORLD_SIZE={self.size} shows that this process is one of several, but they meet "
                f"through torch, which can't be imported ({error}): install it, or set "
                "AIOMPI_RANK, AIOMPI_SIZE, AIOMPI_RENDEZVOUS and AIOMPI_SECRET"
            ) from None
        try:
            # With ``multi_tenant``, `init_process_group` shares the store that rank 0 may host.
            self._store = self._store or distributed.TCPStore(
                self._master,
                self._port,
                is_master=self.rank == 0 and not self._agent_serves,
                timeout=datetime.timedelta(seconds=self.settings.join_timeout),
                wait_for_workers=False,
                multi_tenant=True,
            )
            return self._exchange_address()
        except distributed.DistError as error:
            raise MPIError(
                f"rank {self.rank} can't meet rank 0 through torch's store at "
                f"{self._master}:{self._port}: {str(error).splitlines()[0]}"
            ) from None

    def _exchange_address(self) -> RendezvousAddress:
        one_host = self.local_size == self.size
        if self.rank == 0:
            server = self.serve(LOOPBACK if one_host else None, 0, os.urandom(16).hex())
            self._store.set(self._key, f"{server.port} {server.secret}")
            return server
        port, secret = self._store.get(self._key).decode().split()
        return RendezvousAddress(LOOPBACK if one_host else self._master, int(port), secret)
