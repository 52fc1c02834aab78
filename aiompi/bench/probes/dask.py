"""Probes of Dask: its time over ``aiompi://`` as a share of its time over ``tcp://``.

Each protocol has a `LocalCluster` of two worker processes. The rank runs the scheduler and client.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from operator import itemgetter, neg
from time import perf_counter
from typing import Any

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.timing import median_ratio
from aiompi.bench.workloads.base import ITEM_SIZE, check_equal


@asynccontextmanager
async def client_over(protocol: str) -> AsyncIterator[Any]:
    """A client of a new cluster."""
    import distributed  # an optional dependency

    dask: Any = distributed
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    async with (
        dask.LocalCluster(protocol=protocol, asynchronous=True, **options) as cluster,
        dask.Client(cluster, asynchronous=True, set_as_default=False) as client,
    ):
        yield client


async def against_tcp(
    comm: MPI.Intracomm, turn: Callable[[Any], Awaitable[float]], turns: int
) -> Reading:
    """The median ratio of the times that `turn` gives for a client of each cluster."""
    async with client_over("aiompi://") as ours, client_over("tcp://") as theirs:
        return await median_ratio(comm, partial(turn, ours), partial(turn, theirs), turns)


async def transfer(comm: MPI.Intracomm, size: int, turns: int) -> Reading:
    """A task on one worker that needs a new array of `size` bytes from the other."""

    async def turn(client: Any) -> float:
        first, second = (worker.worker_address for worker in client.cluster.workers.values())
        array = client.submit(np.arange, size // ITEM_SIZE, workers=[first], pure=False)
        check_equal(await client.submit(len, array, workers=[first]), size // ITEM_SIZE)
        start = perf_counter()
        last = await client.submit(itemgetter(-1), array, workers=[second])
        elapsed = perf_counter() - start
        check_equal(last, size // ITEM_SIZE - 1)
        return elapsed

    return await against_tcp(comm, turn, turns)


async def tiny_tasks(comm: MPI.Intracomm, count: int, repeats: int) -> Reading:
    """`count` tasks that do next to nothing, from submitting them to having their results."""

    async def turn(client: Any) -> float:
        start = perf_counter()
        futures = client.map(neg, range(count), pure=False)
        results = await client.gather(futures)
        elapsed = perf_counter() - start
        check_equal(sum(results), -sum(range(count)))
        await client.cancel(futures)  # so that the other cluster's turn does not pay for this
        for worker in client.cluster.scheduler.workers:
            await client.submit(neg, 0, workers=[worker], pure=False)
        return elapsed

    return await against_tcp(comm, turn, repeats)
