"""Probes of distributed arrays: how time grows with the indices, and memory with the array."""

from functools import partial
from time import perf_counter

import numpy as np

import aiompi as MPI
from aiompi.bench.probes import Reading
from aiompi.bench.probes.memory import peak, resident
from aiompi.bench.probes.timing import median_ratio, timer_lag
from aiompi.bench.workloads.base import ITEM_SIZE, check_equal
from aiompi.bench.workloads.high_level import PlannedGather
from aiompi.darray import Cyclic, DistArray


async def time_indexing(array: DistArray, count: int) -> float:
    """Plan for `count` random indices a rank, add 1 at each, and gather the sums."""
    comm = array.comm
    indices = np.random.default_rng(comm.rank).integers(array.size, size=count)
    array.local = 0
    await comm.Barrier()
    start = perf_counter()
    plan = await array.plan(indices)
    await plan.scatter(array, 1, MPI.SUM)
    sums = await plan.gather(array)
    elapsed = perf_counter() - start
    check_equal(await comm.allreduce(array.local.sum()), count * comm.size)
    # An element that was hit n times is gathered n times.
    check_equal(await comm.allreduce(sums.sum()), await comm.allreduce(array.local @ array.local))
    return elapsed


async def more_indices(comm: MPI.Intracomm, count: int, turns: int) -> Reading:
    """How many times longer 10 * `count` indices take than `count`, in the same array."""
    array = await DistArray.zeros(comm, 10 * count * comm.size)
    many, few = partial(time_indexing, array, 10 * count), partial(time_indexing, array, count)
    return await median_ratio(comm, many, few, turns)


async def extra_to_index(comm: MPI.Intracomm, size: int, count: int) -> Reading:
    """The peak, above a rank's part of an array of `size` bytes, for `count` indices."""
    array = await DistArray.zeros(comm, size // ITEM_SIZE, [Cyclic(64)])
    array.local = 0  # which makes it resident
    before = resident()
    await time_indexing(array, count)
    return Reading(peak() - before)


async def lag_in_gather(comm: MPI.Intracomm, count: int, seconds: float) -> Reading:
    """`timer_lag` during planned gathers of `count` indices."""
    workload = PlannedGather(comm, count * ITEM_SIZE)
    await workload.run(1)
    return await timer_lag(workload, 1, seconds)
