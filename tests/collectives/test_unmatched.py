"""Mismatches in which ranks only send: a later call raises the error, or else the leave does."""

import asyncio
import contextlib
import itertools

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate


def ones(length=2):
    return np.ones(length)


def rooted(root):
    return {
        f"Bcast {root}": lambda c: c.Bcast(ones(), root),
        f"bcast {root}": lambda c: c.bcast(1, root),
        f"Reduce {root}": lambda c: c.Reduce(ones(), ones(), root=root),
        f"reduce {root}": lambda c: c.reduce(1, root=root),
        f"Gather {root}": lambda c: c.Gather(ones(), ones(2 * c.size), root),
        f"Gatherv {root}": lambda c: c.Gatherv(ones(), ones(2 * c.size), root),
        f"gather {root}": lambda c: c.gather(1, root),
        f"Scatter {root}": lambda c: c.Scatter(ones(2 * c.size), ones(), root),
        f"Scatterv {root}": lambda c: c.Scatterv(ones(2 * c.size), ones(), root),
        f"scatter {root}": lambda c: c.scatter(range(c.size), root),
    }


CALLS = {
    **rooted(0),
    **rooted(1),
    "Scan": lambda c: c.Scan(ones(), ones()),
    "Exscan": lambda c: c.Exscan(ones(), ones()),
    "scan": lambda c: c.scan(1),
    "exscan": lambda c: c.exscan(1),
    "Barrier": lambda c: c.Barrier(),
    "Allreduce": lambda c: c.Allreduce(ones(), ones()),
    "allgather": lambda c: c.allgather(1),
    "Alltoallv": lambda c: c.Alltoallv(ones(c.size), ones(c.size)),
    "Reduce_scatter_block": lambda c: c.Reduce_scatter_block(ones(c.size), ones(1)),
}


async def raises_mismatch(call):
    try:
        await call
    except MPI.MismatchError:
        return True
    return False


async def test_every_pair_of_different_calls_is_noticed_by_the_next_call():
    async def main(comm):
        for pair in itertools.permutations(CALLS, 2):
            noticed = await raises_mismatch(CALLS[pair[comm.rank]](comm))
            noticed |= await raises_mismatch(comm.Barrier())
            assert await comm.allreduce(noticed), pair

    await simulate(main, ranks=2)


@pytest.mark.parametrize("ranks", [2, 3, 6])
@pytest.mark.parametrize("ending", ["returns", "frees", "frees later", "waits"])
async def test_an_unmatched_message_that_no_call_follows_fails_the_leave(ranks, ending):
    async def main(comm):
        own = await comm.Dup() if "frees" in ending else comm
        await asyncio.sleep(1 - asyncio.get_running_loop().time())  # so that all send at once
        await own.bcast(1, root=comm.rank)
        if ending in ("waits", "frees later"):
            await asyncio.sleep(1)
        if own is not comm:
            own.Free()

    for seed in range(4):
        with pytest.raises(MPI.MismatchError, match=r"rank \d called bcast.*, but"):
            await simulate(main, ranks=ranks, seed=seed)


async def test_an_unmatched_message_raises_once_with_both_calls_whatever_the_next_tag():
    async def main(comm):
        await (comm.Bcast(ones(), 0) if comm.rank == 0 else comm.Reduce(ones(), None, root=0))
        with pytest.raises(MPI.MismatchError) as caught:
            await comm.Barrier(tag="other")
        assert "rank 0 called Bcast(2 x float64, root=0), but rank 1 called Reduce(" in str(
            caught.value
        )
        return await comm.allreduce(1)

    assert await simulate(main, ranks=2) == [2, 2]


@pytest.mark.parametrize("constructor", ["Dup", "Split"])
async def test_no_rank_waits_if_a_constructor_raises_for_an_unmatched_message(constructor):
    async def main(comm):
        # Ranks 0 and 1 send to each other, and rank 2 gets what it expects from rank 0.
        await (comm.reduce(1, root=0) if comm.rank == 1 else comm.bcast(1, root=0))
        with pytest.raises(MPI.RevokedError if comm.rank == 2 else MPI.MismatchError):
            await (await getattr(comm, constructor)()).Barrier()
        await comm.Barrier()

    await simulate(main, ranks=3, hosts=1, latency=1e-3)


@pytest.mark.parametrize("other", ["none", "another tag", "freed"])
async def test_a_call_that_its_receiver_never_makes_fails_the_leave(other):
    async def main(comm):
        if other == "freed":
            comm = await comm.Dup()
            await comm.Barrier()
        if comm.rank == 0:
            await comm.bcast(1)
        elif other == "another tag":
            await comm.bcast(1, root=1, tag=5)
        await asyncio.sleep(1)
        if other == "freed":
            comm.Free()

    with pytest.raises(MPI.MismatchError, match="made no such call in its place"):
        await simulate(main, ranks=2)


@pytest.mark.parametrize("frees", [False, True])
@pytest.mark.parametrize("why", ["cancelled", "failed", "revoked", "timed out", "many"])
async def test_the_messages_of_calls_that_ended_badly_are_dropped_quietly(why, frees):
    async def main(comm):
        own = await comm.Dup()
        await asyncio.sleep(1 - asyncio.get_running_loop().time())
        for _ in range(100 if why == "many" else 1):
            if comm.rank == 0 and why == "timed out":
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(own.scan(1), 0.01)
                    await asyncio.wait_for(own.Barrier(), 0.01)
            elif comm.rank == 0:
                with contextlib.suppress(MPI.MPIError):
                    await own.bcast(1)
            elif why == "revoked":
                await asyncio.sleep(0.1)
                own.Revoke()
            elif why == "failed":
                with pytest.raises(ValueError, match="root=9"):
                    await own.bcast(1, root=9)
            elif why != "timed out":
                own.bcast(1).close()
        if frees:
            own.Free()
        await asyncio.sleep(1)
        await comm.Barrier()

    await simulate(main, ranks=3)


async def test_after_a_death_ranks_may_stop_at_different_calls():
    async def main(comm):
        if comm.rank == 0:
            await comm.bcast(1)
            await asyncio.sleep(1)
            kill(2)
        await asyncio.sleep(2)

    assert (await simulate(main, ranks=3, on_failure="continue"))[:2] == [None, None]


@pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=20)
async def test_on_real_processes_some_rank_raises_by_the_end_of_its_leave(comm):
    await comm.Barrier()
    noticed = await raises_mismatch(comm.bcast(1, root=comm.rank))
    noticed |= await raises_mismatch(MPI.leave())
    async with MPI.world() as again:
        assert await again.allreduce(noticed)
