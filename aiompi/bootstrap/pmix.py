"""The bootstrap under a launcher that speaks PMIx: Open MPI's, or ``srun --mpi=pmix``.

The library's thread does not survive a fork, so a process that has disowned it calls nothing.
"""

import asyncio
import atexit
import contextlib
import os
from concurrent.futures import Future
from typing import NoReturn

from aiompi.bootstrap.background import in_background
from aiompi.bootstrap.base import SECRET_SIZE
from aiompi.bootstrap.ending import exit_status, let_output_arrive
from aiompi.bootstrap.environment import Offer
from aiompi.bootstrap.fenced import Fenced
from aiompi.bootstrap.libpmix import WILDCARD, PmixClient
from aiompi.config import Settings
from aiompi.errors import MPIError

HOST_KEY = "aiompi-host"


class Pmix(Fenced):
    """A rank that a PMIx server knows."""

    def __init__(self, offer: Offer) -> None:
        self._client = client = PmixClient(Settings.from_environment().libpmix)
        self.job, self.rank = client.namespace, client.rank
        self.size = client.number(WILDCARD, "pmix.job.size")
        neighbours = [int(rank) for rank in client.text(WILDCARD, "pmix.lpeers").split(",")]
        self.local_size = len(neighbours)
        # Slurm tells a rank nothing of where those on other hosts are.
        client.put(HOST_KEY, str(min(neighbours)).encode())
        self._fence: Future[None] | None = None
        atexit.register(self._at_exit)

    def card(self, rank: int) -> bytes:
        return self._client.get(rank, self._key("card"))

    def host(self, rank: int) -> int:
        return 0 if self.local_size == self.size else int(self._client.get(rank, HOST_KEY))

    def abort(self, status: int) -> NoReturn:
        let_output_arrive()
        with contextlib.suppress(MPIError):
            self._client.abort(exit_status(status), f"rank {self.rank} called Abort({status})")
        os._exit(exit_status(status))

    async def _exchange(self, card: bytes) -> bytes:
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
        return self._client.get(0, self._key("secret"))

    def _key(self, name: str) -> str:
        return f"aiompi-{self._session}-{name}"

    def _at_exit(self) -> None:
        if self._disowned:
            return
        with contextlib.suppress(MPIError):
            if status := self._status_at_exit():
                let_output_arrive()
                self._client.abort(status, f"rank {self.rank} failed")
            elif self._fence is None or self._fence.done():
                self._client.finalize()
