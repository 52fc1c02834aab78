"""A rank's way to the rendezvous server, which may not be listening yet."""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import aiompi
from aiompi.bootstrap.addresses import name_address
from aiompi.bootstrap.admission import LONGEST_LINE, is_proven, proof, read_step
from aiompi.bootstrap.keepalive import expect_answers
from aiompi.bootstrap.wire import encode_control
from aiompi.config import Settings
from aiompi.errors import MPIError

FIRST_PAUSE, LONGEST_PAUSE = 0.02, 1.0
HELLO_TIME = 5.0


class Venue(NamedTuple):
    """Where a job's ranks meet, and what admits them."""

    host: str
    port: int
    secret: str


class Caller:
    """Opens the channels of one rank.

    With ``reread``, ``venue`` may be left from an earlier start of the job. Then a refusal is not
    final, and ``reread`` gives the venue for each further try.
    """

    def __init__(
        self,
        venue: Venue,
        rank: int,
        size: int,
        settings: Settings,
        reread: Callable[[], Awaitable[Venue]] | None = None,
    ) -> None:
        self.venue = venue
        self._reread = reread
        self._rank, self._size = rank, size
        self._settings = settings
        self._tried: dict[str, str] = {}

    @property
    def _where(self) -> str:
        return name_address(self.venue[:2])

    async def open(self, channel: str) -> socket.socket:
        """A connection that the server has admitted, or `MPIError` within the join timeout."""
        pause, limit = FIRST_PAUSE, self._settings.join_timeout
        try:
            async with asyncio.timeout(limit):
                while (sock := await self._try_all(channel)) is None:
                    await asyncio.sleep(pause)
                    pause = min(2 * pause, LONGEST_PAUSE)
                    if self._reread:
                        self.venue = await self._reread()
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
            found = await loop.getaddrinfo(*self.venue[:2], type=socket.SOCK_STREAM)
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
        sock = socket.socket(family)
        try:
            sock.setblocking(False)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            expect_answers(sock, self._settings.host_timeout)
            await asyncio.get_running_loop().sock_connect(sock, address)
            await self._prove(sock, channel)
        except BaseException:
            sock.close()
            raise
        return sock

    async def _prove(self, sock: socket.socket, channel: str) -> None:
        # By now a stale venue's port may belong to a server that never speaks first.
        async with asyncio.timeout(HELLO_TIME if self._reread else None):
            hello, secret = await _read_step(sock), self.venue.secret
        if hello.get("kind") != "hello":
            raise self._refusal("what listens there is not aiompi; choose another port")
        if hello.get("version") != aiompi.__version__:
            raise self._failure(
                f"rank 0 has aiompi {hello.get('version')}, and this rank has "
                f"{aiompi.__version__}; install the same version everywhere"
            )
        nonce = str(hello.get("nonce"))
        claim = {
            "nonce": os.urandom(16).hex(),
            "rank": self._rank,
            "size": self._size,
            "host": _this_host(),
            "channel": channel,
        }
        line = encode_control("claim", proof=proof(secret, "claim", nonce, claim), **claim)
        await asyncio.get_running_loop().sock_sendall(sock, line)
        verdict = await _read_step(sock)
        if verdict.get("kind") == "refused":
            raise self._refusal(str(verdict.get("reason")))
        if not is_proven(verdict, proof(secret, "welcome", nonce, claim)):
            raise self._refusal("what listens there did not prove AIOMPI_SECRET")

    def _refusal(self, reason: str) -> Exception:
        return ConnectionRefusedError(reason) if self._reread else self._failure(reason)

    def _failure(self, reason: str) -> MPIError:
        return MPIError(f"rank {self._rank} can't join the job at {self._where}: {reason}")


async def _read_step(sock: socket.socket) -> dict[str, Any]:
    line = b""
    while not line.endswith(b"\n") and len(line) < LONGEST_LINE:
        # A byte at a time, since what follows the line is not ours to read.
        if not (byte := await asyncio.get_running_loop().sock_recv(sock, 1)):
            raise ConnectionResetError(errno.ECONNRESET, "it hung up")
        line += byte
    return read_step(line)


def _this_host() -> str:
    """What ranks have in common if they can share memory."""
    with open("/proc/sys/kernel/random/boot_id", encoding="ascii") as file:
        return f"{file.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"
