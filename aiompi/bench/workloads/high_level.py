"""Workloads of the high-level libraries: a distributed array's gather, and a pool's map.

mpi4py has no distributed arrays, so the peers run the gather that a careful user would write. For
the map, each library uses its own pool with its defaults.
"""

from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

from .base import ITEM_SIZE, Array, Workload, WrongDataError, blank, check_equal, erase, ramp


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


def square(number: int) -> int:
    return number * number


async def square_on_the_loop(number: int) -> int:
    """For a peer this is a plain function too."""
    return number * number


def pool_of(comm: MPI.Intracomm) -> Any:
    """``aiompi.Pool``, or its counterpart in ``mpi4py.futures``."""
    if MPI.__name__ == "aiompi":
        return MPI.Pool(comm)
    return import_module("mpi4py.futures").MPICommExecutor(comm)


class PlainTasks(Workload):
    """The figure is the time for each task. Opening and closing the pool is not timed."""

    operations_per_round = 500
    function: Callable[[int], Any] = staticmethod(square)
    pool: Any
    tasks: int
    results: list[int]

    async def run(self, rounds: int) -> None:
        numbers = range(rounds * self.operations_per_round)
        self.results = [each async for each in self.pool.map(self.function, numbers)]

    def forget(self) -> None:
        self.results = []

    async def check(self) -> None:
        if self.comm.rank == 0:
            check_equal(self.results, [number * number for number in range(self.tasks)])

    async def take_turn(self, rounds: int) -> float:
        self.tasks, elapsed = rounds * self.operations_per_round, 0.0
        async with pool_of(self.comm) as self.pool:
            if self.pool is not None:
                await self.run(max(1, rounds // 4))
                self.forget()
                start = perf_counter()
                await self.run(rounds)
                elapsed = perf_counter() - start
        await self.check()
        return elapsed / self.tasks


class CoroutineTasks(PlainTasks):
    """The same, with a coroutine function."""

    function = staticmethod(square_on_the_loop)
