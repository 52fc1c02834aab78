"""A rank that is not receiving holds no more than its budget, and then gets every message."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI
from aiompi.bench.probes import faults
from aiompi.comm.base import current_rank
from aiompi.core.credits import MESSAGE_OVERHEAD

SIZE = 8 << 10


def held(comm):
    """What the payloads that wait for a receive cost, counted from the messages themselves."""
    queues = comm._live().queues
    return sum(
        each.size + MESSAGE_OVERHEAD
        for each in queues.unexpected.entries()
        if each.target is not None
    )


async def test_four_senders_are_slowed_to_one_budget_and_control_traffic_passes(
    comm, five_on_a_budget
):
    budget, message = five_on_a_budget, np.zeros(SIZE // 8, int)
    count, sent = 10 * budget // SIZE // 4, 0
    other = await comm.Dup()

    async def flood():
        nonlocal sent
        for number in range(count):
            await comm.Send(np.full_like(message, number), 0)
            sent += 1

    flooding = asyncio.create_task(flood()) if comm.rank else None
    while comm.rank == 0 and len(current_rank().peer_table.budget.starved) < 4:
        await asyncio.sleep(0.001)  # until each sender waits for room
    assert await other.Agree(1) == 1
    total = await other.allreduce(sent)
    assert budget // 2 < total * (SIZE + MESSAGE_OVERHEAD) <= budget
    await other.Agree(1)  # or the revocation could overtake the sum
    if comm.rank == 0:
        other.Revoke()
    with pytest.raises(MPI.RevokedError):
        await other.recv()
    if comm.rank:
        await flooding
        return
    expected = [0] * comm.size
    for _ in range(4 * count):
        assert held(comm) <= budget
        source = (await comm.Recv(message)).source
        assert (message == expected[source]).all()
        expected[source] += 1
    assert expected == [0, *[count] * 4]


@pytest.mark.ranks(2, simulate=True, env={"AIOMPI_BUDGET": "64K"})
async def test_revoking_frees_the_budget_and_the_flooded_sender(comm):
    flooded = await comm.Dup()
    if comm.rank:
        with pytest.raises(MPI.RevokedError):
            await asyncio.gather(*[flooded.Send(bytes(SIZE), 0) for _ in range(20)])
        await asyncio.sleep(1)
        for _ in range(5):  # these complete without a receive only if there is room again
            await comm.Send(bytes(SIZE), 0)
    else:
        await asyncio.sleep(1)
        flooded.Revoke()
    await comm.barrier()
    for _ in range(0 if comm.rank else 5):
        await comm.Recv(bytearray(SIZE))


@pytest.mark.ranks(3, env={"AIOMPI_BUDGET": "64K"}, timeout=30)
async def test_the_benchmarks_flood_gives_a_reading(comm):
    reading = await faults.flood(comm, size=1024, budgets=2, seconds=0)
    assert (reading is None) == (comm.rank > 0)
