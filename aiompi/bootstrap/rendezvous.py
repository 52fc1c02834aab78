"""The bootstrap of ranks that were given only their place, an address and a secret.

Rank 0 starts a server there, which then stands in for our launcher. It is a process of its own,
so it answers while rank 0 computes, and outlives a rank 0 that dies. The connections are not
encrypted: a session's secret is derived from the job's, and neither is ever sent.
"""

import contextlib
import hashlib
import hmac
import ipaddress
import json
import os
import re
import socket
import subprocess
import sys
from abc import abstractmethod
from collections.abc import Callable
from typing import NoReturn

import aiompi
from aiompi.bootstrap.addresses import family_of, listen_everywhere
from aiompi.bootstrap.ending import exit_status, flush_output
from aiompi.bootstrap.environment import Offer
from aiompi.bootstrap.meeting import Caller, Venue
from aiompi.bootstrap.pmi import Reply
from aiompi.bootstrap.supervised import Supervised
from aiompi.config import Settings
from aiompi.errors import ArgumentValueError, MPIError

ADDRESS = re.compile(r"(?:\[(?P<enclosed>[^]]+)\]|(?P<name>[\w-]+(?:\.[\w-]+)*\.?)):(?P<port>\d+)")
SHORTEST_SECRET = 16
LOOPBACK = "127.0.0.1"


class Rendezvous(Supervised):
    """A rank that connects when it first enters. A subclass says how to find the `Venue`."""

    finds_deadlocks = False
    _launcher = "the rendezvous server beside rank 0"

    def __init__(self, offer: Offer, name: str) -> None:
        self.job = f"aiompi-{hashlib.sha256(os.fsencode(name)).hexdigest()[:16]}"
        self.settings = Settings.from_environment()
        self._offer = offer
        self._venue: Venue | None = None
        self._server: subprocess.Popen[bytes] | None = None
        self._channels: list[socket.socket] = []
        self._connected = self._left_well = False
        super().__init__(offer)

    @abstractmethod
    async def find_venue(self) -> Venue:
        """Where to meet. Rank 0 first calls `serve`, once."""

    def serve(self, host: str | None, port: int, secret: str) -> Venue:
        """Start the server, on one numeric address or on all. Returns rank 0's own way to it."""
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
                [sys.executable, "-P", "-m", "aiompi.launch.rendezvous", str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                bufsize=0,
                pass_fds=[listener.fileno()],
                env=os.environ | {"PYTHONPATH": paths},
            )
            assert self._server.stdin is not None
            limits = self.settings.join_timeout, self.settings.host_timeout
            self._server.stdin.write(json.dumps([self.size, secret, *limits]).encode() + b"\n")
            return Venue(host or LOOPBACK, listener.getsockname()[1], secret)

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        if not self._connected:
            self._venue = self._venue or await self.find_venue()
            caller = Caller(self._venue, self.rank, self.size, self.settings)
            for channel in ("pmi", "control")[len(self._channels) :]:
                self._channels.append(await caller.open(channel))
            pmi, control = (sock.detach() for sock in self._channels)
            super()._connect(self._offer._replace(pmi_fd=pmi, control_fd=control))
            self._connected = True
        await super().enter(card, describe_waits)

    def secret(self) -> bytes:
        assert self._venue is not None
        return hmac.digest(os.fsencode(self._venue.secret), super().secret(), "sha256")

    def leave(self, *, clean: bool) -> None:
        if self._inside:
            self._left_well = clean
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

    def _connect(self, offer: Offer) -> None:
        """Not yet: that waits for rank 0, so it is for `enter`."""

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
        if ours and self._server is not None and self._left_well:
            with contextlib.suppress(KeyboardInterrupt):
                self._server.wait()


class PlainRendezvous(Rendezvous):
    """A rank whose ``AIOMPI_*`` variables say it all."""

    def __init__(self, offer: Offer) -> None:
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
        self._given = Venue(host, int(match["port"]), settings.secret)
        local_size = offer.size if _is_loopback(host) else 1
        super().__init__(offer._replace(local_size=local_size), settings.rendezvous)

    async def find_venue(self) -> Venue:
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
