"""`checkpoint` beside windows, and beside other jobs."""

import asyncio
import sys

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

from ..rma.conftest import TINY, WindowUnderTest
from .test_checkpoint import holdings

COUNT = 1 << 14


@pytest.mark.parametrize("flavor", ["Allocate", "Create", "Allocate_shared", "Create_dynamic"])
async def test_a_window_keeps_its_memory_its_lock_and_its_puts(comm, trio, flavor):
    right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    data, found = np.arange(COUNT), np.empty(COUNT, int)
    async with WindowUnderTest(comm, flavor, COUNT) as made:
        win, start = made.win, made.at(right)
        await win.Lock(right)
        await win.Put(data + comm.rank, right, start)
        await win.Flush(right)
        await win.Put(data[:9] - 1, right, start)  # and no flush
        before = holdings()
        async with MPI.checkpoint():
            assert holdings() < before
            assert (made.own[9:] == data[9:] + left).all()
            made.own[-1] = -5
        await win.Flush(right)
        await win.Get(found, right, start)
        await win.Unlock(right)
        assert (found == [*data[:9] - 1, *data[9:-1] + comm.rank, -5]).all()


async def use_a_window_throughout(comm):
    right, rounds, over = (comm.rank + 1) % 3, 0, False

    async def write_and_read():
        nonlocal rounds
        found = np.empty(2000, int)
        while not over:
            async with win.locked(right):
                await win.Put(np.full_like(found, rounds), right)
                await win.Flush(right)
                for _ in range(3):
                    await win.Get(found, right)
            assert (found == rounds).all()
            rounds += 1

    async with MPI.Win.Create(np.zeros(2000, int), comm=comm) as win:
        traffic = asyncio.create_task(write_and_read())
        for done in range(3):
            while rounds <= done and not traffic.done():
                await asyncio.sleep(0.001)
            async with MPI.checkpoint():
                pass
        over = True
        await traffic


async def test_another_task_goes_on_with_a_window_through_checkpoints(comm, each_transport):
    await use_a_window_throughout(comm)


@pytest.mark.slow
async def test_no_order_of_events_loses_an_access():
    for seed in range(6):
        options = {"hosts": 1 + seed % 3, "seed": seed, "env": TINY, "latency": 1e-4, "timeout": 10}
        await simulate(use_a_window_throughout, ranks=3, **options)


async def refused():
    with pytest.raises(MPI.MPIError, match="another job, or has a port open; disconnect first"):
        async with MPI.checkpoint():
            pytest.fail("another job could call")


CHILD = """
import aiompi as MPI
parent = MPI.Comm.Get_parent()
try:
    async with MPI.checkpoint():
        answer = "entered"
except MPI.MPIError as error:
    answer = str(error)
await parent.gather(answer, root=0)
await parent.barrier()
await parent.Disconnect()
async with MPI.checkpoint():
    pass
await MPI.COMM_WORLD.barrier()
"""


async def test_it_is_refused_while_another_job_could_call_and_works_between(comm, trio, tmp_path):
    (tmp_path / "child.py").write_text(CHILD)
    port = MPI.Open_port() if comm.rank == 1 else None
    await refused()
    if port:
        MPI.Close_port(port)
    async with MPI.checkpoint():
        pass
    inter = await comm.Spawn(sys.executable, [str(tmp_path / "child.py")], 1)
    await refused()
    answers = await inter.gather(None, root=MPI.PROC_NULL if comm.rank else MPI.ROOT)
    assert comm.rank or "disconnect first" in answers[0]
    await inter.barrier()
    await inter.Disconnect()
    jobs = list(comm._live().owner.connections.other_jobs.resources.values())
    async with MPI.checkpoint():  # though the spawned job may still run
        pass
    assert await comm.allreduce(1) == 3
    for job in jobs:
        await job.ended.wait()
        assert job.process.returncode == 0
