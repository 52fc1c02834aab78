"""Tags that are refused, and tags that are retired once no rank uses them."""

import asyncio
import contextlib
import os
import random

import numpy as np
import pytest

import aiompi as MPI
from aiompi.recovery.state import Recovery
from aiompi.testing import kill, simulate


def refuse(comm, times=1):
    for _ in range(times):
        with pytest.raises(TypeError, match="tag is an int or a str"):
            comm.allreduce(1, tag=None)


@pytest.mark.parametrize("refusals", [(1, 0, 0), (0, 1, 1), (2, 1, 1), (1, 257, 1)])
async def test_ranks_with_different_counts_of_refused_tags_never_pair_up(refusals):
    async def main(comm):
        refuse(comm, refusals[comm.rank])
        for tag in 0, 0, "other":
            with pytest.raises(MPI.MismatchError, match="more calls refused for a bad tag"):
                await comm.allreduce(1, tag=tag)
        return await (await comm.Shrink()).allreduce(1)

    assert await simulate(main, ranks=3) == [3] * 3


@pytest.mark.parametrize("late", [0, 1])
async def test_a_rank_that_waits_for_a_refused_call_gets_an_error(late):
    async def main(comm):
        if comm.rank == 0:
            await asyncio.sleep(late)
            refuse(comm)
        else:
            with pytest.raises(MPI.MismatchError, match="rank 0 has had more calls refused"):
                await comm.allreduce(1, tag="meant")
        await comm.Agree(1)

    await simulate(main, ranks=4)


async def test_a_tag_that_all_ranks_refuse_does_no_harm():
    async def main(comm):
        request = await comm.iallreduce(1)
        await asyncio.sleep(comm.rank)
        refuse(comm)
        return await comm.bcast(comm.rank), await comm.allreduce(2), await request

    assert await simulate(main, ranks=5) == [(0, 10, 5)] * 5


async def test_a_refused_agreement_is_counted_too():
    async def main(comm):
        if comm.rank == 0:
            with pytest.raises(TypeError, match="tag is an int or a str"):
                await comm.Agree(1, tag=None)
        with pytest.raises(MPI.MismatchError, match="refused for a bad tag"):
            await comm.Agree(1)

    await simulate(main, ranks=2)


@pytest.mark.parametrize("two", [False, True])
async def test_a_refused_group_is_counted_too(two):
    def create(comm, ours):
        if two:
            return MPI.Intercomm.Create_from_groups(ours, 0, comm.group.Excl([comm.rank]), 0)
        return comm.Create_group(ours and comm.group)

    async def main(comm):
        for culprit in range(2):
            if comm.rank == culprit:
                with pytest.raises(TypeError):
                    create(comm, None)
            if culprit == 0:
                with pytest.raises(MPI.MismatchError, match="1 refused for a bad group"):
                    await create(comm, MPI.COMM_SELF.group)
        await (await create(comm, MPI.COMM_SELF.group)).Barrier()

    await simulate(main, ranks=2)


async def test_a_refused_error_handler_counts_as_a_refused_group():
    async def main(comm):
        if comm.rank == 0:
            with pytest.raises(MPI.MPIError):
                MPI.Intracomm.Create_from_group(comm.group, errhandler="none")
        with pytest.raises(MPI.MismatchError, match="1 refused"):
            await MPI.Intracomm.Create_from_group(comm.group)

    await simulate(main, ranks=2)


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setattr("aiompi.collectives.tags.RETIRE_AFTER", 4)
    monkeypatch.setattr("aiompi.collectives.tags.ENTRIES_PER_MESSAGE", 3)


def tags_kept(comm):
    context = comm._known()
    return len((context.both or context).collectives.calls_made())


async def test_the_counters_of_old_tags_are_dropped():
    async def main(comm):
        for tag in range(3300):
            await comm.Barrier(tag=tag)
        return tags_kept(comm)

    assert max(await simulate(main, ranks=2)) < 2200


@pytest.mark.usefixtures("often")
@pytest.mark.parametrize("ranks", [1, 2, 5])
@pytest.mark.parametrize("seed", range(2))
async def test_tags_are_retired_and_used_again_while_other_calls_go_on(ranks, seed):
    async def request(comm, tag, turn, dice):
        root = turn % comm.size
        await asyncio.sleep(dice.random() * 1e-4)
        if turn % 5 == 0:
            own = await comm.Dup(tag=tag)
            assert await own.allreduce(turn) == turn * comm.size
            made.append(own._known().id)
            own.Free()
        elif turn % 5 == 1:
            calls = [comm.bcast((turn, step, comm.rank), root, tag=tag) for step in range(3)]
            assert await asyncio.gather(*calls) == [(turn, step, root) for step in range(3)]
        elif turn % 5 == 2:
            total = np.full(3000, turn)
            await (await comm.Iallreduce(MPI.IN_PLACE, total, tag=tag))
            assert (total == turn * comm.size).all()
        elif turn % 5 == 3:
            own, started = await comm.Idup(tag=tag)
            assert own.size == comm.size
            await started
            own.Free()
        elif comm.rank == root:
            comm.allgather(1, tag=tag).close()
        else:
            with pytest.raises(MPI.MPIError, match="cancelled its call"):
                await comm.allgather(1, tag=tag)

    async def serve(comm, worker):
        dice = random.Random(comm.rank * 10 + worker)
        for turn in range(40):
            await request(comm, f"{worker} {turn % 13}", turn + worker, dice)

    async def main(comm):
        early = await comm.iallreduce(1, tag="slow") if comm.rank == 0 else None
        await asyncio.gather(*(serve(comm, worker) for worker in range(3)))
        assert await (early or comm.allreduce(1, tag="slow")) == comm.size
        for tag in range(60):
            await comm.Barrier(tag=tag)
        return tags_kept(comm)

    made = []
    env = {"AIOMPI_SLICE_SIZE": "8192"}
    assert max(await simulate(main, ranks=ranks, seed=seed, env=env)) < 30
    assert len(set(made)) == len(made) // ranks


@pytest.mark.usefixtures("often")
async def test_tags_are_retired_between_two_groups():
    async def main(comm):
        half = await comm.Split(comm.rank % 2)
        both = await half.Create_intercomm(0, comm, 1 - comm.rank % 2)
        for tag in range(60):
            assert await both.allreduce(tag, tag=tag) == 2 * tag
        return tags_kept(both)

    assert max(await simulate(main, ranks=4)) < 30


@pytest.mark.usefixtures("often")
@pytest.mark.parametrize("frees", [False, True])
@pytest.mark.parametrize("root", [0, 1])
async def test_a_root_may_run_ahead_and_go_while_tags_are_being_retired(root, frees):
    async def main(comm, calls):
        own = await comm.Dup()
        for tag in range(calls):
            await asyncio.sleep(1e-5 * comm.rank)
            assert await own.bcast(tag if comm.rank == root else None, root, tag=tag) == tag
        if frees:
            own.Free()
            await comm.Barrier()

    for calls in range(5, 14):
        await simulate(main, calls, ranks=3, seed=calls)


BLOCKING = """
import asyncio, os, sys, aiompi as MPI
async def main(comm):
    for tag in range(1, 1024):
        await comm.bcast(tag, tag=tag)
    await comm.alltoall([0] * comm.size)
    if comm.rank == 0:
        await comm.bcast(0, tag="last before the exchange")
        await comm.gather(0, root=1, tag="begins the exchange")
        await comm.bcast(0, tag=1)
        os.close(os.open(sys.argv[1], os.O_RDONLY))  # blocks the loop until rank 1 is done
        return
    table = comm._known().collectives.tag_table()
    while table.answer is None and not table.epoch:
        await asyncio.sleep(0.001)
    await comm.bcast(None, tag="last before the exchange")
    await comm.gather(0, root=1, tag="begins the exchange")
    await comm.bcast(None, tag=1)
    if comm.rank == 1:
        os.close(os.open(sys.argv[1], os.O_WRONLY))
MPI.run(main)
"""


def test_a_rank_that_computes_holds_up_no_call_that_it_has_finished(launcher, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    program = launcher.write(BLOCKING)
    job = launcher.run("-n", 3, "--timeout", 20, program, tmp_path / "fifo")
    assert (job.returncode, job.err) == (0, "")


@pytest.mark.usefixtures("often")
async def test_a_timeout_while_tags_are_being_retired_leaves_no_unmatched_message(monkeypatch):
    monkeypatch.setattr("aiompi.collectives.tags.TagTable._decide", lambda table: None)

    async def main(comm):
        if comm.rank == 1:
            for tag in range(1, 7):
                await comm.bcast(tag, root=1, tag=tag)
            await asyncio.sleep(3)
            return
        for tag in range(1, 6):
            await asyncio.sleep(0.1)
            await comm.bcast(None, root=1, tag=tag)
        if comm.rank == 0:
            await asyncio.sleep(2)
            await comm.bcast(None, root=1, tag=6)
        else:
            await asyncio.sleep(0.1)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(comm.bcast(None, root=1, tag=6), 1)

    await simulate(main, ranks=3)


@pytest.mark.usefixtures("often")
@pytest.mark.parametrize("victim", [0, 1])
async def test_a_death_while_tags_are_being_retired_leaves_no_rank_waiting(victim):
    async def main(comm, delay):
        if comm.rank == 2:
            asyncio.get_running_loop().call_later(delay, kill, victim)
        for tag in range(16):
            with contextlib.suppress(MPI.ProcFailedError):
                assert await comm.allreduce(tag, tag=tag) == 4 * tag
        await asyncio.sleep(1)
        return await (await comm.Shrink()).allreduce(1)

    for step in range(12):
        delay = 7e-4 + step * 5e-5
        results = await simulate(main, delay, ranks=4, latency=1e-4, on_failure="continue")
        assert results.count(3) == 3


@pytest.mark.parametrize("victim", [None, 0, 1])
async def test_the_tags_of_agreements_are_retired_too_whoever_dies(monkeypatch, victim):
    monkeypatch.setattr("aiompi.recovery.numbering.RETIRE_AFTER", 3)

    async def serve(comm, worker):
        dice, seen = random.Random(comm.rank * 10 + worker), []
        for turn in range(16):
            await asyncio.sleep(dice.random() * 1e-4)
            tag = f"{worker} {turn % 7}"
            if turn % 3 == 0:
                seen.append((await comm.Shrink(tag=tag))._known().id)
                continue
            try:
                flag = await comm.Agree(turn | 1 << 8 + comm.rank, tag=tag)
            except MPI.ProcFailedError as error:
                flag = error.flag
            assert flag == turn
        return seen

    async def main(comm, delay):
        if comm.rank == 2 and victim is not None:
            asyncio.get_running_loop().call_later(delay, kill, victim)
        made = await asyncio.gather(serve(comm, 0), serve(comm, 1))
        context = comm._known()
        assert len(Recovery.of(context.owner).numberings[context].following) < 10
        return (*made[0], *made[1])

    for seed in range(4):
        results = await simulate(main, 3e-4 * (seed + 1), ranks=4, seed=seed, on_failure="continue")
        assert len(set(results[2])) == 12
        assert results.count(results[2]) == 4 - (victim is not None)
