"""Workloads in which one of two ranks accesses the other's allocated window."""

from abc import abstractmethod

import numpy as np

import aiompi as MPI

from .base import ITEM_SIZE, Array, Workload, blank, check_equal, check_ramp, erase, ramp


class OneSided(Workload):
    """Each operation is followed by a ``Flush``, while the target waits in a barrier."""

    origin = 1
    win: MPI.Win
    memory: Array

    @abstractmethod
    async def access(self, rounds: int) -> None:
        """The origin's part."""

    def prepare(self) -> None:
        """Fill this rank's new window."""
        self.memory[:] = ramp(self.size, first=self.comm.rank)

    async def run(self, rounds: int) -> None:
        if self.comm.rank == self.origin:
            await self.access(rounds)
        await self.comm.Barrier()

    async def take_turn(self, rounds: int) -> float:
        self.win = await MPI.Win.Allocate(self.size, ITEM_SIZE, comm=self.comm)
        self.memory = np.frombuffer(self.win.tomemory(), np.float64)
        self.prepare()
        await self.comm.Barrier()
        await self.win.Lock_all()
        seconds = await super().take_turn(rounds)
        await self.win.Unlock_all()
        await self.win.Free()
        return seconds


class Put(OneSided):
    """``Put`` from rank 0 to rank 1."""

    origin = 0

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.outgoing = ramp(size, first=7)

    async def access(self, rounds: int) -> None:
        win, outgoing = self.win, self.outgoing
        for _ in range(rounds):
            await win.Put(outgoing, 1)
            await win.Flush(1)

    def forget(self) -> None:
        erase(self.memory)

    async def check(self) -> None:
        if self.comm.rank == 1:
            check_ramp(self.memory, self.size, first=7)


class Get(OneSided):
    """``Get`` by rank 1 from rank 0."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.incoming = blank(size)

    async def access(self, rounds: int) -> None:
        win, incoming = self.win, self.incoming
        for _ in range(rounds):
            await win.Get(incoming, 0)
            await win.Flush(0)

    def forget(self) -> None:
        erase(self.incoming)

    async def check(self) -> None:
        if self.comm.rank == 1:
            check_ramp(self.incoming, self.size, first=0)


class FetchAndOp(OneSided):
    """``Fetch_and_op``: rank 1 draws tickets from an integer on rank 0."""

    def prepare(self) -> None:
        self.memory[:] = 0
        self.ticket = np.empty(1, np.int64)
        self.drawn = 0

    async def access(self, rounds: int) -> None:
        win, one, ticket, add = self.win, np.ones(1, np.int64), self.ticket, MPI.SUM
        for _ in range(rounds):
            await win.Fetch_and_op(one, ticket, 0, 0, add)
            await win.Flush(0)
        self.drawn += rounds

    def forget(self) -> None:
        self.ticket[0] = -1

    async def check(self) -> None:
        if self.comm.rank == 1:
            check_equal(int(self.ticket[0]), self.drawn - 1)
