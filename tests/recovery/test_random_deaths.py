"""Seeded simulations in which ranks die between any two frames that they send."""

import random
from collections import Counter

import numpy as np
import pytest

import aiompi as MPI
from aiompi.comm.base import current_rank
from aiompi.testing import simulate

ROUNDS = 2


def doom(frames, notes, phase):
    """Kill this rank after it has sent so many frames: the rest of that turn is lost."""
    member = current_rank()
    transport = member.transport
    send = transport.send

    def counted(*frame):
        nonlocal frames
        frames -= 1
        if frames == -1:
            notes.append(phase[0])
            scheduler = member.simulation.scheduler
            scheduler.at(scheduler.now, member.simulation.kill, member.number)
        return frames < 0 or send(*frame)

    transport.send = counted
    return lambda: frames < 0


async def collective(comm, kind, me, members):
    """Run one, and check its result: a failure must never pass for a success."""
    if kind == 0:
        assert await comm.allreduce(1 << me) == sum(1 << each for each in members)
    elif kind == 1:
        assert await comm.bcast(me, comm.size - 1) == members[-1]
    elif kind == 2:
        assert await comm.alltoall([me] * comm.size) == members
    elif kind == 3:
        assert await comm.scan(me) == sum(members[: comm.rank + 1])
    else:
        assert await comm.gather(me) == (None if comm.rank else members)


async def survive(comm, seed, fates, histories, notes):
    me, phase, history = comm.rank, [None], histories[comm.rank]
    is_dead = doom(fates[me], notes, phase) if me in fates else lambda: False

    def record(outcome):
        if not is_dead():
            history.append(outcome)

    members = list(range(comm.size))
    for step in range(ROUNDS):
        phase[0], flag = "collective", ~(2 << me)
        try:
            await collective(comm, (seed + step) % 5, me, members)
        except (MPI.ProcFailedError, MPI.RevokedError):
            flag &= ~1
            if seed % 2:
                comm.Revoke()
        phase[0] = "Agree" if comm.rank else "Agree, as leader"
        try:
            record((await comm.Agree(flag), []))
        except MPI.ProcFailedError as error:
            record((error.flag, error.ranks))
        phase[0] = "Shrink" if comm.rank else "Shrink, as leader"
        old, comm = comm, await comm.Shrink()
        old.free() if step else None
        members = comm.group.Translate_ranks(None, MPI.COMM_WORLD.group)
        record(members)
    return True


@pytest.mark.parametrize("first", range(0, 1000, 250))
@pytest.mark.slow
async def test_survivors_agree_whenever_ranks_die(first):
    notes = []
    for seed in range(first, first + 250):
        draw = random.Random(seed)
        size = draw.randint(2, 6)
        # The lowest ranks lead, so in half of the runs it is they who die, one after the other.
        count = draw.randint(1, size - 1)
        doomed = range(count) if draw.random() < 0.5 else draw.sample(range(size), count)
        fates = {rank: draw.randrange(12 if rank else 6 * size) for rank in doomed}
        histories = [[] for _ in range(size)]
        arguments = (survive, seed, fates, histories, notes)
        results = await simulate(*arguments, ranks=size, seed=seed, on_failure="continue")
        survivors = [rank for rank in range(size) if results[rank] is True]
        assert set(survivors) >= set(range(size)) - fates.keys(), seed
        agreed = max(histories, key=len)
        assert len(agreed) == 2 * ROUNDS, seed
        for history in histories:  # also what a rank was told before it died
            assert history == agreed[: len(history)], seed
        lasting = [rank for rank in survivors if len(histories[rank]) == len(agreed)]
        for (flag, _), members in zip(agreed[::2], agreed[1::2], strict=True):
            assert set(lasting) <= set(members), seed
            assert not any(flag & 2 << rank for rank in lasting), seed
    deaths = Counter(notes)
    assert len(deaths) == 5
    assert min(deaths.values()) >= 10, deaths


async def use_a_window(comm, epoch, fates):
    rank, size = comm.rank, comm.size
    left, right, data = (rank - 1) % size, (rank + 1) % size, np.ones(1, int)
    is_dead = doom(fates[rank], [], [None]) if rank in fates else lambda: False
    named = []
    try:
        async with MPI.Win.Allocate(8, comm=comm) as win:
            if epoch == "fence":
                await win.Fence()
                await win.Put(data, right)
                await win.Fence()
            elif epoch == "lock":
                async with win.locked(0):
                    await win.Accumulate(data, 0)
            else:
                await win.Post(comm.group.Incl([left]))
                await win.Start(comm.group.Incl([right]))
                await win.Put(data, right)
                await win.Complete()
                await win.Wait()
    except MPI.ProcFailedError as error:
        named = error.ranks
    known = comm.Get_failed().Translate_ranks(None, comm.group)
    await comm.Shrink()
    return None if is_dead() else (named, known)


@pytest.mark.parametrize("epoch", ["fence", "lock", "post"])
@pytest.mark.slow
async def test_the_users_of_a_window_hear_of_the_death_and_not_of_who_gave_up(epoch, caplog):
    errors = 0
    for seed in range(30):
        draw = random.Random(seed)
        size = draw.randint(4, 7)
        fates = {draw.randrange(size): draw.randrange(10)}
        options = {"ranks": size, "seed": seed, "on_failure": "continue"}
        results = await simulate(use_a_window, epoch, fates, **options)
        for rank in set(range(size)) - fates.keys():
            named, known = results[rank]
            assert set(named) <= set(known) <= fates.keys(), seed
            errors += bool(named)
    assert errors > 30
    assert "notice" not in caplog.text  # the library's own messages are no loss of the user's


async def test_nobody_waits_in_a_fence_for_a_rank_whose_last_one_failed():
    async def main(comm, frames, passed):
        win = await MPI.Win.Allocate(8, comm=comm)
        await comm.Agree(1)
        if comm.rank == 0:
            doom(frames, [], [None])
        with pytest.raises(MPI.ProcFailedError):  # noqa: PT012
            for _ in range(10):
                await win.Fence()
                passed[comm.rank] += 1
        await comm.Shrink()

    uneven = 0
    for seed in range(20):
        passed = [0] * 8
        await simulate(main, seed % 7, passed, ranks=8, seed=seed, on_failure="continue")
        uneven += len(set(passed[1:])) > 1
    assert uneven
