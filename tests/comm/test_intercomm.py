"""Making intercommunicators, and what can be made from them."""

import asyncio

import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks(5, simulate=True)

EVEN, ODD = [0, 2, 4], [1, 3]


def sides(comm):
    return (ODD, EVEN) if comm.rank % 2 else (EVEN, ODD)


def groups(bridge):
    return bridge.group.Translate_ranks(), bridge.remote_group.Translate_ranks()


def connect(comm, half, tag=0):
    """The second rank of each half leads it."""
    return half.Create_intercomm(1, comm if half.rank == 1 else None, sides(comm)[1][1], tag)


async def bridge_of(comm):
    return await connect(comm, await comm.Split(comm.rank % 2))


async def test_it_knows_both_groups(comm):
    bridge = await bridge_of(comm)
    ours, theirs = sides(comm)
    assert (type(bridge), bridge.is_inter, bridge.is_intra) == (MPI.Intercomm, True, False)
    assert (bridge.rank, bridge.size, bridge.remote_size) == (
        comm.rank // 2,
        len(ours),
        len(theirs),
    )
    assert groups(bridge) == (ours, theirs)
    with pytest.raises(TypeError, match="another kind"):
        MPI.Intracomm(bridge)


async def test_ranks_in_calls_are_remote_ones(comm):
    bridge, theirs = await bridge_of(comm), sides(comm)[1]
    sends = [await bridge.isend(comm.rank, rank) for rank in range(len(theirs))]
    status = MPI.Status()
    for _ in theirs:
        assert await bridge.recv(status=status) == theirs[status.source]
    await MPI.Request.Waitall(sends)


async def test_the_leaders_leave_the_peer_communicators_messages_alone(comm):
    waiting = await comm.irecv()
    await bridge_of(comm)
    await comm.send("mine", comm.rank)
    assert await waiting == "mine"


async def test_calls_match_by_tag_and_in_the_order_of_their_calls(comm):
    half = await comm.Split(comm.rank % 2)
    tags = [1, 2] if comm.rank < 2 else [2, 1]
    calls = {(tag, n): connect(comm, half, tag) for tag in tags for n in range(2)}
    order = sorted(calls, reverse=comm.rank == 3)
    made = await asyncio.gather(*[calls[key] for key in order])
    heard = await asyncio.gather(
        *[each.allgather(key) for each, key in zip(made, order, strict=True)]
    )
    assert [set(keys) for keys in heard] == [{key} for key in order]


async def test_it_can_be_made_from_two_groups(comm):
    ours, theirs = (comm.group.Incl(ranks) for ranks in sides(comm))
    bridge = await MPI.Intercomm.Create_from_groups(ours, 0, theirs, 0)
    assert await bridge.allgather(comm.rank) == sides(comm)[1]
    assert not await MPI.Intercomm.Create_from_groups(ours, 0, MPI.GROUP_EMPTY, 0)
    with pytest.raises(MPI.MismatchError, match="led by"):
        await MPI.Intercomm.Create_from_groups(ours, 0, theirs, 1)
    with pytest.raises(ValueError, match="share no rank"):
        await MPI.Intercomm.Create_from_groups(ours, 0, comm.group, 0)


async def test_merge_puts_the_high_group_last(comm):
    bridge = await bridge_of(comm)
    for high, order in (
        (comm.rank % 2, EVEN + ODD),
        (comm.rank in EVEN, ODD + EVEN),
        (True, EVEN + ODD),
    ):
        merged = await bridge.Merge(high)
        assert type(merged) is MPI.Intracomm
        assert await merged.allgather(comm.rank) == order


async def test_a_duplicate_is_congruent_and_outlives_the_original(comm):
    bridge = await bridge_of(comm)
    duplicate = await bridge.Dup()
    assert bridge.Compare(duplicate) == MPI.CONGRUENT
    assert bridge.Compare(await bridge.Split(0, comm.rank * (comm.rank % 2 - 1))) == MPI.SIMILAR
    assert bridge.Compare(await comm.Split(comm.rank % 2)) == MPI.UNEQUAL
    bridge.Free()
    assert await duplicate.allgather(comm.rank) == sides(comm)[1]


async def test_split_pairs_the_ranks_of_one_colour(comm):
    pair = await (await bridge_of(comm)).Split(comm.rank // 2)
    assert type(pair) is MPI.Intercomm
    assert not pair if comm.rank == 4 else await pair.allgather(comm.rank) == [comm.rank ^ 1]


async def test_create_joins_a_part_of_each_side(comm):
    bridge = await bridge_of(comm)
    made = await bridge.Create(bridge.group.Incl([1] if comm.rank % 2 else [2, 0]))
    if comm.rank in (1, 2):
        assert not made
    else:
        assert await made.allgather(comm.rank) == ([4, 0] if comm.rank == 3 else [3])
    assert not await bridge.Create(bridge.group if comm.rank % 2 else MPI.GROUP_EMPTY)


async def test_ranks_of_one_side_must_agree(comm):
    bridge = await bridge_of(comm)
    with pytest.raises(MPI.MismatchError, match=r"rank 0 gave high=False, but .*2 gave high=True"):
        await bridge.Merge(comm.rank == 4)
    with pytest.raises(MPI.MismatchError, match=r"gave the group \[0\], but .* group \[1\]"):
        await bridge.Create(bridge.group.Incl([bridge.rank]))
    with pytest.raises(MPI.MPIError, match="high is 'yes'"):
        await bridge.Merge("yes" if comm.rank == 4 else False)
    assert (await bridge.Merge()).size == 5


async def test_a_bad_argument_on_one_rank_fails_both_groups(comm):
    half = await comm.Split(comm.rank % 2)
    with pytest.raises(MPI.MPIError, match="local_leader is 7; give 0 to 2"):
        await (half.Create_intercomm(7, comm, 3) if comm.rank == 4 else connect(comm, half))
    assert groups(await connect(comm, half)) == sides(comm)


async def test_ranks_that_name_different_leaders_fail_both_groups(comm):
    half = await comm.Split(comm.rank % 2)
    with pytest.raises(MPI.MismatchError, match=r"local_leader=0.*local_leader=1"):
        await (half.Create_intercomm(0, comm, 3) if comm.rank == 4 else connect(comm, half))
    assert groups(await connect(comm, half)) == sides(comm)


async def test_a_leader_that_cannot_reach_the_other_fails_its_group(comm):
    for peer, remote, words in (
        (None, 1, "give a Comm"),
        (comm, 5, "0 to 4"),
        (comm, 1, "local group"),
    ):
        with pytest.raises(MPI.MPIError, match=words):
            await comm.Create_intercomm(0, peer, remote)


async def test_groups_that_overlap_are_a_mismatch(comm):
    left = await comm.Split(0 if comm.rank <= 2 else MPI.UNDEFINED)
    right = await comm.Split(0 if comm.rank >= 2 else MPI.UNDEFINED, -comm.rank)
    calls = [
        each.Create_intercomm(0, comm, other) for each, other in ((left, 4), (right, 0)) if each
    ]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, MPI.MismatchError)
        assert "world ranks [2] are in both groups" in str(outcome)


@pytest.mark.parametrize("quitter", [2, 4], ids=["leader", "follower"])
async def test_a_call_cancelled_before_it_ran_fails_both_groups(comm, quitter):
    half = await comm.Split(comm.rank % 2)
    task = asyncio.create_task(connect(comm, half))
    if comm.rank == quitter:
        task.cancel()
    with pytest.raises(asyncio.CancelledError if comm.rank == quitter else MPI.MPIError):
        await task
    assert groups(await connect(comm, half)) == sides(comm)
