"""In a large job, credit goes to the peers that send, and comes back from those that stop."""

import asyncio

import pytest

from aiompi.comm.base import current_rank
from aiompi.core.credits import MESSAGE_OVERHEAD, RECALL_INTERVAL, Budget
from aiompi.testing import simulate


def credit_with(comm, rank):
    return comm._live().rank_map.peer(rank).send_queue.credit


@pytest.mark.parametrize("ranks", [1, 2, 8, 32])
def test_a_small_job_has_fixed_windows(ranks):
    assert Budget(64 << 20, ranks).pool is None


async def test_a_sender_gets_credit_that_an_equal_share_would_not_give():
    async def main(comm):
        if comm.rank == 0:
            for _ in range(20):
                await comm.Recv(bytearray(4000), 1)
            await comm.recv(source=1)
        elif comm.rank == 1:
            assert current_rank().peer_table.budget.window < 4000
            for _ in range(20):
                await comm.Send(bytes(4000), 0)
                await asyncio.sleep(1)
                assert credit_with(comm, 0) >= 4000 + MESSAGE_OVERHEAD
            await comm.send(None, 0)

    await simulate(main, ranks=200, env={"AIOMPI_BUDGET": "3M"})


@pytest.mark.parametrize("seed", range(2))
async def test_credit_moves_to_new_senders_and_stays_within_the_budget(seed):
    ranks, total, size, count = (
        130,
        1 << 18,
        100,
        12,
    )  # an equal share is too little for any message

    async def main(comm):
        budget = current_rank().peer_table.budget
        if comm.rank == 0:
            for _ in range((ranks - 1) * count):
                await comm.Recv(bytearray(size))
                assert budget.pool.spare >= 0 <= budget.free
            await asyncio.sleep(1000)
            return budget.free
        await asyncio.sleep(comm.rank * 2 * RECALL_INTERVAL)
        for _ in range(count):
            await comm.Send(bytes(size), 0)
        await asyncio.sleep(RECALL_INTERVAL / 2)
        after_sending = credit_with(comm, 0)
        await asyncio.sleep(100)
        at_end = credit_with(comm, 0)
        await asyncio.sleep(2000)
        return after_sending, at_end

    free, *senders = await simulate(main, ranks=ranks, seed=seed, env={"AIOMPI_BUDGET": total})
    first_window = total // (4 * ranks)
    after_sending, at_end = zip(*senders, strict=True)
    assert first_window < MESSAGE_OVERHEAD
    assert sum(credit >= size + MESSAGE_OVERHEAD for credit in after_sending) > 0.9 * ranks
    assert at_end[0] == first_window
    assert free == total - first_window - sum(at_end) >= total // 2


@pytest.mark.parametrize("seed", range(3))
async def test_floods_from_many_senders_arrive_in_order_while_credit_is_recalled(seed):
    ranks, count = 40, 80

    async def main(comm):
        if comm.rank:
            requests = [await comm.isend(number, 0) for number in range(count)]
            for request in requests:
                await request
            return None
        for source in range(ranks - 1, 0, -1):
            await asyncio.sleep(RECALL_INTERVAL)
            assert [await comm.recv(source=source) for _ in range(count)] == list(range(count))
        await asyncio.sleep(10)
        budget = current_rank().peer_table.budget
        return budget.pool.spare, budget.free + budget.window

    total = 1 << 17
    results = await simulate(main, ranks=ranks, seed=seed, env={"AIOMPI_BUDGET": total})
    assert results[0] == (total // 4, total)
