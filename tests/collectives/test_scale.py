"""Rounds and bytes a rank follow the algorithms' formulas, up to 1,024 simulated ranks."""

import asyncio
import math

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

LATENCY = 1e-4


def sent(counter):
    return sum(count for key, count in MPI.stats().items() if key.endswith(f".coll.{counter}"))


async def measure(comm, call):
    """This rank's rounds, messages and bytes in ``call``, which all ranks begin at one instant."""
    loop = asyncio.get_running_loop()
    start = math.floor(loop.time()) + 2
    await asyncio.sleep(start - loop.time())
    messages, nbytes = sent("sends"), sent("bytes")
    await call()
    return round((loop.time() - start) / LATENCY), sent("sends") - messages, sent("bytes") - nbytes


@pytest.mark.slow
async def test_1024_ranks_pass_a_barrier_a_broadcast_and_an_allreduce_in_ten_rounds():
    async def main(comm):
        news, total = np.full(4, comm.rank), np.empty(4)
        costs = [
            await measure(comm, comm.Barrier),
            await measure(comm, lambda: comm.Bcast(news, 700)),
            await measure(comm, lambda: comm.Allreduce(np.full(4, comm.rank + 1.0), total)),
        ]
        assert (news == 700).all()
        assert (total == 1024 * 1025 / 2).all()
        return costs

    costs = np.array(await simulate(main, ranks=1024, hosts=1, latency=LATENCY, timeout=200))
    barrier, bcast, allreduce = costs.transpose(1, 0, 2)
    assert (barrier == (10, 10, 0)).all()
    assert (allreduce == (10, 10, 10 * 32)).all()
    assert bcast.max(axis=0).tolist() == [10, 10, 10 * 32]
    assert bcast[700].tolist() == [0, 10, 10 * 32]
    # In a binomial tree, half of the ranks send nothing, a quarter one message, and so on.
    assert np.bincount(bcast[:, 1]).tolist() == [2**level for level in range(9, -1, -1)] + [1]
    assert (bcast[:, 2] == 32 * bcast[:, 1]).all()


def allreduce(comm):
    return comm.Allreduce(MPI.IN_PLACE, np.ones(16 * 8))


def blocks(method, *root):
    def call(comm):
        one, each = np.ones(8), np.ones(8 * comm.size)
        buffers = {"Scatter": (each, one), "Alltoall": (each, each.copy())}.get(method, (one, each))
        return getattr(comm, method)(*buffers, *root)

    return call


@pytest.mark.parametrize(
    ("forced", "call", "most"),
    [
        ("allreduce=ring", allreduce, (30, 30, 2 * 15 * 64)),
        ("allreduce=halving_doubling", allreduce, (8, 8, 2 * 15 * 64)),
        ("allreduce=reduce_broadcast", allreduce, (8, 4, 4 * 1024)),
        ("allreduce=wide_tree", allreduce, (4, 8, 8 * 1024)),
        ("allgather=bruck", blocks("Allgather"), (4, 4, 15 * 64)),
        ("allgather=ring", blocks("Allgather"), (15, 15, 15 * 64)),
        ("alltoall=bruck", blocks("Alltoall"), (4, 4, 4 * 8 * 64)),
        ("alltoall=pairwise", blocks("Alltoall"), (2, 15, 15 * 64)),
        ("gather=binomial", blocks("Gather", 5), (4, 1, 8 * 64)),
        ("scatter=binomial", blocks("Scatter", 5), (4, 4, 15 * 64)),
    ],
)
async def test_the_most_rounds_messages_and_bytes_of_16_ranks(forced, call, most):
    async def main(comm):
        return await measure(comm, lambda: call(comm))

    env = {"AIOMPI_ALGORITHMS": forced}
    costs = np.array(await simulate(main, ranks=16, hosts=1, latency=LATENCY, env=env))
    assert tuple(costs.max(axis=0)) == most


async def test_no_root_deals_with_more_than_log_ranks_messages():
    def messages():
        counts = MPI.stats().items()
        return sum(n for key, n in counts if key.endswith(("coll.sends", "coll.receives")))

    async def main(comm):
        one, each = np.ones(1), np.ones(comm.size)
        calls = [
            lambda: comm.Gatherv(one, each),
            lambda: comm.Scatterv(each, one),
            lambda: comm.Gather(one, each),
            lambda: comm.Scatter(each, one),
            lambda: comm.Reduce(one, one.copy()),
            lambda: comm.gather(comm.rank),
            lambda: comm.scatter(range(comm.size)),
            lambda: comm.reduce(1),
        ]
        counts = []
        for call in calls:
            before = messages()
            await call()
            counts.append(messages() - before)
        return counts

    assert (await simulate(main, ranks=64, hosts=1))[0] == [6] * 8


async def test_only_one_rank_of_each_host_talks_to_other_hosts():
    async def main(comm):
        await comm.Barrier()
        await comm.Bcast(np.ones(4))
        await comm.Reduce(np.ones(4), np.ones(4))
        await comm.Allreduce(MPI.IN_PLACE, np.ones(4))
        one, each = np.ones(2), np.ones(2 * comm.size)
        for form in "", "v":
            await getattr(comm, f"Gather{form}")(one, each)
            await getattr(comm, f"Scatter{form}")(each, one)
            await getattr(comm, f"Allgather{form}")(one, each)
            await getattr(comm, f"Alltoall{form}")(each, each.copy())
        await comm.Reduce_scatter_block(each, one)
        for call in comm.gather, comm.scatter, comm.allgather, comm.alltoall:
            await call(list(each[::2]))
        peers = comm._known().owner.connections.peers.values()
        return {peer.identity.rank for peer in peers if peer.vc is not None}

    partners = await simulate(main, ranks=24, hosts=[rank % 4 for rank in range(24)])
    abroad = [rank for rank, others in enumerate(partners) if {o % 4 for o in others} != {rank % 4}]
    assert abroad == [0, 1, 2, 3]


async def test_only_the_last_rank_of_each_host_talks_to_other_hosts_in_a_scan():
    async def main(comm):
        await comm.Scan(np.ones(4), np.ones(4))
        await comm.exscan(1)
        peers = comm._known().owner.connections.peers.values()
        return {peer.identity.rank // 4 for peer in peers if peer.vc is not None}

    hosts = await simulate(main, ranks=12, hosts=[rank // 4 for rank in range(12)])
    assert [rank for rank, others in enumerate(hosts) if others != {rank // 4}] == [3, 7, 11]
