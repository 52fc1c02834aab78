"""Three ranks use GPU arrays in every kind of call: ``scenarios.py LIBRARY [NAME ...]``.

Most scenarios make the same calls on host arrays and on GPU arrays, and compare the results.
"""

import asyncio
import ctypes
import gc
import operator
import random
import re
import sys
import threading
import time
import weakref
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
from libraries import DLPackArray, library

import aiompi as MPI
from aiompi.datatypes.cuda import driver
from aiompi.datatypes.elements import BFLOAT16
from aiompi.pool import payloads

LONG = 2 * driver.CHUNK_SIZE // 8 + 5
"""Doubles that take several chunks."""
SCENARIOS = {}
gpu = None


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


@contextmanager
def raises(kind, match=""):
    """Importing pytest in each rank would take longer than most scenarios."""
    try:
        yield
    except kind as error:
        if not re.search(match, str(error)):
            raise
    else:
        raise AssertionError(f"no {kind.__name__}")


def numbers(comm, *shape):
    return np.arange(1.0, 1 + np.prod(shape)).reshape(shape) + 1000 * comm.rank


def neighbours(comm):
    return (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size


async def compare(call, *arrays):
    """``call`` leaves the same in GPU arrays as in host arrays, and changes one on some rank."""
    on_host, on_device = [each.copy() for each in arrays], [gpu.array(each) for each in arrays]
    await call(*on_host)
    await call(*on_device)
    for expected, found in zip(on_host, on_device, strict=True):
        holds(found, expected)
    changed = not all(map(np.array_equal, on_host, arrays))
    assert await MPI.COMM_WORLD.allreduce(changed, tag="compare")


def holds(array, expected):
    found = gpu.host(array)
    assert (found == np.broadcast_to(expected, found.shape)).all(), (found, expected)


@scenario
async def every_send_mode_and_receive(comm):
    right, left = neighbours(comm)

    async def exchange(name, data, room):
        receive = await comm.Irecv(room, left)
        if name.endswith("_init"):
            request = getattr(comm, name)(data, right)
            await request.Start()
        else:
            request = await getattr(comm, name)(data, right)
        if request is not None:
            await request
        assert (await receive).Get_count(MPI.DOUBLE) == data.shape[0]

    async def matched(data, room):
        request = await comm.Isend(data, right)
        await (await comm.Mprobe(left)).Recv(room)
        await request

    async def blocking(data, room):
        request = await comm.Isend(data, right)
        assert (await comm.Recv(room)).source == left
        await request

    names = [
        f"{mode}{end}" for mode in ("Send", "Ssend", "Rsend", "Bsend") for end in ("", "_init")
    ]
    for name in *names, "Isend", "Issend", "Irsend", "Ibsend":
        await compare(partial(exchange, name), numbers(comm, 5), np.zeros(7))
    for call in matched, blocking, partial(exchange, "Bsend"):
        await compare(call, numbers(comm, 5), np.zeros(7))
        await compare(call, numbers(comm, LONG), np.zeros(LONG + 2))
    for count in 3, LONG:
        await compare(lambda a: comm.Sendrecv_replace(a, right, source=left), numbers(comm, count))


@scenario
async def host_and_gpu_buffers_mix(comm):
    right, left = neighbours(comm)
    for count in 0, 1, 4000, LONG:
        sent, room = np.full(count, comm.rank + 1.0), np.zeros(count)
        await comm.Sendrecv(sent, right, recvbuf=(middle := gpu.array(room)), source=left)
        await comm.Sendrecv(middle, left, recvbuf=room, source=right)
        assert np.array_equal(room, sent)
    total = gpu.array(np.ones(3)) if comm.rank else np.ones(3)
    await comm.Allreduce(MPI.IN_PLACE, total)
    assert (gpu.host(total) if comm.rank else total).tolist() == [3, 3, 3]


@scenario
async def views_and_derived_types(comm):
    right, left = neighbours(comm)
    column = MPI.DOUBLE.Create_vector(6, 1, 8).Commit()
    box = MPI.DOUBLE.Create_subarray([6, 8], [3, 2], [2, 5]).Commit()
    listed = MPI.DOUBLE.Create_indexed([2, 1, 3], [40, 3, 17]).Commit()
    backwards = MPI.DOUBLE.Create_vector(6, 1, -2).Commit()
    specs = [lambda a: a[:, 2], lambda a: a[1:4, ::4], lambda a: [a, 6, 9, "d"]]
    specs += [lambda a, kind=kind: [a, 1, kind] for kind in (column, box, listed)]
    specs += [lambda a: [a, 1, 1, backwards]]
    for send, receive in zip(specs, specs[1:] + specs[:1], strict=True):

        async def call(data, room, send=send, receive=receive):
            await comm.Sendrecv(send(data), right, recvbuf=receive(room), source=left)
            await comm.Bcast(send(data), 1)

        await compare(call, numbers(comm, 6, 8), np.zeros((6, 8)))

    def transposed(data, room):
        return comm.Sendrecv(data, right, recvbuf=room.T, source=left)

    if gpu.transposes:
        await compare(transposed, numbers(comm, 300, 500), np.zeros((500, 300)))
        await compare(
            lambda data, room: transposed(data.T, room), numbers(comm, 5, 3), np.zeros((5, 3))
        )

    def far_apart(data, room):
        return comm.Sendrecv(data[:, :2], right, recvbuf=room[:, 3:5], source=left)

    await compare(far_apart, numbers(comm, 2, 600_000), np.zeros((2, 5)))

    async def halos(grid):
        """Two receives fill one array at the same time."""
        requests = [await comm.Irecv(grid[:, 0], left, 0), await comm.Irecv(grid[:, 5], right, 1)]
        requests += [await comm.Isend(grid[:, 4], right, 0), await comm.Isend(grid[:, 1], left, 1)]
        await MPI.Request.Waitall(requests)

    await compare(halos, numbers(comm, 4, 6))


@scenario
async def random_layouts_in_short_chunks(comm):
    from aiompi.datatypes.cuda import buffer

    generator = random.Random(comm.rank)

    def view():
        steps = [1, 1, 2, 3, *[-1, -2] * gpu.reverses]
        return tuple(slice(None, None, generator.choice(steps)) for _ in range(3))

    def datatype(depth):
        if depth == 0:
            return MPI.BYTE.Create_contiguous(generator.randint(1, 5))
        inner, count = datatype(depth - 1), generator.randint(2, 4)
        if generator.random() < 0.5:
            return inner.Create_vector(count, generator.randint(1, 2), generator.randint(2, 3))
        places = generator.sample(range(0, 2 * count, 2), count)
        return inner.Create_indexed([generator.randint(1, 2) for _ in places], places)

    async def through_bytes(spec, data, room):
        message = await MPI.COMM_SELF.Isend(spec(data), 0)
        status = MPI.Status()
        await MPI.COMM_SELF.Probe(status=status)
        await MPI.COMM_SELF.Recv(packed := bytearray(status.Get_count()))
        await message
        await MPI.COMM_SELF.Sendrecv(packed[::-1], 0, recvbuf=spec(room))

    buffer.CHUNK_SIZE = 101
    for _ in range(6):
        index, kind = view(), datatype(2).Commit()
        data = np.arange(120, dtype="i4").reshape(4, 5, 6)
        await compare(partial(through_bytes, operator.itemgetter(index)), data, 0 * data)
        data = np.arange(3 * (kind.lb + kind.extent)).astype("u1")
        await compare(partial(through_bytes, lambda a, kind=kind: [a, 2, kind]), data, 0 * data)
    buffer.CHUNK_SIZE = driver.CHUNK_SIZE


@scenario
async def every_collective(comm):
    counts, places = [1, 3, 2], [6, 0, 4]
    own, doubles = counts[comm.rank], [MPI.DOUBLE] * 3
    ring = await comm.Create_cart([3], periods=[False])
    larger = MPI.Op.Create(
        lambda a, b, _: np.maximum(np.frombuffer(a), b := np.frombuffer(b), out=b)
    )

    def at_root(root, other):
        return root if comm.rank == 1 else other

    calls = [
        ("Bcast", lambda a, b: (a, 1)),
        ("Reduce", lambda a, b: (a, b, MPI.PROD, 1)),
        ("Reduce", lambda a, b: (at_root(MPI.IN_PLACE, a), a, MPI.SUM, 1)),
        ("Allreduce", lambda a, b: (a, b, larger)),
        ("Allreduce", lambda a, b: (MPI.IN_PLACE, a[::2])),
        ("Scan", lambda a, b: (a, b)),
        ("Exscan", lambda a, b: (a, b)),
        ("Reduce_scatter_block", lambda a, b: (a, b[:3])),
        ("Reduce_scatter_block", lambda a, b: (MPI.IN_PLACE, a)),
        ("Reduce_scatter", lambda a, b: (a[:6], b[:own], counts)),
        ("Gather", lambda a, b: (a[:3], b, 1)),
        ("Gather", lambda a, b: (at_root(MPI.IN_PLACE, a[:3]), a, 1)),
        ("Gatherv", lambda a, b: (a[:own], [b, counts, places, MPI.DOUBLE], 1)),
        ("Scatter", lambda a, b: (a, b[:3], 1)),
        ("Scatter", lambda a, b: (a, at_root(MPI.IN_PLACE, b[:3]), 1)),
        ("Scatterv", lambda a, b: ([a, counts, places, MPI.DOUBLE], b[:own], 1)),
        ("Allgather", lambda a, b: (a[:3], b)),
        ("Allgather", lambda a, b: (MPI.IN_PLACE, a)),
        ("Allgatherv", lambda a, b: (a[:own], [b, counts, places, MPI.DOUBLE])),
        ("Allgatherv", lambda a, b: (MPI.IN_PLACE, [a, counts, places, MPI.DOUBLE])),
        ("Alltoall", lambda a, b: (a, b)),
        ("Alltoall", lambda a, b: (MPI.IN_PLACE, a)),
        ("Alltoallv", lambda a, b: ([a, counts], [b, [own] * 3, [6, 3, 0], MPI.DOUBLE])),
        (
            "Alltoallw",
            lambda a, b: ([a, [1] * 3, [0, 8, 16], doubles], [b, [1] * 3, [64, 0, 24], doubles]),
        ),
        ("Neighbor_allgather", lambda a, b: (a[:2], b[:4])),
        ("Neighbor_allgatherv", lambda a, b: (a[:2], [b, [2, 2], [5, 1], MPI.DOUBLE])),
        ("Neighbor_alltoall", lambda a, b: (a[:4], b[:4])),
        ("Neighbor_alltoallv", lambda a, b: ([a, [2, 2]], [b, [2, 2], [5, 1], MPI.DOUBLE])),
        (
            "Neighbor_alltoallw",
            lambda a, b: ([a, [1, 1], [0, 8], doubles[:2]], [b, [1, 1], [64, 0], doubles[:2]]),
        ),
    ]

    async def all_forms(name, arguments, *arrays):
        awaited, started, persistent = (arguments(*arrays[at : at + 2]) for at in (0, 2, 4))
        await getattr(ring, name)(*awaited)
        await (await getattr(ring, f"I{name.lower()}")(*started))
        request = await getattr(ring, f"{name}_init")(*persistent)
        for _ in range(2):
            await request.Start()
            await request

    for name, arguments in calls:
        await compare(partial(all_forms, name, arguments), *[numbers(comm, 9), -np.ones(9)] * 3)
    await compare(comm.Allreduce, numbers(comm, LONG), np.zeros(LONG))
    await compare(comm.Allreduce, numbers(comm, 4).astype("f2"), np.zeros(4, "f2"))

    mixed = gpu.array(numbers(comm, 2)) if comm.rank else numbers(comm, 2)
    request = await comm.Allreduce_init(MPI.IN_PLACE, mixed, larger)
    await request.Start()
    await request
    assert (gpu.host(mixed) if comm.rank else mixed).tolist() == [2001, 2002]

    half = await comm.Split(comm.rank == 0)
    inter = await half.Create_intercomm(0, comm, int(comm.rank == 0))
    await compare(inter.Allreduce, numbers(comm, 3), np.zeros(3))


@scenario
async def blocks_along_the_last_axis(comm):
    """Only the columns that a call is given are written."""
    for call in (
        lambda a, b: comm.Allgather(a[:, :2], b[:, :6]),
        lambda a, b: comm.Allgatherv(a[:, :2], [b, [4, 4, 4], [0, 4, 12]]),
        lambda a, b: comm.Gatherv(
            a[:, :2] if comm.rank else MPI.IN_PLACE, [b, [4] * 3, [4, 8, 12]]
        ),
        lambda a, b: comm.Scatterv([a, [4, 4, 4], [0, 4, 12]], b[:, :2]),
    ):
        await compare(call, numbers(comm, 2, 9), -numbers(comm, 2, 9))
    whole = gpu.array(np.zeros((6, 2)))
    row = gpu.array(np.full((1, 2), comm.rank + 1.0))
    first = await comm.Iallgatherv(row, [whole, [2] * 3, [0, 2, 4]])
    await MPI.Request.Waitall([first, await comm.Iallgatherv(row, [whole, [2] * 3, [6, 8, 10]])])
    holds(whole, np.array([[1, 2, 3] * 2]).T)


@scenario
async def partitions(comm):
    right, left = neighbours(comm)
    data, room = gpu.array(np.zeros(12)), gpu.array(np.zeros(12))
    send, receive = comm.Psend_init(data, 3, right), comm.Precv_init(room, 3, left, 0)
    for start in 1, 2:
        await MPI.Prequest.Startall([send, receive])
        with gpu.busy((data[4:8], start)):
            await send.Pready(1)
            await comm.Barrier()
        while not receive.Parrived(1):
            await asyncio.sleep(0)
        assert not receive.Parrived(0)
        holds(room[4:8], start)
        gpu.fill_later(room[4:8], -1)  # it is the program's now
        gpu.synchronize()
        await comm.Barrier()
        gpu.fill_later(data[:4], 10 * start)
        gpu.fill_later(data[8:], 20 * start)
        await send.Pready_list([0, 2])
        await MPI.Request.Waitall([send, receive])
        holds(room, np.repeat([10 * start, -1, 20 * start], 4))


@scenario
async def files(comm):
    file = await MPI.File.Open(comm, "data", MPI.MODE_RDWR | MPI.MODE_CREATE)

    async def call(write, read, data, room):
        await file.Set_size(0)
        for name, array in (write, data), (read, room):
            await file.Seek(6 * comm.rank)
            await file.Seek_shared(0)
            offset = [6 * comm.rank] * ("_at" in name)
            for rank in range(comm.size) if "shared" in name else [comm.rank]:
                if rank == comm.rank:
                    request = await getattr(file, name)(*offset, array[::2])
                    if name.endswith("_begin"):
                        await getattr(file, name.replace("_begin", "_end"))(array[::2])
                    elif request is not None:
                        await request
                await comm.Barrier()

    forms = ["", "_at", "_all", "_at_all", "_shared", "_ordered", "_all_begin"]
    pairs = [(f"Write{form}", f"Read{form}") for form in forms]
    pairs += [(f"Iwrite{form}", f"Iread{form}") for form in forms[:5]]
    await file.Set_view(0, MPI.DOUBLE)
    for pair in pairs:
        await compare(partial(call, *pair), numbers(comm, 12), -np.ones(12))
    cyclic = MPI.DOUBLE.Create_resized(0, 24).Commit()
    await file.Set_view(8 * comm.rank, MPI.DOUBLE, cyclic, "external32")
    await compare(partial(call, "Write_all", "Read_all"), numbers(comm, 4000), -np.ones(4000))
    await file.Set_view(0, MPI.DOUBLE)
    await file.Set_size(0)
    data, room, status = gpu.array(np.zeros(LONG)), gpu.array(-np.ones(LONG + 3)), MPI.Status()
    with gpu.busy((data, 7)):
        request = await file.Iwrite_at_all(0, data)
        await comm.Barrier()
    await request
    await file.Read_at(0, room, status)  # it ends at the end of the file
    assert status.Get_count(MPI.DOUBLE) == LONG
    holds(room, np.repeat([7, -1], [LONG, 3]))
    await file.Close()


@scenario
async def file_calls_follow_a_write_that_waits_for_the_gpu(comm):
    data, name = gpu.array(np.zeros(1)), f"ordered{comm.rank}"
    file = await MPI.File.Open(MPI.COMM_SELF, name, MPI.MODE_RDWR | MPI.MODE_CREATE)
    with gpu.busy((data, 4)):
        await file.Write_ordered_begin(data)
        requests = [await file.Iwrite_shared(each) for each in (data, np.ones(1), data)]
    await file.Write_ordered_end(data)
    await MPI.Request.Waitall(requests)
    with gpu.busy((data, 5)):
        request = await file.Iwrite_at(32, data)
        closing = asyncio.ensure_future(file.Close())
        await asyncio.wait([closing], timeout=0.02)
    await closing
    assert np.fromfile(name).tolist() == [4, 4, 1, 4, 5]
    await request


@scenario
async def one_sided_origins(comm):
    right, _ = neighbours(comm)
    for allocated in True, False:
        if allocated:
            win = await MPI.Win.Allocate(8 * LONG, 8, comm=comm)
        else:
            win = await MPI.Win.Create(np.zeros(LONG, "i8"), 8, comm=comm)
        await compare(partial(_use_window, win, right), *[numbers(comm, 12).astype("i8")] * 2)
        data, room = gpu.array(np.zeros(LONG, "i8")), gpu.array(np.zeros(LONG, "i8"))
        await win.Fence()
        with gpu.busy((data, 5)):
            await win.Put(data, right)
        await win.Fence()
        await win.Get(room, right)
        await win.Fence(MPI.MODE_NOSUCCEED)
        holds(room, 5)
        await win.Lock(right)
        with gpu.busy((data[:1], 8)):  # accumulates keep their order, though the first must wait
            await win.Accumulate(data[:1], right, op=MPI.REPLACE)
            await win.Fetch_and_op(np.ones(1, "i8"), old := np.zeros(1, "i8"), right)
        await win.Unlock(right)
        assert old == 8
        await win.Free()


async def _use_window(win, rank, data, room):
    await win.Lock(rank)
    await win.Put(data[::2], rank)
    await win.Flush(rank)
    await win.Accumulate(data[:6], rank)
    await win.Get_accumulate(data[:2], room[:4:2], rank, 1)
    await win.Fetch_and_op(data[:1], room[4:5], rank, 3, MPI.MAX)
    await win.Accumulate(data[3:4], rank, 5, MPI.REPLACE)
    await win.Compare_and_swap(data[7:8], data[3:4], room[5:6], rank, 5)
    await win.Flush(rank)
    await (await win.Rget(room[6:], rank, (1, 5, MPI.INT64_T)))
    await win.Unlock(rank)


@scenario
async def arrays_inside_objects(comm):
    right, left = neighbours(comm)
    array = gpu.array_for_objects(np.zeros((2, 3)))
    gpu.fill_later(array, comm.rank)
    got = await comm.sendrecv({"weights": [array, array]}, right, source=left)
    first, second = got["weights"]
    assert first is second
    assert gpu.device_of(first) == gpu.device
    holds(first, left)
    nested = array
    for _ in range(300):  # so deep that it is a pickle
        nested = [nested]
    nested = await comm.bcast(nested, 2)
    while isinstance(nested, list):
        [nested] = nested
    assert gpu.device_of(nested) == gpu.device
    holds(nested, 2)
    for value in [array], [array, lambda: None]:  # a pool has its own two ways to pickle
        arrived = payloads.unpack(payloads.pack(value, "the result"))[0]
        assert gpu.device_of(arrived) == gpu.device
        holds(arrived, comm.rank)


@scenario
async def calls_wait_for_the_producers_stream(comm):
    right, left = neighbours(comm)
    for count in 2, 10_000:
        data, room = gpu.array(np.zeros(count)), gpu.array(np.zeros(count))
        pair = [comm.Recv_init(room, left), comm.Send_init(data, right)]
        total = await comm.Allreduce_init(data, room)

        async def persistent(requests):
            await MPI.Prequest.Startall(requests)
            await MPI.Request.Waitall(requests)

        for value, (call, factor) in enumerate(
            [
                (partial(comm.Sendrecv, data, right, recvbuf=room, source=left), 1),
                (partial(comm.Allreduce, data, room), 3),
                (partial(persistent, pair), 1),
                (partial(persistent, [total]), 3),
            ],
            1,
        ):
            with gpu.busy((data, value), (room, -1)):  # the second must not land on the message
                task = asyncio.create_task(call())
                assert not (await asyncio.wait([task], timeout=0.01))[0]
                await comm.Barrier(tag="waiting")
            await task
            holds(room, value * factor)
            gpu.synchronize()
            holds(room, value * factor)


@scenario
async def a_busy_stream_holds_up_nothing_else(comm):
    right, left = neighbours(comm)
    data, room, total = (gpu.array(np.full(LONG, value)) for value in (1.0, 0.0, 0.0))
    with gpu.busy():
        requests = [await comm.Isend(data, right), await comm.Iallreduce(data, total)]
        requests += [await comm.Irecv(room, left), await comm.Isend(np.full(LONG, 2.0), right)]
        await comm.Recv(later := np.zeros(LONG), left)  # it does not take the earlier message
        assert (later == 2).all()
        await comm.Barrier()
        await asyncio.sleep(0.05)
        used = time.thread_time()
        await asyncio.sleep(0.2)
        assert time.thread_time() - used < 0.1  # it sleeps
        assert not any(request.done() for request in requests[:3])
        await comm.Barrier()
    await MPI.Request.Waitall(requests)
    holds(room, 1)
    holds(total, 3)


@scenario
async def a_cancelled_receive_puts_its_message_back(comm):
    right, left = neighbours(comm)
    for count in 3, LONG:
        sent = np.arange(float(count))
        for moment in "busy", "moving", "done":
            room, again = gpu.array(np.zeros(count)), np.zeros(count)
            send = await comm.Isend(sent, right)
            await comm.Probe(left)
            if moment == "busy":
                with gpu.busy():
                    request = await comm.Irecv(room, left)
                    assert request.cancel()
                    await asyncio.wait([request])
                holds(room, 0)
            else:
                request = await comm.Irecv(room, left)
                await asyncio.wait([request], timeout=None if moment == "done" else 0)
                assert request.cancel()
                await asyncio.wait([request])
            assert request.cancelled()
            gpu.fill_later(room, -1)
            gpu.synchronize()
            await comm.Recv(again, left)
            assert np.array_equal(again, sent)
            holds(room, -1)
            await send


@scenario
async def a_cancelled_send_arrives_whole(comm):
    right, left = neighbours(comm)
    await comm.Sendrecv(b"", right, recvbuf=bytearray(), source=left)
    for count, posted in (3, False), (LONG, False), (LONG, True):
        data, room = gpu.array(np.zeros(count)), np.zeros(count)
        receive = await comm.Irecv(room, left) if posted else None
        await comm.Barrier()
        with gpu.busy():
            request = await comm.Isend(data, right)
            await comm.Barrier()
            assert request.cancel()
        await asyncio.wait([request])
        gpu.fill_later(data, -1)
        gpu.synchronize()
        room += 0 if posted else 1
        await (receive or comm.Recv(room, left))
        assert not room.any()


@scenario
async def other_calls_are_cancelled_while_the_stream_is_busy(comm):
    data, room = gpu.array(np.ones(4)), gpu.array(np.zeros(4))
    file = await MPI.File.Open(comm, "cancelled", MPI.MODE_RDWR | MPI.MODE_CREATE)
    await file.Write_at_all(0, np.full(4, 9.0))
    win = await MPI.Win.Allocate(32, 8, comm=comm)
    np.frombuffer(win.tomemory())[:] = 9
    await win.Lock(comm.rank)
    partitioned = comm.Precv_init(room, 2, comm.rank, 0)
    comm.Psend_init(data, 2, comm.rank)

    async def started(request):
        await request.Start()
        return request

    with gpu.busy():
        for start in (
            partial(file.Iwrite_at, 0, data),
            partial(file.Iread_at, 0, room),
            partial(win.Rput, data, comm.rank),
            partial(win.Rget, room, comm.rank),
            partial(started, partitioned),
        ):
            with raises(TimeoutError):
                async with asyncio.timeout(0.005):
                    await (await start())
        if comm.rank == 0:
            with raises(TimeoutError):
                await asyncio.wait_for(comm.Allreduce(data, room), 0.005)
    if comm.rank:
        with raises(MPI.MPIError, match="rank 0 cancelled"):
            await comm.Allreduce(data, room)
    await win.Unlock(comm.rank)
    await file.Read_at_all(0, stored := np.zeros(4))
    assert stored.tolist() == np.frombuffer(win.tomemory()).tolist() == [9] * 4
    holds(room, 0)
    await comm.Allreduce(data, room)
    holds(room, 3)
    await file.Close()
    await win.Free()


@scenario
async def a_revocation_ends_calls_that_wait_for_the_gpu(comm):
    right, left = neighbours(comm)
    other = await comm.Dup()
    data, room, total = (gpu.array(np.full(LONG, value)) for value in (1.0, 0.0, 0.0))
    with gpu.busy():
        send, receive = await other.Isend(data, right), await other.Irecv(room, left, 5)
        reduction = await other.Iallreduce(data, total)
        await comm.Barrier()
        other.Revoke()
        with raises(MPI.RevokedError):
            await receive
    for request in send, reduction:  # they end once their input has been copied
        with raises(MPI.RevokedError):
            await request
    holds(total, 0)


@scenario
async def host_memory_is_bounded(comm):
    """The mirror's pages stay unused, and many transfers share the pinned chunks."""
    right, left = neighbours(comm)

    def peak():
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) << 10 for line in status if "VmHWM" in line)

    if comm.rank < 2:
        data = gpu.array(np.full(32 << 17, comm.rank + 1.0))
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = peak()
        await (comm.Recv(data, 0) if comm.rank else comm.Send(data, 1))
        assert peak() - before < (driver.CHUNKS + 4) * driver.CHUNK_SIZE
        holds(data, 1)
    count = 2 * driver.CHUNKS
    data, room = gpu.array(numbers(comm, count, 9000)), gpu.array(np.zeros((count, 9000)))
    requests = [await comm.Irecv(room[index], left) for index in range(count)]
    requests += [await comm.Isend(data[index], right) for index in range(count)]
    await MPI.Request.Waitall(requests)
    holds(room, numbers(comm, count, 9000) + 1000 * (left - comm.rank))
    device = driver.device_numbered(gpu.device)
    device.release_finished()
    assert len(device.free_chunks) == driver.CHUNKS
    assert gpu.real or gpu.counter("pinned_bytes") == driver.CHUNKS * driver.CHUNK_SIZE


@scenario
async def an_array_is_not_kept_after_its_call(comm):
    """GPU memory is scarce, so it must not wait for the garbage collector."""
    right, left = neighbours(comm)
    file = await MPI.File.Open(comm, "kept", MPI.MODE_RDWR | MPI.MODE_CREATE)
    win = await MPI.Win.Allocate(24, 8, comm=comm)
    await win.Lock(right)
    gc.disable()
    for call in (
        lambda array: comm.Sendrecv_replace(array, right, source=left),
        lambda array: comm.Allreduce(MPI.IN_PLACE, array),
        lambda array: comm.Alltoallv(MPI.IN_PLACE, [array, [1, 1, 1]]),
        partial(file.Write_at_all, 0),
        partial(file.Read_at, 0),
        lambda array: win.Get(array, right),
    ):
        array = gpu.array(np.ones(3))
        await call(array)
        await win.Flush(right)
        await comm.Barrier()
        alive = weakref.ref(array)
        del array
        assert alive() is None
    gc.enable()
    await win.Unlock(right)
    await win.Free()
    await file.Close()


@scenario
async def other_threads_make_progress(comm):
    right, left = neighbours(comm)
    data, room = gpu.array(numbers(comm, LONG)), gpu.array(np.zeros(LONG))
    requests = [await comm.Isend(data, right), await comm.Irecv(room, left)]
    finished = threading.Event()
    while not all(request.done() for request in requests):
        finished.wait(0.005)  # the loop stands still, so the progress thread does the work
    await MPI.Request.Waitall(requests)
    holds(room, numbers(comm, LONG) + 1000 * (left - comm.rank))
    assert gpu.real or gpu.current_device() is None


@scenario
async def wrong_calls_are_refused(comm):
    alone, data, room = MPI.COMM_SELF, gpu.array(np.ones(4)), gpu.array(np.zeros(2))
    for sent, error in (data, MPI.TruncateError), (np.ones(2, "i8"), MPI.MismatchError):
        with raises(error):
            await alone.Sendrecv(sent, 0, recvbuf=room)
    with raises(ValueError, match=r"Send on rank 0: count 5 .* reaches outside"):
        await alone.Send([data, 5], 0)
    with raises(ValueError, match="the result has 32 bytes"):
        await alone.Iallreduce(data, room)
    with raises(ValueError, match="give IN_PLACE"):
        await alone.Allreduce(data, data)
    for call in (
        lambda: MPI.Win.Create(data, comm=alone),
        lambda: MPI.DOUBLE.Pack(data, bytearray(32), 0, alone),
        lambda: MPI.SUM.Reduce_local(data, np.ones(4)),
        lambda: MPI.buffer(data),
    ):
        with raises(MPI.MPIError, match="takes no GPU buffers"):
            await call()
    holds(room, 0)


def described(array, **changes):
    """An object with only the CUDA Array Interface of a stand-in's array. It names no stream."""
    interface = {"data": (array.address, False), "shape": array.shape, "typestr": array.dtype.str}
    interface |= {"version": 3, "stream": None}
    return SimpleNamespace(__cuda_array_interface__=interface | changes, dtype=array.dtype)


@scenario
async def numbas_default_stream_is_waited_for(comm):
    """Numba gives None for it."""
    if gpu.real:
        return
    data, room, own = gpu.array(np.zeros(2)), np.zeros(2), gpu.streams[gpu.device]
    gpu.streams[gpu.device] = ctypes.c_void_p(driver.CU_STREAM_LEGACY)
    with gpu.on(gpu.device), gpu.busy((data, 5)):
        task = asyncio.create_task(MPI.COMM_SELF.Sendrecv(described(data), 0, recvbuf=room))
        await asyncio.wait([task], timeout=0.05)
    gpu.streams[gpu.device] = own
    await task
    assert room.tolist() == [5, 5]


@scenario
async def numbas_records_keep_their_fields(comm):
    """Its interface has no ``descr``."""
    if gpu.real:
        return
    records = np.array([(1.5, 2), (0.5, 3)], np.dtype("f8,i4", align=True))
    room = np.zeros_like(records)
    await MPI.COMM_SELF.Sendrecv(described(gpu.array(records)), 0, recvbuf=room)
    assert room.tolist() == records.tolist()


@scenario
async def a_tensor_need_not_be_on_torchs_current_device(comm):
    """torch has its own record of that, as long as the device has no context."""
    if gpu.real:
        return
    current = [1 - gpu.device]

    class Tensor(DLPackArray):
        def __dlpack__(self, **options):
            if current[-1] != self.device:
                raise BufferError("Can't export tensors on a different CUDA device index")
            return super().__dlpack__(**options)

    @contextmanager
    def device(ordinal):
        current.append(ordinal)
        yield
        current.pop()

    sys.modules["torch"] = SimpleNamespace(Tensor=Tensor, cuda=SimpleNamespace(device=device))
    data = gpu.array(np.ones(2))
    await comm.Allreduce(MPI.IN_PLACE, Tensor(gpu, data.base, data.whole, data.shadow, gpu.device))
    del sys.modules["torch"]
    holds(data, 3)
    assert current == [1 - gpu.device]


@scenario
async def transfers_go_on_while_a_graph_is_captured(comm):
    if gpu.real:
        return
    data, room = described(gpu.array(np.ones(2))), np.zeros(2)
    capturing = ctypes.c_int.in_dll(gpu.driver, "standin_capturing")
    capturing.value = 1
    await MPI.COMM_SELF.Sendrecv(data, 0, recvbuf=room)
    with gpu.on(gpu.device):  # the program's own calls are still refused
        assert gpu.driver.cuStreamQuery(gpu.streams[gpu.device]) == 900
    capturing.value = 0
    assert room.tolist() == [1, 1]


@scenario
async def an_array_may_be_larger_than_the_hosts_memory(comm):
    if gpu.real:
        return
    data = gpu.array(np.ones(2))
    huge = [described(data, shape=(1 << 40,)), 2]
    await MPI.COMM_SELF.Sendrecv(huge, 0, recvbuf=(room := np.zeros(2)))
    await MPI.COMM_SELF.Sendrecv(2 * room, 0, recvbuf=huge)
    holds(data, 2)


@scenario
async def what_only_the_stand_in_can_show(comm):
    if gpu.real:
        return
    alone, data = MPI.COMM_SELF, gpu.array(np.arange(4.0))
    spread = data.view(lambda shadow: np.broadcast_to(shadow, (1000, 4)))
    copies = gpu.counter("copies")
    await alone.Sendrecv(spread, 0, recvbuf=(room := np.zeros((1000, 4))))
    assert (room == np.arange(4)).all()
    grid = gpu.array(np.zeros((1000, 4)))
    await alone.Sendrecv(np.ones(1000), 0, recvbuf=grid[::-1, 1])
    assert gpu.counter("copies") == copies + 3  # with that of `array`
    await alone.Sendrecv(np.arange(4, dtype=">f8") + 1, 0, recvbuf=data)
    holds(data, [1, 2, 3, 4])
    if hasattr(data, "__dlpack__"):
        ones = gpu.array(np.full(2, 0x3F80, "u2").view(BFLOAT16))
        await alone.Allreduce(ones, total := gpu.array(np.zeros(2, BFLOAT16)))
        assert gpu.host(total).tobytes() == gpu.host(ones).tobytes()
    request = alone.Send_init(data, 0)
    data.address += 8
    with raises(ValueError, match="has moved"):
        await request.Start()
    data.readonly = True
    with raises(ValueError, match="read-only"):
        await alone.Recv(data)
    host = np.ones(2).__array_interface__
    device = host | {"data": (grid.address, False), "version": 3}
    for cause, interface in [
        ("not in the memory of a GPU", host),
        ("stream is 0", device | {"stream": 0}),
        ("mask", device | {"mask": grid}),
        ("Python objects", device | {"typestr": "|O"}),
    ]:
        with raises(ValueError, match=cause):
            await alone.Send(type("Array", (), {"__cuda_array_interface__": interface})(), 0)
    with gpu.busy():
        requests = [await alone.Irecv(grid), await comm.Iallreduce(MPI.IN_PLACE, grid[:2])]
        await alone.Send(np.ones(2), 0)
        await comm.Barrier()
        gpu.driver.standin_break(1)
        for request in requests:
            with raises(MPI.MPIError, match="CUDA_ERROR_LAUNCH_FAILED"):
                await request
        gpu.driver.standin_break(0)


async def main(comm):
    global gpu
    gpu = library(sys.argv[1], comm.rank)
    for name in sys.argv[2:] or SCENARIOS:
        await SCENARIOS[name](comm)
        await comm.Barrier()
        if comm.rank == 0:
            print(name, flush=True)


if __name__ == "__main__":
    MPI.run(main)
