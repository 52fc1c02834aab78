"""After a `run_all` that failed or was cancelled, the next one sees nothing of it."""

import asyncio
import contextlib
import gc
import threading

import numpy as np
import pytest

import aiompi as MPI
from aiompi.core import scopes

teams, windows, kept = {}, {}, {}


def team():
    """The workers' communicator. Simulated ranks share this module."""
    return teams[MPI.COMM_WORLD.rank]


@contextlib.asynccontextmanager
async def pool_with_team(comm, **options):
    teams[comm.rank] = await comm.Split(0 if comm.rank else MPI.UNDEFINED)
    async with MPI.Pool(comm, **options) as pool:
        yield pool


async def bcast(value):
    return await team().bcast(value if team().rank == 0 else None)


async def several_tags(value):
    return [await team().bcast(value, tag=tag) for tag in (0, 0, 7, "seven")][-1]


async def allreduce(value):
    total = np.empty(30_000)
    await team().Allreduce(np.full(30_000, float(value)), total, MPI.MAX)
    return total[-1]


async def ibcast(value):
    return await (await team().ibcast(value))


async def agree(value):
    return await team().Agree(value)


async def duplicate(value):
    twin = await team().Dup()
    try:
        return await twin.bcast(value)
    finally:
        twin.Free()


async def create_group(value):
    return await (await team().Create_group(team().group)).bcast(value)


async def ring(value, length=1):
    comm = team()
    request = await comm.isend([value] * length, (comm.rank + 1) % comm.size)
    received = await comm.recv(source=(comm.rank - 1) % comm.size)
    await request
    return received[0]


async def large_ring(value):
    return await ring(value, 100_000)


async def posted_first(value):
    comm = team()
    request = await comm.irecv(source=MPI.ANY_SOURCE)
    kept.setdefault("requests", []).append(request)
    await comm.Barrier()
    await comm.send(value, (comm.rank + 1) % comm.size)
    return await request


async def put_back(value):
    comm = team()
    request = await comm.irecv()
    try:
        await comm.send(value, (comm.rank + 1) % comm.size)
        await comm.Barrier()
        return await request
    finally:
        request.cancel()


async def fence(value):
    window = windows[MPI.COMM_WORLD.rank]
    await window.Fence()
    await window.Put(np.array([value]), (team().rank + 1) % team().size)
    await window.Fence()
    return int(np.frombuffer(window.tomemory(), np.int64)[0])


async def open_window():
    windows[MPI.COMM_WORLD.rank] = await MPI.Win.Allocate(8, comm=team())


async def free_window():
    await windows.pop(MPI.COMM_WORLD.rank).Free()


async def except_on(rank, delay, program, value):
    """That rank raises after ``delay``, or with None waits for ever."""
    if team().rank == rank:
        await (asyncio.Event().wait() if delay is None else asyncio.sleep(delay))
        raise KeyError(rank)
    return await program(value)


PROGRAMS = [bcast, several_tags, allreduce, ibcast, agree, duplicate, create_group]
PROGRAMS += [ring, large_ring, posted_first, put_back, fence]


@pytest.mark.ranks(4, simulate=True)
@pytest.mark.parametrize("program", PROGRAMS)
async def test_the_next_run_is_right_whoever_failed_and_whenever(comm, program, caplog):
    async with pool_with_team(comm) as pool:
        if pool is None:
            return
        await pool.run_all(open_window)
        for value, (rank, delay) in enumerate([(0, 0), (1, 0), (0, 1), (2, 1), (1, None)], 2):
            with pytest.raises(TimeoutError if delay is None else KeyError):
                await asyncio.wait_for(pool.run_all(except_on, rank, delay, program, 1), 5)
            assert await pool.run_all(program, value) == [value] * 3
        await pool.run_all(free_window)
        for request in kept.pop("requests", ()):
            request.exception()
    assert not caplog.records


@pytest.mark.ranks(3, simulate=True)
async def test_runs_that_were_queued_behind_the_failure_are_right_and_close_waits_for_them(comm):
    async with pool_with_team(comm) as pool:
        if pool is None:
            return
        calls = [pool.run_all(except_on, 1, 0, bcast, 2), *(pool.run_all(bcast, n) for n in (3, 4))]
        results = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
    error, *rest = await results
    assert (type(error), rest) == (KeyError, [[3, 3], [4, 4]])


@pytest.mark.ranks(3, simulate=True)
async def test_a_failure_that_ends_the_pool_leaves_the_communicators_in_step(comm):
    with contextlib.suppress(KeyError):
        async with pool_with_team(comm) as pool:
            if pool is not None:
                await pool.run_all(except_on, 1, 1, bcast, 2)
    assert comm.rank == 0 or await bcast(3) == 3


async def many_tags(count, pause):
    for tag in range(count):
        await team().bcast(tag, tag=tag)
    await asyncio.sleep(pause)


async def one_stops_early(count):
    await many_tags(count - 10 * team().rank, 10 + team().rank)
    raise KeyError(count)


async def with_tag(tag):
    return await team().bcast(-tag, tag=tag)


@pytest.mark.ranks(3, simulate=True)
async def test_a_long_run_keeps_no_count_for_each_of_its_tags(comm, monkeypatch):
    monkeypatch.setattr(scopes, "MOST_KEYS", 16)
    async with pool_with_team(comm) as pool:
        if pool is None:
            return
        run = asyncio.create_task(pool.run_all(one_stops_early, 300))
        await asyncio.sleep(5)
        tables = [each.calls for each in gc.get_objects() if type(each) is scopes.Scope]
        tables += [each.counts[0].counts for each in pool._manager.runs.running.values()]
        assert len(tables) >= 3
        assert max(map(len, tables)) <= 2 * 16
        with pytest.raises(KeyError):
            await run
        for tag in range(270, 305):
            assert await pool.run_all(with_tag, tag) == [-tag] * 2


async def send_right(value):
    await team().send(value, (team().rank + 1) % team().size)


async def receive():
    return await team().recv()


async def background():
    return await team().allreduce(1, tag="other"), await team().recv(tag=9)


@pytest.mark.ranks(3, simulate=True)
async def test_other_tasks_and_earlier_runs_lose_nothing(comm):
    async with pool_with_team(comm) as pool:
        if pool is None:
            await team().send("own", 1 - team().rank, 9)
            await asyncio.sleep(10 * team().rank)  # one of them waits during the failure
            assert await background() == (2, "own")
            return
        await pool.run_all(send_right, "earlier")
        with pytest.raises(KeyError):
            await pool.run_all(except_on, 1, 1, send_right, "failed")
        await asyncio.sleep(20)
        await pool.run_all(send_right, "later")
        for expected in ("earlier", "later"):
            assert await pool.run_all(receive) == [expected] * 2


async def report(value):
    await MPI.COMM_WORLD.send(value, 0)
    await MPI.COMM_WORLD.send(value, 0)


@pytest.mark.ranks(3, simulate=True)
async def test_the_caller_can_receive_a_failed_runs_messages_until_the_next_run(comm):
    async with pool_with_team(comm) as pool:
        if pool is None:
            return
        with pytest.raises(KeyError):
            await pool.run_all(except_on, 1, 1, report, "failed")
        assert await comm.recv() == "failed"
        await pool.run_all(report, "next")
        assert [await comm.recv() for _ in range(4)] == ["next"] * 4


async def one_dies():
    if team().rank == 2:
        MPI.testing.kill(MPI.COMM_WORLD.rank)
    await asyncio.sleep(1)


@pytest.mark.ranks(4, simulate=True, on_failure="continue")
async def test_recovery_does_not_wait_for_a_dead_worker(comm):
    async with pool_with_team(comm) as pool:
        if pool is not None:
            with pytest.raises(MPI.ProcFailedError):
                await pool.run_all(one_dies)
            assert await pool.run_all(abs, -1) == [1, 1]


def in_thread(program, value):
    return MPI.from_thread(program, value).result()


def late_in_thread(program, value):
    """Rank 1 starts to communicate only after the run has failed."""
    if team().rank == 0:
        raise KeyError(0)
    kept["go"].wait()
    return in_thread(program, value)


async def set_gate(is_open):
    gate = kept.setdefault("go", threading.Event())
    gate.set() if is_open else gate.clear()


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.parametrize("program", [bcast, ring])
async def test_a_plain_function_that_goes_on_takes_no_part_in_the_next_run(comm, program):
    async with pool_with_team(comm, concurrency=2) as pool:
        if pool is None:
            return
        await pool.run_all(set_gate, False)
        with pytest.raises(KeyError):
            await pool.run_all(late_in_thread, program, 1)
        await pool.run_all(set_gate, True)
        for value in (2, 3):
            assert await pool.run_all(in_thread, program, value) == [value] * 2


async def refuse(what):
    if team().rank == 1 and what == "group":
        team().Create_group(None)
    elif team().rank == 1:
        getattr(team(), what)(1, tag=None)


@pytest.mark.ranks(3, simulate=True)
@pytest.mark.parametrize(
    ("what", "program"), [("bcast", bcast), ("Agree", agree), ("group", create_group)]
)
async def test_a_call_that_one_worker_had_refused_does_not_spoil_the_next_run(comm, what, program):
    async with pool_with_team(comm) as pool:
        if pool is not None:
            with pytest.raises(TypeError):
                await pool.run_all(refuse, what)
            assert await pool.run_all(program, 3) == [3, 3]
