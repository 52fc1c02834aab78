"""Probes of what aiompi leaves to others: the CPU while it waits, the loop while it works."""

import asyncio
from time import perf_counter, process_time

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.base import Workload
from aiompi.bench.workloads.collectives import Allreduce
from aiompi.bench.workloads.payload import check_equal
from aiompi.bench.workloads.point_to_point import PingPong

TIMER_PERIOD = 0.002


async def waiting_cpu(comm: MPI.Intracomm, seconds: float) -> Reading | None:
    """The percentage of a core that rank 1, all threads counted, uses while it awaits a message."""
    # Traffic first, so that the wait begins with the engine at its keenest to poll.
    await PingPong(comm, 8).take_turn(1000)
    if comm.rank == 0:
        await asyncio.sleep(seconds)
        await comm.send("wake up", 1)
        return None
    start, cpu_start = perf_counter(), process_time()
    message = await comm.recv(source=0)
    share = (process_time() - cpu_start) / (perf_counter() - start)
    check_equal(message, "wake up")
    return Reading(100 * share)


async def lag_in_ping_pong(comm: MPI.Intracomm, size: int, rounds: int, seconds: float) -> Reading:
    """`timer_lag` during sends of `size` bytes."""
    return await timer_lag(PingPong(comm, size), rounds, seconds)


async def lag_in_allreduce(comm: MPI.Intracomm, size: int, rounds: int, seconds: float) -> Reading:
    """`timer_lag` during reductions of `size` bytes."""
    return await timer_lag(Allreduce(comm, size), rounds, seconds)


async def timer_lag(workload: Workload, rounds: int, seconds: float) -> Reading:
    """The 99th percentile, in ms, of how late a timer fires while `workload` runs.

    The ranks agree whether `seconds` are over after each `rounds` rounds.
    """
    lags: list[float] = []
    working = True

    async def tick() -> None:
        while working:
            due = perf_counter() + TIMER_PERIOD
            await asyncio.sleep(TIMER_PERIOD)
            lags.append(max(0.0, perf_counter() - due))

    await workload.comm.Barrier()
    timer = asyncio.create_task(tick())
    await asyncio.sleep(0)  # A workload that never yields must find the timer already set.
    deadline = perf_counter() + seconds
    while working:
        await workload.run(rounds)
        working = await workload.comm.bcast(perf_counter() < deadline, root=0)
    await timer
    await workload.check()
    p99 = float(np.percentile(lags, 99, method="higher"))
    return Reading(1000 * p99, f"worst of {len(lags)}: {1000 * max(lags):.1f} ms")
