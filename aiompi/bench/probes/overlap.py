"""Probes of background progress: what completes while the ranks make no call."""

import time
from collections.abc import Callable
from time import perf_counter

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.workloads.base import check_equal

ANGLES = np.ones(200_000)
WORK: dict[str, Callable[[], object]] = {
    "numpy": lambda: np.sin(ANGLES),
    "sleep": lambda: time.sleep(0.002),
}
"""Each takes a few milliseconds, without the GIL."""


async def time_to_complete(
    comm: MPI.Intracomm, call: str, size: int, work: str, seconds: float
) -> Reading:
    """The ms of `work` after which a `call` of `size` bytes is done, or all `seconds` of it."""
    ours, theirs = np.ones(size // 8), np.zeros(size // 8)
    await comm.Barrier()
    if call == "Isend":
        requests = [await comm.Irecv(theirs, 1 - comm.rank), await comm.Isend(ours, 1 - comm.rank)]
    else:
        requests = [await comm.Iallreduce(ours, theirs)]
    start = last_pending = perf_counter()
    while perf_counter() - start < seconds:
        was_pending = not all(request.done() for request in requests)  # which does not poll
        WORK[work]()
        if was_pending:
            last_pending = perf_counter()
    await MPI.Request.Waitall(requests)
    check_equal(float(theirs[-1]), 1.0 if call == "Isend" else 2.0)
    return Reading(1000 * (last_pending - start))


async def get_from_busy_target(comm: MPI.Intracomm, work: str, seconds: float) -> Reading | None:
    """The ms that rank 0 needs to lock, ``Get`` and unlock, while rank 1 is in `work`."""
    memory, value = np.full(1, 7.0), np.zeros(1)
    times: list[float] = []
    async with await MPI.Win.Create(memory, comm=comm) as win:
        await comm.Barrier()
        end = perf_counter() + seconds
        while perf_counter() < end or not (times or comm.rank):
            if comm.rank == 1:
                WORK[work]()
                continue
            start = perf_counter()
            async with win.locked(1, MPI.LOCK_SHARED):
                await win.Get(value, 1)
            times.append(1000 * (perf_counter() - start))
            check_equal(float(value[0]), 7.0)
            time.sleep(seconds / 10)  # long enough for the target's thread to go back to sleep
    return Reading(max(times), f"median {np.median(times):.2f} ms") if times else None
