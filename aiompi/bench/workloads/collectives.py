"""Workloads in which every rank takes part."""

import time

import aiompi as MPI

from .base import Workload, WrongDataError, blank, check_equal, check_ramp, erase, ramp


def sum_to(count: int) -> int:
    """1 + 2 + ... + `count`: what the ranks' contributions of ``rank + 1`` add up to."""
    return count * (count + 1) // 2


class Barrier(Workload):
    """``Barrier``, back to back."""

    async def run(self, rounds: int) -> None:
        comm = self.comm
        for _ in range(rounds):
            await comm.Barrier()

    def forget(self) -> None:
        """A barrier delivers no data."""

    async def check(self) -> None:
        """Make one rank late for one more barrier; no rank may leave before that one enters."""
        if self.comm.rank == self.comm.size - 1:
            time.sleep(0.001)
        compared = time.monotonic()  # One clock for all the processes of a host.
        await self.run(1)
        left = time.monotonic()
        if left < await self.comm.allreduce(compared, op=MPI.MAX):
            raise WrongDataError(f"rank {self.comm.rank} left a barrier before all had entered")


class Allreduce(Workload):
    """``Allreduce``: the sum of arrays of doubles."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.share = ramp(size, first=comm.rank + 1)
        self.total = blank(size)

    async def run(self, rounds: int) -> None:
        comm, share, total = self.comm, self.share, self.total
        for _ in range(rounds):
            await comm.Allreduce(share, total, MPI.SUM)

    def forget(self) -> None:
        erase(self.total)

    async def check(self) -> None:
        check_ramp(self.total, self.size, first=sum_to(self.comm.size), step=self.comm.size)


class Alltoall(Workload):
    """``Alltoall`` of doubles, with `size` bytes for each rank."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        self.outgoing = ramp(size * comm.size, first=comm.rank)
        self.incoming = blank(size * comm.size)

    async def run(self, rounds: int) -> None:
        comm, outgoing, incoming = self.comm, self.outgoing, self.incoming
        for _ in range(rounds):
            await comm.Alltoall(outgoing, incoming)

    def forget(self) -> None:
        erase(self.incoming)

    async def check(self) -> None:
        for source, block in enumerate(self.incoming.reshape(self.comm.size, -1)):
            check_ramp(block, self.size, first=source + self.comm.rank * len(block))


class FloatAllreduce(Workload):
    """``allreduce``: the sum of one Python float from each rank."""

    total: float | None = None

    async def run(self, rounds: int) -> None:
        comm, share = self.comm, self.comm.rank + 1.0
        for _ in range(rounds):
            self.total = await comm.allreduce(share, MPI.SUM)

    def forget(self) -> None:
        self.total = None

    async def check(self) -> None:
        check_equal(self.total, sum_to(self.comm.size))
