"""`Workload`, its payloads and their checks, and a rank's side of the driver's protocol.

The payloads reveal any lost, misplaced or altered byte. Checking them makes no large temporary,
which would disturb the memory probes.

The protocol is one line of JSON each way. A rank sends its pid, and then answers each command. It
sleeps on the socket between commands, and exits when the driver closes it.
"""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from importlib import import_module
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Array = NDArray[np.float64]

ITEM_SIZE = 8
CHECKED_AT_ONCE = 1 << 15


class WrongDataError(Exception):
    """A workload received something other than what was sent."""


def ramp(size: int, first: int) -> Array:
    """``first, first + 1, ...`` in `size` bytes. Sums of ramps are exact in any order."""
    return np.arange(first, first + size // ITEM_SIZE, dtype=np.float64)


def blank(size: int) -> Array:
    """A receive buffer of `size` bytes, with every page touched."""
    array = np.empty(size // ITEM_SIZE)
    erase(array)
    return array


def erase(array: Array) -> None:
    """Fill `array` with a NaN, so that an earlier delivery cannot pass for the next one."""
    array.view(np.uint8).fill(0xFF)


def check_ramp(array: Array, size: int, first: int, step: int = 1) -> None:
    """Raise `WrongDataError` unless `array` is ``first, first + step, ...`` in `size` bytes."""
    check_equal((array.dtype, array.shape), (np.dtype(np.float64), (size // ITEM_SIZE,)))
    for start in range(0, len(array), CHECKED_AT_ONCE):
        part = array[start : start + CHECKED_AT_ONCE]
        expected = np.arange(start, start + len(part), dtype=np.float64) * step + first
        if not np.array_equal(part, expected):
            index = int(np.argmax(part != expected))
            raise WrongDataError(
                f"element {start + index} is {part[index]}, but should be {expected[index]}"
            )


def check_equal(received: object, expected: object) -> None:
    """Raise `WrongDataError` unless the two are equal."""
    if received != expected:
        raise WrongDataError(f"received {received!r}, but should have received {expected!r}")


class Workload(ABC):
    """One rank's share of a pattern of communication, with payloads of `size` bytes."""

    operations_per_round = 1
    """What the time of a round is divided by: 2 makes a ping-pong figure one way."""

    def __init__(self, comm: MPI.Intracomm, size: int) -> None:
        self.comm = comm
        self.size = size

    async def open(self) -> None:  # noqa: B027
        """Prepare for the first turn. Collective."""

    async def close(self) -> None:  # noqa: B027
        """Free what `open` made. Collective."""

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


Command = dict[str, Any]


async def serve(
    read_line: Callable[[], Awaitable[bytes]],
    write: Callable[[bytes], object],
    handle: Callable[[Command], Awaitable[object]],
) -> None:
    """Send this process's id, then reply to each command with what `handle` returns."""
    write(json.dumps(os.getpid()).encode() + b"\n")
    while line := await read_line():
        write(json.dumps(await handle(json.loads(line))).encode() + b"\n")


class WorkloadServer:
    """Runs the driver's workload commands, and keeps the buffers from one turn to the next."""

    workload: Workload | None = None

    def __init__(self, comm: MPI.Intracomm, pkl5_comm: MPI.Intracomm) -> None:
        """`pkl5_comm` is for the rows that give a peer its faster way to send large objects."""
        self.comm = comm
        self.pkl5_comm = pkl5_comm

    async def handle(self, command: Command) -> float:
        """Load a workload and return its operations a round, or take a turn and return its time."""
        if "workload" in command:
            module, name = command["workload"].split(":")  # ".module" is one of this package.
            workload_class: type[Workload] = getattr(import_module(module, __package__), name)
            comm = self.pkl5_comm if command["pkl5"] else self.comm
            if self.workload:
                await self.workload.close()
            self.workload = workload_class(comm, command["size"], **command.get("arguments", {}))
            await self.workload.open()
            return self.workload.operations_per_round
        assert self.workload
        return await self.workload.take_turn(command["rounds"])
