"""Probes of faults: the memory that a flood of messages takes, and the time to detect a death."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.memory import peak, resident
from aiompi.bench.workloads.base import check_equal
from aiompi.config import MIB, Settings
from aiompi.core.credits import MESSAGE_OVERHEAD
from aiompi.testing import kill

VICTIM = 2
KILL_AFTER = 0.05


async def flood(comm: MPI.Intracomm, size: int, budgets: int, seconds: float) -> Reading | None:
    """Rank 0's peak in MiB, less its budget, while the others send it ``budgets`` times that.

    It begins to receive only after ``seconds``.
    """
    budget = Settings.from_environment().budget
    count = budgets * budget // (size + MESSAGE_OVERHEAD) // (comm.size - 1) + 1
    message = np.zeros(size // 8, np.int64)
    before = resident()
    await comm.Barrier()
    if comm.rank:
        for number in range(count):
            message[0] = number
            await comm.Send(message, 0)
        return None
    await asyncio.sleep(seconds)
    held = resident() - before
    expected = [0] * comm.size
    for _ in range(count * (comm.size - 1)):
        source = (await comm.Recv(message)).source
        check_equal(int(message[0]), expected[source])
        expected[source] += 1
    return Reading(peak() - before - budget / MIB, f"held {held:.0f} of {budget / MIB:g} MiB")


async def time_to_detect_failure(comm: MPI.Intracomm) -> Reading | None:
    """The longest time, in ms, from a kill to a survivor's error, each in a job of its own."""
    if comm.rank:
        return None
    times = {}
    for name in ACTIVITIES:
        results = await MPI.run_ranks(
            _until_failure_seen, 3, name, transport=comm.transport(1), on_failure="continue"
        )
        (killed, first), (_, second) = results[:VICTIM]
        times[name] = 1000 * (max(first, second) - killed)
    remark = ", ".join(f"{name} {figure:.0f}" for name, figure in times.items())
    return Reading(max(times.values()), remark)


Activity = Callable[[], Awaitable[object]]


async def _transfer(comm: MPI.Intracomm) -> Activity:
    data = np.ones(8 * MIB)
    if comm.rank == VICTIM:
        room = np.empty_like(data)
        return lambda: comm.Sendrecv(data, 0, recvbuf=room, source=1)
    return lambda: comm.Send(data, VICTIM) if comm.rank else comm.Recv(data, VICTIM)


async def _collective(comm: MPI.Intracomm) -> Activity:
    data = np.zeros(MIB)
    return lambda: comm.Allreduce(MPI.IN_PLACE, data)


async def _lock(comm: MPI.Intracomm) -> Activity:
    win = await MPI.Win.Allocate(8, comm=comm)
    if comm.rank == VICTIM:
        await win.Lock(0)
        return asyncio.Event().wait
    return lambda: win.Lock(0)


ACTIVITIES = {"transfer": _transfer, "collective": _collective, "lock": _lock}


async def _until_failure_seen(comm: MPI.Intracomm, name: str) -> tuple[float, float]:
    """When rank 0 killed the victim, and when this rank was told, on the host's one clock."""
    activity, killed = await ACTIVITIES[name](comm), []

    def kill_victim() -> None:
        killed.append(time.monotonic())
        kill(VICTIM)

    await comm.Barrier()
    if comm.rank == 0:
        asyncio.get_running_loop().call_later(KILL_AFTER, kill_victim)
    with contextlib.suppress(MPI.ProcFailedError):
        while True:
            await activity()
    detected = time.monotonic()
    check_equal((await comm.Shrink()).size, 2)
    return sum(killed), detected
