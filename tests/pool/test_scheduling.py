"""Who runs what and when: concurrency, cancellation, closing and deaths.

A task reports to rank 0, and waits for its word, over the world, which the pool leaves alone.
"""

import asyncio
import contextlib
import random
import threading
import time

import pytest

import aiompi as MPI

REPORT, WORD = 1, 2
ran = []


async def gate(name):
    world = MPI.COMM_WORLD
    await world.send((name, world.rank), 0, REPORT)
    try:
        await world.recv(source=0, tag=WORD)
    except asyncio.CancelledError:
        await world.send((f"{name} cancelled", world.rank), 0, REPORT)
        raise
    return name


def plain_gate(name):
    return MPI.from_thread(gate, name).result()


def stuck():
    MPI.from_thread(MPI.COMM_WORLD.send, "stuck", 0, REPORT).result()
    threading.Event().wait()


async def gate_at(number, gated):
    return await gate(number) if number == gated else number


def record(name):
    ran.append(name)
    return list(ran)


async def die_on(victim, number):
    if MPI.COMM_WORLD.rank == victim and number >= 300:
        MPI.testing.kill(victim)
    return number


async def die():
    MPI.testing.kill(MPI.COMM_WORLD.rank)


async def listed(results):
    return [each async for each in results]


@pytest.mark.ranks(2, timeout=60)
async def test_concurrency_bounds_threads_and_coroutines_together(comm):
    async with MPI.Pool(comm, concurrency=3) as pool:
        if pool is None:
            return
        functions = {"a": gate, "b": plain_gate, "c": plain_gate, "d": gate}
        tasks = asyncio.gather(*(pool.submit(each, name) for name, each in functions.items()))
        assert {(await comm.recv(tag=REPORT))[0] for _ in range(3)} == {"a", "b", "c"}
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(comm.recv(tag=REPORT), 0.05)
        await comm.send(None, 1, WORD)
        assert await comm.recv(tag=REPORT) == ("d", 1)
        for _ in range(3):
            await comm.send(None, 1, WORD)
        assert await tasks == list(functions)


@pytest.mark.ranks([1, 2], timeout=60)
async def test_cancelling_drops_a_queued_task_a_running_coroutine_and_a_threads_result(comm):
    ran.clear()
    worker = comm.size - 1
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        running = asyncio.create_task(pool.submit(gate, "coroutine"))
        queued = asyncio.create_task(pool.submit(record, "queued"))
        await comm.recv(tag=REPORT)
        queued.cancel()
        running.cancel()
        assert await comm.recv(tag=REPORT) == ("coroutine cancelled", worker)

        running = asyncio.create_task(pool.submit(plain_gate, "thread"))
        await comm.recv(tag=REPORT)
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
        await comm.send(None, worker, WORD)
        assert await pool.submit(record, "last") == ["last"]

        mapping = asyncio.create_task(listed(pool.map(gate, "xyz")))
        assert await comm.recv(tag=REPORT) == ("x", worker)
        mapping.cancel()
        assert await comm.recv(tag=REPORT) == ("x cancelled", worker)


@pytest.mark.ranks(3, timeout=60)
async def test_tasks_sent_ahead_of_a_slow_one_move_to_another_worker(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        results = pool.map(gate_at, range(600), [300] * 600, ordered=False)
        others = [await anext(results) for _ in range(599)]
        assert sorted(others) == [*range(300), *range(301, 600)]
        _, worker = await comm.recv(tag=REPORT)
        await comm.send(None, worker, WORD)
        assert await listed(results) == [300]


@pytest.mark.ranks(2, timeout=60)
async def test_the_block_waits_for_its_tasks_unless_an_exception_ends_it(comm):
    async with MPI.Pool(comm) as pool:
        if pool is not None:
            task = asyncio.create_task(pool.submit(asyncio.sleep, 0.05, "slept"))
            await asyncio.sleep(0)
    if pool is not None:
        assert await task == "slept"
    with contextlib.suppress(KeyError):
        async with MPI.Pool(comm, concurrency=2) as pool:
            if pool is not None:
                tasks = [pool.submit(gate, "left"), pool.submit(stuck), pool.submit(abs, 1)]
                ended = asyncio.gather(*tasks, return_exceptions=True)
                for _ in range(2):
                    await comm.recv(tag=REPORT)
                raise KeyError
    if pool is not None:
        assert await comm.recv(tag=REPORT) == ("left cancelled", 1)
        assert all("closed before" in str(error) for error in await ended)


@pytest.mark.ranks(3, timeout=60)
async def test_a_worker_whose_block_fails_leaves_the_pool_to_the_others(comm):
    with contextlib.suppress(KeyError):
        async with MPI.Pool(comm, retries=1) as pool:
            if comm.rank == 1:
                raise KeyError
            if pool is not None:
                assert await listed(pool.map(abs, range(9))) == list(range(9))
                assert pool.size == 1
    await comm.Barrier()


@pytest.mark.ranks(4, timeout=60, on_failure="continue")
async def test_a_dead_workers_tasks_are_retried_as_often_as_asked(comm):
    async with MPI.Pool(comm, retries=1) as pool:
        if pool is None:
            return
        assert await listed(pool.map(die_on, [2] * 3000, range(3000))) == list(range(3000))
        assert pool.size == 2
        with pytest.raises(MPI.ProcFailedError, match=r"held die \(try 2, with retries=1\)"):
            await pool.submit(die)
        for call in (pool.submit, pool.run_all):
            with pytest.raises(MPI.ProcFailedError, match="no worker is left") as raised:
                await call(abs, 1)
            assert raised.value.ranks == [1, 2, 3]


@pytest.mark.ranks(12, simulate=True, on_failure="continue")
async def test_without_retries_a_death_fails_only_what_that_worker_held(comm):
    async with MPI.Pool(comm) as pool:
        if pool is None:
            return
        calls = [pool.submit(die), *(pool.submit(abs, number) for number in range(40))]
        error, *results = await asyncio.gather(*calls, return_exceptions=True)
        assert (type(error), error.ranks) == (MPI.ProcFailedError, [1])
        assert results == list(range(40))
        assert await pool.run_all(abs, -1) == [1] * 10


@pytest.mark.ranks(3, simulate=True, on_failure="continue")
async def test_workers_raise_when_rank_0_dies(comm):
    async def body():
        async with MPI.Pool(comm) as pool:
            if pool is not None:
                await pool.run_all(abs, 1)
                await die()

    with pytest.raises(MPI.ProcFailedError):
        await body()


def plain_echo(number, pause):
    time.sleep(pause)
    return number


async def echo(number, pause):
    return await asyncio.sleep(pause, number)


@pytest.mark.ranks([1, 3], timeout=60)
async def test_every_caller_gets_its_own_result_amid_random_cancellations(comm):
    async def caller(pool, seed):
        choose = random.Random(seed).choice
        for number in range(seed * 100, seed * 100 + 20):
            function, pause = choose([echo, plain_echo]), choose([0] * 15 + [0.002])
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(choose([None, None, 0, 0.001, 0.004])):
                    assert await pool.submit(function, number, pause) == number

    async with MPI.Pool(comm, concurrency=2) as pool:
        if pool is not None:
            await asyncio.gather(*(caller(pool, seed) for seed in range(40)))
            assert await pool.run_all(echo, "all", 0) == ["all"] * max(1, comm.size - 1)
    assert not [task for task in asyncio.all_tasks() if task.get_name().startswith("Pool")]


async def slow_to_stop():
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(2)


@pytest.mark.ranks(2, simulate=True)
async def test_a_pool_that_is_interrupted_everywhere_logs_no_lost_message(comm, caplog):
    with pytest.raises(TimeoutError):
        # Rank 0's last message comes while its worker is already stopping.
        async with asyncio.timeout(2 - comm.rank), MPI.Pool(comm) as pool:
            await (asyncio.Event().wait() if pool is None else pool.submit(slow_to_stop))
    assert not caplog.records
