"""The contract of Revoke, Agree and Shrink, call by call, in the simulator."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import kill, simulate

LARGE = 1 << 20


def simulated(ranks):
    return pytest.mark.ranks(ranks, simulate=True, on_failure="continue")


def world_ranks(group):
    return group.Translate_ranks(None, MPI.COMM_WORLD.group)


@simulated([1, 2, 7])
async def test_agree_gives_the_and_of_all_flags(comm):
    assert await comm.Agree(~(1 << comm.rank)) == -1 << comm.size
    assert await comm.Agree(np.bool_(comm.rank > 0)) == 0
    flag = np.array([0xFF ^ 1 << comm.rank], "i")
    assert await (await comm.Iagree(flag)) is None
    assert flag[0] == 0xFF >> comm.size << comm.size


@simulated(4)
async def test_agreements_match_by_tag_and_in_the_order_of_their_calls(comm):
    tags = ["a", "b"][:: 1 if comm.rank % 2 else -1]
    calls = {tag: [comm.Agree(flag, tag=tag) for flag in (ord(tag), 3)] for tag in tags}
    found = await asyncio.gather(*reversed(calls["a"] + calls["b"]))
    assert found == [3, ord("b"), 3, ord("a")]


@simulated(5)
async def test_agree_raises_everywhere_until_every_rank_has_acknowledged_a_death(comm):
    if comm.rank == 0:
        kill(0)
    for ready in [comm.rank != 3, True]:
        with pytest.raises(MPI.ProcFailedError, match=r"rank 0 died.*Ack_failed") as caught:
            await comm.Agree(6 if comm.rank == 2 else 7)
        assert (caught.value.ranks, caught.value.flag) == ([0], 6)
        assert world_ranks(comm.Get_failed()) == [0]
        assert comm.Ack_failed(int(ready)) == ready
    assert await comm.Agree(5) == 5


@simulated(3)
async def test_a_rank_that_left_is_named_by_agree_and_dropped_by_shrink(comm):
    if comm.rank == 0:
        return
    with pytest.raises(MPI.PeerLeftError, match="rank 0 has left") as caught:
        await comm.Agree(1)
    assert caught.value.flag == 1
    assert comm.Get_failed().size == 0
    assert world_ranks((await comm.Shrink()).group) == [1, 2]


@simulated(3)
async def test_a_mistake_on_one_rank_fails_the_agreement_on_all(comm):
    mistakes = [
        (lambda: comm.Agree("yes"), TypeError, "flag is 'yes'"),
        (lambda: comm.Agree(1 << 63), ValueError, "give an int of 64 bits"),
        (lambda: comm.Iagree(1), TypeError, "a buffer of one integer"),
        (lambda: comm.Iagree(np.ones(1)), TypeError, "a buffer of one integer"),
        (comm.Shrink, MPI.MismatchError, "rank 0 called Agree, but rank 1 Shrink"),
    ]
    for mistake, kind, words in mistakes:
        with pytest.raises(kind if comm.rank == 1 else MPI.MismatchError, match=words):
            await (mistake() if comm.rank == 1 else comm.Agree(1))
    assert await comm.Agree(1) == 1


@simulated(3)
@pytest.mark.parametrize("started", [False, True])
async def test_a_cancelled_agree_still_counts_and_a_cancelled_shrink_revokes(comm, started):
    if comm.rank == 0:
        for call in [comm.Agree(2), comm.Shrink()]:
            task = asyncio.ensure_future(call)
            if started:
                await asyncio.sleep(0)
            assert task.cancel()
            await asyncio.wait([task])
    await comm.barrier()
    if comm.rank:
        assert await comm.Agree(3) == 2
        with pytest.raises(MPI.RevokedError):
            await (await comm.Shrink()).barrier()
    await comm.barrier()


@simulated(6)
async def test_shrink_keeps_the_order_and_drops_the_topology(comm):
    grid = await (await comm.Split(0, -comm.rank)).Create_cart([2, 3])
    await comm.Agree(1)
    if comm.rank == 4:
        kill(4)
    smaller, request = await grid.Ishrink()
    await request
    assert type(smaller) is MPI.Intracomm
    assert await smaller.allgather(comm.rank) == [5, 3, 2, 1, 0]
    assert (world_ranks(grid.Get_failed()), smaller.Get_failed().size) == ([4], 0)


@simulated(6)
async def test_an_intercommunicator_agrees_on_the_remote_flags_and_shrinks_both_groups(comm):
    side = comm.rank % 2
    inter = await (await comm.Split(side)).Create_intercomm(0, comm, 1 - side)
    assert await inter.Agree(0b111 ^ 1 << side) == 0b111 ^ 1 << (1 - side)
    await inter.Agree(1)
    if comm.rank == 3:
        inter.Revoke()
        kill(3)
    with pytest.raises(MPI.RevokedError):
        await inter.recv(source=0)
    with pytest.raises(MPI.RevokedError):
        await inter.barrier()
    with pytest.raises(MPI.ProcFailedError) as caught:
        await inter.Agree(1)
    assert caught.value.ranks == ([] if side else [1])
    inter.Ack_failed()
    assert await inter.Agree(1) == 1
    assert await (await inter.Shrink()).allgather(comm.rank) == ([0, 2, 4] if side else [1, 5])


@simulated(3)
async def test_revoke_fails_what_is_pending_and_what_comes_later_and_nothing_else(comm):
    dup, right = await comm.Dup(), (comm.rank + 1) % 3
    await dup.send("dropped", right, 1)
    pending = [
        await dup.irecv(tag=9),
        await dup.Isend(bytes(LARGE), right, 2),
        await dup.issend("never taken", right, 3),
        await dup.Iallreduce(np.ones(LARGE), np.empty(LARGE), tag=comm.rank),
        asyncio.ensure_future(dup.probe(tag=9)),
        asyncio.ensure_future(dup.Create_group(dup.group, tag=comm.rank)),
    ]
    spared = await comm.irecv()
    await comm.barrier()
    assert comm.rank or not dup.Is_revoked()
    if comm.rank == 0:
        dup.Revoke()
        dup.Revoke()
    for request in pending:
        with pytest.raises(MPI.RevokedError, match="revoked") as caught:
            await request
        assert caught.value.Get_error_class() == MPI.ERR_REVOKED
    for call in [
        *(dup.send(1, right), dup.Send(b"x", right), dup.bsend(1, right), dup.recv(tag=1)),
        *(dup.sendrecv(1, right), dup.mprobe(), anext(dup.messages()), dup.Bcast(bytearray(1))),
        *(dup.barrier(), dup.allreduce(1), dup.Dup(), dup.Split()),
    ]:
        with pytest.raises(MPI.RevokedError):
            await call
    with pytest.raises(MPI.RevokedError):
        dup.iprobe()
    assert (dup.Is_revoked(), comm.Is_revoked(), await dup.Agree(1)) == (True, False, 1)
    await comm.send("spared", right)
    assert await spared == "spared"
    assert await (await dup.Shrink()).allreduce(1) == 3


@pytest.mark.ranks(1, simulate=True)
async def test_a_revoked_communicator_of_one_rank_refuses_too(comm):
    dup = await comm.Dup()
    dup.Revoke()
    for call in [dup.barrier(), dup.bcast(1), dup.send(1, 0)]:
        with pytest.raises(MPI.RevokedError):
            await call


@pytest.mark.parametrize("ending", ["dies", "leaves", "frees"])
async def test_a_revocation_reaches_everyone_past_ranks_that_are_gone(ending):
    async def main(comm):
        dup = await comm.Dup()
        await comm.Agree(1)
        if comm.rank in (6, 7, 9, 13):  # all that rank 5 would tell
            dup.Free()
            return kill(comm.rank) if ending == "dies" else await asyncio.sleep(ending == "frees")
        if comm.rank == 5:
            dup.Revoke()
            return kill(5) if ending == "dies" else dup.Free()
        with pytest.raises(MPI.RevokedError):
            await dup.recv(source=comm.rank)
        return True

    for seed in range(10):
        results = await simulate(main, ranks=16, seed=seed, on_failure="continue")
        assert results.count(True) == 11


async def test_a_revocation_waits_for_a_rank_that_has_yet_to_make_the_communicator():
    async def main(comm):
        smaller, request = await comm.Ishrink()
        await request
        if comm.rank == 0:
            smaller.Revoke()
        with pytest.raises(MPI.RevokedError):
            await smaller.recv(source=comm.rank)

    for seed in range(20):
        await simulate(main, ranks=6, seed=seed)


async def test_an_agreement_result_longer_than_a_frame_arrives_whole():
    async def main(comm):
        with pytest.raises(MPI.MPIError, match=r"x{5000}"):
            await comm.Agree("x" * 5000 if comm.rank else 1)

    await simulate(main, ranks=2, env={"AIOMPI_RING_SIZE": "4K"})


async def test_a_deadlock_report_says_whom_an_agreement_waits_for():
    async def main(comm):
        await (comm.recv(source=0) if comm.rank == 2 else comm.Agree(1))

    with pytest.raises(MPI.DeadlockError, match=r"Agree\(tag=0, call 1\) on rank 0, .* rank 2"):
        await simulate(main, ranks=3)


@simulated(4)
async def test_a_collective_that_meets_a_known_death_posts_no_more_receives(comm):
    await comm.Agree(1)
    if comm.rank == 0:
        kill(0)
    await comm.wait_failed()
    # Rank 1's first source is the dead one, and no other rank has called yet.
    if comm.rank != 1:
        await comm.recv(source=1)
    with pytest.raises(MPI.ProcFailedError, match="rank 0 died"):
        await comm.alltoall([comm.rank] * 4)
    for dest in (2, 3) if comm.rank == 1 else ():
        await comm.send("failed", dest)


@simulated(2)
async def test_wait_failed_refuses_what_is_no_list_of_ranks(comm):
    for known in [1, None, comm.Get_failed(), ["1"]]:
        with pytest.raises(TypeError, match=r"wait_failed on rank \d: known"):
            await comm.wait_failed(known)
    with pytest.raises(ValueError, match="known=2 is no rank"):
        await comm.wait_failed([2])


@simulated(3)
async def test_a_collective_that_is_cancelled_after_a_death_names_the_death(comm):
    await comm.Agree(1)
    if comm.rank == 1:
        kill(1)
    elif comm.rank == 0:
        await comm.wait_failed()
        comm.bcast("never sent").close()
    else:
        with pytest.raises(MPI.ProcFailedError, match="cancelled its call, after rank 1 died"):
            await comm.bcast(None)
    await comm.Shrink()


@simulated(2)
async def test_an_error_from_a_users_operation_makes_nobody_dead(comm):
    def fail(left, right):
        raise MPI.ProcFailedError("in another communicator", [0, 1])

    with pytest.raises(MPI.ProcFailedError):
        await comm.allreduce(1, fail)
    assert await comm.Agree(1) == 1
