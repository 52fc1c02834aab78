"""What a workload is, and how the ranks time one turn of it."""

from abc import ABC, abstractmethod
from time import perf_counter

import aiompi as MPI


class Workload(ABC):
    """One rank's share of a pattern of communication, with payloads of `size` bytes."""

    operations_per_round = 1
    """What the time of a round is divided by: 2 makes a ping-pong figure one way."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        self.comm = comm
        self.size = size

    @abstractmethod
    async def run(self, rounds: int) -> None:
        """Communicate. Only this is timed."""

    @abstractmethod
    def forget(self) -> None:
        """Erase what was received, so that `check` fails until `run` has delivered it again."""

    @abstractmethod
    async def check(self) -> None:
        """Raise `WrongDataError` unless the last round delivered the right data."""

    async def take_turn(self, rounds: int) -> float:
        """Warm up, run `rounds` and check them. Return this rank's seconds for one operation."""
        await self.run(max(1, rounds // 4))
        self.forget()
        await self.comm.Barrier()
        start = perf_counter()
        await self.run(rounds)
        elapsed = perf_counter() - start
        # A rank that began checking now would compete with those still being timed.
        await self.comm.Barrier()
        await self.check()
        return elapsed / (rounds * self.operations_per_round)
