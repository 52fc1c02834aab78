"""Seeded simulations in which ranks die between any two frames that they send."""

import random
from collections import Counter

import pytest

import aiompi as MPI
from aiompi.comm.facet import current_rank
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
            scheduler = member.run.scheduler
            scheduler.at(scheduler.now, member.run.kill, member.number)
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
