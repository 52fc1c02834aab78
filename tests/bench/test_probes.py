"""Each probe runs at a small scale, and sees the fault that it is there to find."""

import time

import pytest

import aiompi as MPI
from aiompi.bench.probes import memory, overlap, services, timing
from aiompi.bench.workloads.base import blank
from aiompi.bench.workloads.collectives import Barrier

pytestmark = pytest.mark.slow


@pytest.mark.ranks(2, timeout=30)
async def test_every_probe_of_two_ranks_gives_a_reading(comm: MPI.Intracomm) -> None:
    waiting = await timing.waiting_cpu(comm, seconds=0.01)
    assert (waiting is None) == (comm.rank == 0)
    busy = await overlap.get_from_busy_target(comm, "sleep", seconds=0.01)
    assert (busy is None) == (comm.rank == 1)
    for reading in [
        await overlap.time_to_complete(comm, "Isend", 1024, "numpy", seconds=0.01),
        await overlap.time_to_complete(comm, "Iallreduce", 1024, "sleep", seconds=0.01),
        await timing.lag_in_ping_pong(comm, size=8, rounds=10, seconds=0.01),
        await timing.lag_in_allreduce(comm, size=1024, rounds=1, seconds=0.01),
        await timing.many_tasks(comm, tasks=4, calls=10, turns=2),
        await timing.long_queue(comm, posted=True, length=5, turns=2),
        await timing.long_queue(comm, posted=False, length=5, turns=2),
        await memory.extra_to_move(comm, size=1 << 20),
        await memory.extra_to_move_strided(comm, size=1 << 20),
        *[await timing.against_numpy(comm, view, side=8, turns=2) for view in timing.VIEWS],
        await memory.extra_to_allreduce(comm, size=1 << 20),
        await services.growth(comm, calls=30, callers=3),
    ]:
        assert isinstance(reading.value, float)


def test_the_pool_is_compared_with_grpc(launcher) -> None:
    """In a job of its own, since grpc's threads would stay in ranks that other tests share."""
    source = """
        from aiompi import COMM_WORLD
        from aiompi.bench.probes.services import against_grpc
        for size in (0, 1024):
            assert (await against_grpc(COMM_WORLD, size, plain=True, calls=1, turns=1)).value > 0
    """
    job = launcher.run("-n", 2, source=source)
    assert job.returncode == 0, job.err


@pytest.mark.ranks(3, timeout=30)
async def test_memory_per_peer_is_read_on_rank_0(comm: MPI.Intracomm) -> None:
    assert (await memory.per_peer(comm) is not None) == (comm.rank == 0)


@pytest.mark.ranks(1, timeout=30)
async def test_a_workload_that_never_yields_shows_as_lag(comm: MPI.Intracomm) -> None:
    class Hog(Barrier):
        async def run(self, rounds: int) -> None:
            time.sleep(0.05)

    reading = await timing.timer_lag(Hog(comm, 0), rounds=1, seconds=0)
    assert reading.value > 40


def test_the_peak_remembers_memory_that_was_freed() -> None:
    blank(64 << 20)
    assert memory.peak() - memory.resident() > 48
