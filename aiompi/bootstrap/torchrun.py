"""The bootstrap under ``torchrun``: its store says where the rendezvous is, and no more."""

import asyncio
import datetime
import importlib
import os
from concurrent.futures import Future
from typing import Any

from aiompi.bootstrap.background import in_background
from aiompi.bootstrap.environment import JobEnvironment
from aiompi.bootstrap.rendezvous import (
    LOOPBACK,
    RendezvousAddress,
    RendezvousBootstrap,
    RendezvousClient,
)
from aiompi.errors import ArgumentValueError, MPIError


class TorchrunBootstrap(RendezvousBootstrap):
    """A rank that has the variables of ``torch.distributed``."""

    def __init__(self, offer: JobEnvironment) -> None:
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
        super().__init__(offer, f"{self._master}:{port}/{self._key}")

    async def find_venue(self) -> RendezvousAddress:
        self._search = self._search or in_background(self._ask_store)
        venue = await asyncio.wrap_future(self._search)
        if self.rank == 0 or not self._agent_serves:
            return venue
        # An agent's store outlasts a restart of the workers, and their variables don't name the
        # restart: each agent counts only those that its own workers caused. So the venue is known
        # to be this start's only once its server has admitted us.
        caller = RendezvousClient(venue, self.rank, self.size, self.settings, self._reread_venue)
        self._channels.append(await caller.open("pmi"))
        return caller.venue

    async def _reread_venue(self) -> RendezvousAddress:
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
            # With several tenants, `init_process_group` shares the store that rank 0 may host.
            self._store = self._store or distributed.TCPStore(
                self._master,
                self._port,
                is_master=self.rank == 0 and not self._agent_serves,
                timeout=datetime.timedelta(seconds=self.settings.join_timeout),
                wait_for_workers=False,
                multi_tenant=True,
            )
            return self._exchange_venue()
        except distributed.DistError as error:
            raise MPIError(
                f"rank {self.rank} can't meet rank 0 through torch's store at "
                f"{self._master}:{self._port}: {str(error).splitlines()[0]}"
            ) from None

    def _exchange_venue(self) -> RendezvousAddress:
        one_host = self.local_size == self.size
        if self.rank == 0:
            venue = self.serve(LOOPBACK if one_host else None, 0, os.urandom(16).hex())
            self._store.set(self._key, f"{venue.port} {venue.secret}")
            return venue
        port, secret = self._store.get(self._key).decode().split()
        return RendezvousAddress(LOOPBACK if one_host else self._master, int(port), secret)
