"""Workloads in which rank 0 maps a tiny function over a pool, each library with its defaults."""

from collections.abc import Callable
from importlib import import_module
from time import perf_counter
from typing import Any

import aiompi as MPI

from .base import Workload
from .payload import check_equal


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
