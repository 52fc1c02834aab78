"""`Pool.stream`. With one rank the worker shares this module's variables."""

import asyncio
import itertools
import threading

import numpy as np
import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks(1, timeout=60)

state = {}


def plain(items):
    try:
        for state["made"], item in enumerate(items(), 1):
            yield item
    finally:
        state["closed on"] = threading.current_thread().name


async def on_loop(items):
    try:
        for state["made"], item in enumerate(items(), 1):
            yield item
    finally:
        await asyncio.sleep(0)
        state["closed on"] = threading.current_thread().name


GENERATORS = pytest.mark.parametrize("generator", [plain, on_loop])


def hundred():
    return range(100)


def one_array():
    array = np.empty(1 << 17)
    for number in itertools.count():
        array[:] = number
        yield array


def two_and_an_error():
    yield from "ab"
    raise KeyError("c")


def two_and_a_lock():
    return ["a", "b", threading.Lock()]


async def a_list():
    return [1, 2]


async def listed(items):
    return [each async for each in items]


@pytest.mark.ranks([1, 3], timeout=60)
async def test_streams_deliver_every_item_in_order(comm):
    async with MPI.Pool(comm, concurrency=2) as pool:
        if pool is None:
            return
        streams = [pool.stream(generator, hundred) for generator in [plain, on_loop] * 3]
        streams += [pool.stream(range, 100), pool.workers[-1].stream(plain, items=hundred)]
        assert await asyncio.gather(*map(listed, streams)) == [list(range(100))] * 8
        assert await listed(pool.stream(a_list)) == [1, 2]
        assert await listed(pool.stream(range, 0)) == []
        with pytest.raises(TypeError, match="not iterable"):
            await listed(pool.stream(abs, 1))


@GENERATORS
@pytest.mark.parametrize(("items", "window"), [(itertools.count, 32), (one_array, 4)])
async def test_a_generator_waits_for_its_reader(comm, generator, items, window):
    async with MPI.Pool(comm, concurrency=2) as pool:
        stream = pool.stream(generator, items)
        for number in range(50):
            assert np.all(await anext(stream) == number)
            await pool.submit(abs, 1)
            assert state["made"] <= number + 1 + window
    with pytest.raises(MPI.MPIError, match="closed before"):  # and closing did not wait for it
        await listed(stream)


@GENERATORS
async def test_leaving_the_loop_closes_the_generator_and_frees_its_slot(comm, generator):
    async with MPI.Pool(comm) as pool:
        state.clear()
        stream = pool.stream(generator, itertools.count)
        async for number in stream:
            if number == 40:
                break
        await pool.submit(abs, 1)
        assert state["closed on"] == ("aiompi.Pool" if generator is plain else "MainThread")
        assert await listed(stream) == []


@GENERATORS
async def test_an_error_comes_after_the_items_before_it(comm, generator):
    async with MPI.Pool(comm) as pool:
        for items, kind in [(two_and_an_error, KeyError), (two_and_a_lock, TypeError)]:
            state.clear()
            stream = pool.stream(generator, items)
            assert [await anext(stream), await anext(stream)] == ["a", "b"]
            with pytest.raises(kind):
                await anext(stream)
            assert "closed on" in state


async def die_after(count):
    for number in range(count):
        yield number
    await asyncio.sleep(1)
    if MPI.COMM_WORLD.rank < 3:
        MPI.testing.kill(MPI.COMM_WORLD.rank)
    yield "end"


@pytest.mark.ranks(4, simulate=True, on_failure="continue")
async def test_a_stream_is_retried_only_before_its_first_item(comm):
    async with MPI.Pool(comm, retries=1) as pool:
        if pool is None:
            return
        stream = pool.stream(die_after, 1)
        assert await anext(stream) == 0
        with pytest.raises(MPI.ProcFailedError, match="had begun"):
            await anext(stream)
        assert await listed(pool.stream(die_after, 0)) == ["end"]
        assert pool.size == 1
