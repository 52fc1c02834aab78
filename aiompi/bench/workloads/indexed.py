"""A gather by an index that was inspected beforehand: the one workload that has two forms.

mpi4py has no distributed arrays, so the peers run what a careful user of it would write.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

from .base import Workload
from .payload import ITEM_SIZE, Array, WrongDataError, blank, erase, ramp


class HandWrittenGather:
    """One ``Alltoallv`` between two takes, with all offsets and buffers made once."""

    async def prepare(self, comm: MPI.Intracomm, local: Array, indices: NDArray[np.int64]) -> None:
        owners, offsets = np.divmod(indices, len(local))
        order = np.argsort(owners, kind="stable")
        asked = np.bincount(owners, minlength=comm.size).tolist()
        owed = await comm.alltoall(asked)
        self.wanted = np.empty(sum(owed), np.int64)
        await comm.Alltoallv([offsets[order], asked], [self.wanted, owed])
        self.comm, self.local, self.places = comm, local, np.argsort(order)
        self.outgoing, self.incoming = np.empty(sum(owed)), np.empty(len(indices))
        self.specs = [
            [buffer, counts, np.cumsum([0, *counts[:-1]]).tolist(), MPI.DOUBLE]
            for buffer, counts in [(self.outgoing, owed), (self.incoming, asked)]
        ]

    async def gather(self, out: Array) -> None:
        self.local.take(self.wanted, out=self.outgoing, mode="wrap")  # which spares a temporary
        await self.comm.Alltoallv(self.specs[0], self.specs[1])
        self.incoming.take(self.places, out=out, mode="wrap")


class DistArrayGather:
    """The same by a plan."""

    async def prepare(self, comm: MPI.Intracomm, local: Array, indices: NDArray[np.int64]) -> None:
        library: Any = MPI
        self.array = await library.darray.DistArray.from_local(comm, local)
        self.plan = await self.array.plan(indices)

    async def gather(self, out: Array) -> None:
        await self.plan.gather(self.array, out=out)


class PlannedGather(Workload):
    """Each rank gathers `size` bytes of doubles at random, and holds as many of the array."""

    sparsity = 1
    """How many elements a rank holds for each that it gathers."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        super().__init__(comm, size)
        held = self.sparsity * size // ITEM_SIZE
        self.local = ramp(held * ITEM_SIZE, first=comm.rank * held)
        rng = np.random.default_rng(comm.rank)
        self.indices = rng.integers(held * comm.size, size=size // ITEM_SIZE)
        self.gathered = blank(size)
        self.method: HandWrittenGather | DistArrayGather | None = None

    async def run(self, rounds: int) -> None:
        if self.method is None:  # in the warm-up
            self.method = DistArrayGather() if MPI.__name__ == "aiompi" else HandWrittenGather()
            await self.method.prepare(self.comm, self.local, self.indices)
        for _ in range(rounds):
            await self.method.gather(self.gathered)

    def forget(self) -> None:
        erase(self.gathered)

    async def check(self) -> None:
        if not np.array_equal(self.gathered, self.indices):  # each element is its own index
            place = int(np.argmax(self.gathered != self.indices))
            raise WrongDataError(f"element {self.indices[place]} came as {self.gathered[place]}")


class SparsePlannedGather(PlannedGather):
    """From an array so long that few indices are repeated."""

    sparsity = 10
