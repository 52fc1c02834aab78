"""What a received object keeps alive, and how much of a long one is copied in one step."""

import asyncio
import contextlib
import gc
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import aiompi as MPI
from aiompi.pool.payloads import COMPILED, pack, unpack
from aiompi.serialization import framing
from aiompi.testing import simulate

MIB = 1 << 20
SLICE = MIB // 2
counts_polls = pytest.mark.ranks(1, timeout=30, env={"AIOMPI_PROGRESS": "off"})


@contextlib.contextmanager
def tracing():
    tracemalloc.start()
    try:
        yield
    finally:
        tracemalloc.stop()


def kept_alive(arrays):
    """The bytes that are released with a list of arrays."""
    before = tracemalloc.get_traced_memory()[0]
    arrays.clear()
    return before - tracemalloc.get_traced_memory()[0]


def layers(count):
    return [np.ones(3), *(np.full(length, 2.0) for length in (count // 8, count // 2, count))]


async def by_send(comm, value):
    return [await comm.sendrecv(value, (comm.rank + 1) % comm.size)]


async def by_pickle(comm, value):
    return [each.value for each in await by_send(comm, SimpleNamespace(value=value))]


async def by_bcast(comm, value):
    return [await comm.bcast(value)]


async def by_allgather(comm, value):
    return await comm.allgather(value)


async def by_alltoall(comm, value):
    return await comm.alltoall([value] * comm.size)


async def by_bundle(comm, value):
    """Each array is the whole of one rank's object, and travels with the others."""
    return [(await comm.allgather(value[comm.rank % 4]))[:4]]


async def by_allreduce(comm, value):
    return [await comm.allreduce(value, lambda left, right: right)]


async def by_pool(comm, value):
    async with MPI.Pool(comm) as pool:
        return [] if pool is None else [await pool.submit(list, value)]


@pytest.mark.parametrize("count", [400, 12_000, 100_000])
@pytest.mark.parametrize(
    "way", [by_send, by_pickle, by_bcast, by_allgather, by_alltoall, by_bundle, by_allreduce]
)
async def test_a_received_array_keeps_alive_at_most_twice_its_size(way, count):
    async def main(comm):
        return await way(comm, layers(count))

    ranks = 8 if way is by_bundle else 2  # a bundle is for many ranks
    with tracing():
        received = [each for results in await simulate(main, ranks=ranks) for each in results]
        check_each_array_alone(received, count)


def check_each_array_alone(received, count):
    gc.collect()
    for arrays in received:
        assert all(map(np.array_equal, arrays, layers(count)))
        while arrays:  # the shortest is last, and would be the last holder of a message
            last = [arrays.pop()]
            limit = 2 * last[0].nbytes + 1500
            assert kept_alive(last) <= limit


@pytest.mark.ranks(2, timeout=30)
async def test_an_array_from_a_pool_keeps_alive_at_most_twice_its_size(comm):
    with tracing():
        check_each_array_alone(await by_pool(comm, layers(100_000)), 100_000)


async def polls_until_complete(request):
    polls = 1
    while not request.Get_status():
        polls += 1
    return polls


@counts_polls
@pytest.mark.parametrize("wrap", [lambda data: data, lambda data: SimpleNamespace(data=data)])
async def test_long_byte_strings_are_received_in_slices(comm, wrap):
    async def by_receive(value):
        sending = asyncio.create_task(comm.send(value, 0))
        await comm.probe(0)
        request = await comm.irecv(source=0)
        polls = await polls_until_complete(request)
        await sending
        return polls, await request

    async def by_collective(value):
        request = await comm.ibcast(value)
        return await polls_until_complete(request), await request

    data = np.random.default_rng(0).bytes(16 * SLICE)
    for way in by_receive, by_collective:
        for kind in bytes, bytearray:
            polls, got = await way(wrap(kind(data)))
            assert got == wrap(data)
            assert type(getattr(got, "data", got)) is kind
            assert polls >= 14


@counts_polls
async def test_a_receive_that_is_cancelled_while_it_copies_loses_nothing(comm):
    value = [bytes(range(256)) * 8192, np.arange(200_000), bytearray(b"ab") * MIB]
    sending = await comm.isend(value, 0)
    for polls in range(40):
        request = await comm.irecv(source=0)
        if any(request.Get_status() for _ in range(polls)):
            break
        request.cancel()
    first, array, last = await request
    assert (first, array.tolist(), last) == (value[0], value[1].tolist(), value[2])
    assert polls > 8
    await sending


@pytest.mark.ranks(1, timeout=30)
async def test_a_send_copies_no_long_byte_string_or_array_before_it_is_received(comm):
    data = bytes(4 * MIB)
    dates = np.zeros(MIB, "M8[s]")
    views = memoryview(data), np.frombuffer(data, np.uint8), dates, dates[::-2]
    for item in data, bytearray(data), *views:
        for value in item, SimpleNamespace(item=item):
            with tracing():
                sending = asyncio.create_task(comm.send(value, 0))
                await comm.probe(0)
                assert tracemalloc.get_traced_memory()[1] < MIB
            got = await comm.recv()
            assert np.array_equal(got if value is item else got.item, item)
            await sending


@pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=30)
@pytest.mark.parametrize("wrap", [list, lambda items: SimpleNamespace(items=items)])
async def test_long_parts_arrive_without_a_second_copy(comm, wrap, monkeypatch):
    data = np.random.default_rng(0).bytes(MIB + 3)
    items = [data, 7, bytearray(data), memoryview(data)[1:], memoryview(np.arange(70_001.0))]
    if comm.rank == 0:
        await comm.send(wrap(items), 1)
        await comm.send(wrap([data, "\N{SNOWMAN}" * MIB, data[1:]]), 1)
        return
    copied, copy = [], framing.copy_in_slices

    def spy(view, *arguments):
        copied.append(len(view))
        return copy(view, *arguments)

    monkeypatch.setattr(framing, "copy_in_slices", spy)
    assert (await comm.recv(), copied) == (wrap(items), [])
    assert await comm.recv() == wrap([data, "\N{SNOWMAN}" * MIB, data[1:]])
    assert copied == [2 * MIB] or wrap is not list  # uncompiled, that text is inside a pickle


@pytest.mark.ranks(2, timeout=30)
async def test_long_bytes_take_their_size_once_at_the_receiver(comm):
    if comm.rank == 0:
        await comm.recv()
        await comm.send({"data": bytes(8 * MIB)}, 1)
        return
    with tracing():
        await comm.sendrecv("ready", 0)
        peak = tracemalloc.get_traced_memory()[1]
    assert peak < 12 * MIB or not COMPILED  # Python can't write into a `bytes`


@pytest.mark.ranks(1, timeout=30)
async def test_the_bytes_of_an_object_can_be_received_after_a_cancelled_recv(comm):
    value, raw = [bytes(range(256)) * 8192, b"x" * MIB], []
    for cancels in False, True:
        sending, status = await comm.isend(value, 0), MPI.Status()
        await comm.Probe(0, status=status)
        if cancels:
            request = await comm.irecv(source=0)
            await polls_until_complete(request)
            request.cancel()
        raw.append(bytearray(status.count))
        await comm.Recv([raw[-1], MPI.BYTE], 0)
        await sending
    assert raw[0] == raw[1]


def test_a_pool_leaves_long_bytes_out_of_its_pickle_and_copies_a_bytearray():
    data, changing = bytes(4 * MIB), bytearray(MIB)
    packed = pack((data, changing, "t" * MIB), "the arguments")
    changing[0] = 1
    got = unpack(packed)
    assert got[0] is data
    assert got[1:] == (bytearray(MIB), "t" * MIB)
    assert type(got[1]) is bytearray
