"""Probes of time: idle CPU use, timer lag, scaling with load, packing, and the pytest plugin.

A ratio is the median over neighbouring turns, like the comparisons with the peers.
"""

import asyncio
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from time import perf_counter, process_time

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.workloads import files
from aiompi.bench.workloads.base import (
    ITEM_SIZE,
    Array,
    Workload,
    blank,
    check_equal,
    check_ramp,
    ramp,
)
from aiompi.bench.workloads.collectives import Allreduce
from aiompi.bench.workloads.point_to_point import PingPong

TIMER_PERIOD = 0.002


async def waiting_cpu(comm: MPI.Intracomm, seconds: float) -> Reading | None:
    """The percentage of a core that rank 1, all threads counted, uses while it awaits a message."""
    # Traffic first, so that the wait begins with the engine polling at its most.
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


async def lag_in_file_access(
    comm: MPI.Intracomm, workload: str, size: int, seconds: float
) -> Reading:
    """`timer_lag` during the named `workload`, on a file of `size` bytes."""
    access: Workload = getattr(files, workload)(comm, size)
    await access.open()
    reading = await timer_lag(access, 1, seconds)
    await access.close()
    return reading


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


VIEWS: dict[str, Callable[[Array], Array]] = {
    "alternate columns": lambda matrix: matrix[:, ::2],
    "a narrow band": lambda matrix: matrix[:, 1 : len(matrix) // 8 + 1],
    "a transpose": lambda matrix: matrix[1:].T[1:],
}
REPEATS = 8


async def against_numpy(comm: MPI.Intracomm, view: str, side: int, turns: int) -> Reading:
    """The time of ``Pack`` over that of ``np.ascontiguousarray``, for a view of a square matrix."""
    strided = VIEWS[view](ramp(side * side * ITEM_SIZE, first=1).reshape(side, side))
    packed = blank(strided.nbytes)
    ours = partial(_timed, partial(MPI.DOUBLE.Pack, strided, packed, 0))
    theirs = partial(_timed, partial(np.ascontiguousarray, strided))
    reading = await median_ratio(comm, ours, theirs, turns)
    check_equal(np.array_equal(packed, strided.ravel()), True)
    return reading


async def _timed(copy: Callable[[], object]) -> float:
    start = perf_counter()
    for _ in range(REPEATS):
        copy()
    return perf_counter() - start


SUITE = """
import pytest

@pytest.mark.ranks({ranks})
@pytest.mark.parametrize("number", range({tests}))
async def test_sum(comm, number):
    assert await comm.allreduce(number) == number * comm.size
"""


async def small_tests(comm: MPI.Intracomm, tests: int) -> Reading | None:
    """Seconds from starting pytest to its end, for ``tests`` tests on as many ranks as ``comm``."""
    if comm.rank:
        return None
    with tempfile.TemporaryDirectory(prefix="aiompi-bench-") as directory:
        Path(directory, "test_small.py").write_text(SUITE.format(ranks=comm.size, tests=tests))
        start = time.perf_counter()
        pytest = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "pytest", "-q", "--color=no", "--basetemp=temp"),
            cwd=directory,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        output = (await pytest.communicate())[0].decode(errors="replace")
        seconds = time.perf_counter() - start
    if pytest.returncode or f"\n{tests} passed" not in output:
        raise MPI.MPIError(f"pytest did not pass {tests} tests:\n{output}")
    return Reading(seconds)
