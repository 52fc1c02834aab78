"""`checkpoint`: nothing is open inside, and nothing is lost across it."""

import asyncio
import contextlib
import os
import random
from pathlib import Path

import msgpack
import numpy as np
import pytest

import aiompi as MPI
from aiompi.comm.base import current_rank
from aiompi.testing import kill, simulate

LARGE = 1 << 20
TINY_LIMITS = {
    "AIOMPI_EAGER_LIMIT": 64,
    "AIOMPI_SLICE_SIZE": 256,
    "AIOMPI_RING_SIZE": "4K",
    "AIOMPI_BUDGET": "16K",
}


def holdings():
    """This process's sockets and rings."""
    found = set()
    for entry in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found.add(os.readlink(entry))
    maps = Path("/proc/self/maps").read_text().splitlines()
    rings = {line for line in maps if "memfd:aiompi " in line}
    return rings | {name for name in found if name.startswith(("socket:", "/memfd:aiompi "))}


def card():
    return msgpack.unpackb(current_rank().connections.card())[2]


async def test_nothing_is_open_inside_and_everything_survives_in_order(comm, trio):
    await MPI.leave()
    outside_a_job = holdings()
    await MPI.join()
    right, left = (comm.rank + 1) % 3, (comm.rank - 1) % 3
    dup = await comm.Dup()
    sizes = [1, LARGE, *[20_000] * 20, 0, LARGE]  # within credit, held, and past the budget
    sends = [await dup.Isend(np.full(size, n, "u1"), right) for n, size in enumerate(sizes)]
    posted = [await comm.irecv(source=left) for _ in range(2)]
    room = np.zeros(4 * LARGE, "u1")
    moving = await dup.Irecv(room, left, 5)
    sends.append(await dup.Isend(np.ones_like(room), right, 5))
    halfway = await comm.iallreduce(1, tag="halfway") if comm.rank else None
    await dup.sendrecv(None, right, 6, source=left, recvtag=6)
    for _ in range(2):
        before = card()
        assert holdings() > outside_a_job
        async with MPI.checkpoint():
            assert holdings() == outside_a_job
            assert moving.done()
            for call in [comm.send(1, right), comm.recv(), comm.recv(source=comm.rank)]:
                with pytest.raises(MPI.MPIError, match="inside checkpoint"):
                    await call
            sends.append(asyncio.create_task(comm.send(len(sends), right)))
            await asyncio.sleep(0)
        assert card()[trio] != before[trio]
        assert comm.transport(right) == trio
    assert await asyncio.gather(*posted) == [len(sizes) + 1, len(sizes) + 2]
    await moving
    assert room.all()
    for n, size in enumerate(sizes):
        assert (await dup.Recv(room, left)).count == size
        assert (room[:size] == n).all()
    await asyncio.gather(*sends)
    assert await (halfway or comm.allreduce(1, tag="halfway")) == 3


async def stream(comm, count, seed):
    """Numbered messages of many sizes to every rank, and collectives, all checked."""

    async def send(dest):
        draw = random.Random(seed + dest)
        for number in range(count):
            await comm.send((number, bytes(draw.choice([0, 50, 3000, 100_000]) // scale)), dest)

    async def receive(source):
        for number in range(count):
            assert (await comm.recv(source=source))[0] == number

    async def add():
        for number in range(count):
            assert await comm.allreduce(number) == number * comm.size

    scale = 20 if comm.transport((comm.rank + 1) % comm.size) == "sim" else 1
    ranks = range(comm.size)
    await asyncio.gather(add(), *map(send, ranks), *map(receive, ranks))


async def with_checkpoints(comm, count, seed):
    traffic = asyncio.create_task(stream(comm, count, seed))
    checkpoints = 0
    while checkpoints < 2:
        await asyncio.sleep(random.Random(seed + comm.rank).random() * 1e-4)
        async with MPI.checkpoint():
            checkpoints += 1
    await traffic


async def test_other_tasks_go_on_sending_through_checkpoints(comm, trio):
    await with_checkpoints(comm, 60, 0)


async def test_no_order_of_events_loses_a_message():
    for seed in range(12):
        await simulate(
            with_checkpoints, 8, seed, ranks=1 + seed % 4, seed=seed, env=TINY_LIMITS, timeout=10
        )


async def test_a_rank_without_a_launcher_can_checkpoint():
    async with MPI.world() as comm:
        request = await comm.isend(bytes(LARGE), 0)
        async with MPI.checkpoint():
            with pytest.raises(MPI.MPIError, match="in a checkpoint already"):
                await MPI.checkpoint().__aenter__()
        assert await comm.recv() == bytes(LARGE)
        await request


@pytest.mark.ranks(3, simulate=True)
async def test_a_cancellation_or_an_error_leaves_the_job_usable(comm):
    if comm.rank == 0:  # before the others have called
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1), MPI.checkpoint():
                pytest.fail("the others have not called")
    await comm.barrier()
    if comm.rank:
        with pytest.raises(MPI.MPIError, match="rank 0 cancelled"):
            async with MPI.checkpoint():
                pytest.fail("rank 0 has withdrawn")
    with pytest.raises([TimeoutError, KeyError, TimeoutError][comm.rank]):  # noqa: PT012
        async with asyncio.timeout(None if comm.rank == 1 else 1), MPI.checkpoint():
            await asyncio.sleep([5, 3, 0][comm.rank])  # rank 2 waits for the others' blocks to end
            if comm.rank == 1:
                raise KeyError
    assert await comm.allreduce(1) == 3
    async with MPI.checkpoint():
        pass
    assert await comm.allreduce(1) == 3


@pytest.mark.ranks(3, simulate=True, on_failure="continue")
async def test_a_death_before_it_fails_the_call_and_nothing_else(comm):
    if comm.rank == 0:
        kill(0)
    with pytest.raises(MPI.ProcFailedError, match="takes every rank") as caught:
        async with MPI.checkpoint():
            pytest.fail("a rank is missing")
    assert caught.value.ranks == [0]
    assert await (await comm.Shrink()).allreduce(1) == 2


@pytest.mark.ranks(3, on_failure="continue", timeout=30)
async def test_a_death_inside_is_named_and_ends_the_others_stay(comm):
    request = await comm.irecv()
    with pytest.raises(MPI.ProcFailedError, match="checkpoint on") as caught:  # noqa: PT012
        async with MPI.checkpoint():
            if comm.rank == 2:
                kill(2)
    assert 2 in caught.value.ranks
    with pytest.raises(MPI.MPIError):
        await request
    assert MPI.Is_finalized()


async def test_the_commit_message_is_not_left_behind_a_full_ring():
    async def flood(comm):
        for _ in range(8):
            await comm.Send(b"x" * 900, 1)

    async def main(comm):
        senders = [asyncio.create_task(flood(comm)) for _ in range(0 if comm.rank else 100)]
        async with asyncio.timeout(10), MPI.checkpoint():
            pass
        await asyncio.gather(*senders)
        for _ in range(800 if comm.rank else 0):
            assert (await comm.Recv(bytearray(900))).count == 900

    for seed in range(3):
        await simulate(main, ranks=2, seed=seed, env={"AIOMPI_RING_SIZE": "4K"})
