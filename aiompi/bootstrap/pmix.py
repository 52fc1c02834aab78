"""The bootstrap under a launcher that speaks PMIx: Open MPI's, or ``srun --mpi=pmix``.

As under PMI-1, a session begins with one fence, its keys carry its number, and there is no news
of peers.
"""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Callable
from concurrent.futures import Future
from typing import NoReturn

from aiompi.bootstrap.background import in_background
from aiompi.bootstrap.base import SECRET_SIZE, Bootstrap, Notice
from aiompi.bootstrap.ending import (
    ends_in_exception,
    exit_status,
    let_output_arrive,
    status_under_way,
)
from aiompi.bootstrap.environment import Offer
from aiompi.bootstrap.libpmix import WILDCARD, PmixClient
from aiompi.config import Settings
from aiompi.errors import MPIError

HOST_KEY = "aiompi-host"


class Pmix(Bootstrap):
    """A rank that a PMIx server knows."""

    def __init__(self, offer: Offer) -> None:
        self._client = client = PmixClient(Settings.from_environment().libpmix)
        self.job, self.rank = client.namespace, client.rank
        self.size = client.number(WILDCARD, "pmix.job.size")
        neighbours = [int(rank) for rank in client.text(WILDCARD, "pmix.lpeers").split(",")]
        self.local_size = len(neighbours)
        # Slurm tells a rank nothing of where those on other hosts are.
        client.put(HOST_KEY, str(min(neighbours)).encode())
        self._session = self._exit_status = 0
        self._entering = self._inside = self._disowned = False
        self._fence: Future[None] | None = None
        self._secret = b""
        atexit.register(self._at_exit)

    async def enter(self, card: bytes, describe_waits: Callable[[], object]) -> None:
        if self._entering or self._inside:
            raise MPIError(f"rank {self.rank} can't join the job twice at once: leave it first")
        self._entering = True
        try:
            if self._fence is not None:
                # Nobody can step out of a fence, so the others began that session without us.
                await asyncio.wrap_future(self._fence)
            self._session += 1
            self._client.put(self._key("card"), card)
            if self.rank == 0:
                self._client.put(self._key("secret"), os.urandom(SECRET_SIZE))
            self._fence = in_background(self._client.fence)
            await asyncio.wrap_future(self._fence)
            self._fence = None
            self._secret = self._client.get(0, self._key("secret"))
            self._inside = True
        finally:
            self._entering = False

    def secret(self) -> bytes:
        return self._secret

    def card(self, rank: int) -> bytes:
        return self._client.get(rank, self._key("card"))

    def host(self, rank: int) -> int:
        return 0 if self.local_size == self.size else int(self._client.get(rank, HOST_KEY))

    def leave(self, *, clean: bool) -> None:
        self._inside = False
        self._exit_status = 0 if clean else status_under_way()

    def fileno(self) -> None:
        return None

    def poll(self) -> list[Notice]:
        return []

    def abort(self, status: int) -> NoReturn:
        let_output_arrive()
        with contextlib.suppress(MPIError):
            self._client.abort(exit_status(status), f"rank {self.rank} called Abort({status})")
        os._exit(exit_status(status))

    def disown(self) -> None:
        """The library's thread does not survive a fork, so nothing may be called."""
        self._disowned, self._inside = True, False

    def _key(self, name: str) -> str:
        return f"aiompi-{self._session}-{name}"

    def _at_exit(self) -> None:
        if self._disowned:
            return
        with contextlib.suppress(MPIError):
            if status := 1 if ends_in_exception() else self._exit_status:
                let_output_arrive()
                self._client.abort(status, f"rank {self.rank} failed")
            elif self._fence is None or self._fence.done():
                self._client.finalize()
