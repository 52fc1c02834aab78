"""Probes of how the cost of a message grows with the tasks and messages around it.

Each is the median ratio of neighbouring turns, like the comparisons with the peers.
"""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from time import perf_counter

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.payload import ITEM_SIZE, blank, check_equal, check_ramp, ramp

Timed = Callable[[], Awaitable[float]]


async def median_ratio(comm: MPI.Intracomm, top: Timed, bottom: Timed, turns: int) -> Reading:
    """The median of ``top() / bottom()``. A turn's time is that of its slowest rank."""
    times: dict[Timed, list[float]] = {top: [], bottom: []}
    order = [top, bottom]
    for _ in range(turns + 1):
        for timed in order:
            times[timed].append(await comm.allreduce(await timed(), op=MPI.MAX))
        order.reverse()
    tops, bottoms = np.array(times[top][1:]), np.array(times[bottom][1:])  # Less the warm-up.
    remark = f"{1000 * np.median(tops):.1f} ms / {1000 * np.median(bottoms):.1f} ms"
    return Reading(float(np.median(tops / bottoms)), remark)


async def many_tasks(comm: MPI.Intracomm, tasks: int, calls: int, turns: int) -> Reading:
    """The message rate of `tasks` tasks that share `calls` calls, as a share of one task's."""
    alone = partial(time_calls, comm, 1, calls)
    together = partial(time_calls, comm, tasks, calls)
    return await median_ratio(comm, alone, together, turns)


async def time_calls(comm: MPI.Intracomm, tasks: int, calls: int) -> float:
    """Each task on rank 0 makes requests under its own tag, and one on rank 1 replies."""

    async def call(tag: int) -> None:
        for number in range(tag, calls, tasks):
            await comm.send(number, 1, tag)
            check_equal(await comm.recv(source=1, tag=tag), number + 1)

    async def answer(tag: int) -> None:
        for _ in range(tag, calls, tasks):
            await comm.send(await comm.recv(source=0, tag=tag) + 1, 0, tag)

    await comm.Barrier()
    start = perf_counter()
    async with asyncio.TaskGroup() as group:
        for tag in range(tasks):
            group.create_task(call(tag) if comm.rank == 0 else answer(tag))
    return perf_counter() - start


async def long_queue(comm: MPI.Intracomm, posted: bool, length: int, turns: int) -> Reading:
    """How many times longer it takes to fill and match a queue of 10 * `length` than `length`."""
    long = partial(time_queue, comm, posted, 10 * length)

    async def short() -> float:
        # As many messages as a long turn, or the median would hide its share of full collections.
        return sum([await time_queue(comm, posted, length) for _ in range(10)]) / 10

    return await median_ratio(comm, long, short, turns)


async def time_queue(comm: MPI.Intracomm, posted: bool, length: int) -> float:
    """Queue receives (if `posted`) or messages on rank 1, and match them from the far end."""
    size = length * ITEM_SIZE
    data = ramp(size, first=1) if comm.rank == 0 else blank(size)
    messages = list(enumerate(data.reshape(length, 1)))
    other, queue_is_full = 1 - comm.rank, length
    begin = comm.Isend if comm.rank == 0 else comm.Irecv

    await comm.Barrier()
    start = perf_counter()
    if comm.rank == (1 if posted else 0):
        requests = [await begin(message, other, tag) for tag, message in messages]
        await comm.send(None, other, queue_is_full)
    else:
        await comm.recv(source=other, tag=queue_is_full)
        requests = [await begin(message, other, tag) for tag, message in reversed(messages)]
    await MPI.Request.Waitall(requests)
    elapsed = perf_counter() - start
    check_ramp(data, size, first=1)
    return elapsed
