"""The send modes, and sending and receiving at once."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI

SIZES = [0, 1, 63, 64, 65, 1024, 4097, 32768, 65536, 65537, 300_001]
LARGE = 1 << 20


def noise(size, seed=0):
    return np.random.default_rng([seed, size]).integers(0, 256, size, dtype=np.uint8)


async def test_every_mode_delivers_buffers_of_every_size(comm, each_protocol):
    for mode in ["Send", "Ssend", "Rsend", "Bsend", "Isend", "Issend", "Irsend", "Ibsend"]:
        for size in SIZES:
            if comm.rank == 0:
                request = await getattr(comm, mode)(noise(size), 1, size)
                assert (await request if mode.startswith("I") else request) is None
            else:
                room = np.full(size + 3, 7, np.uint8)
                status = await comm.Recv(room, 0)
                assert (status.source, status.tag, status.count) == (0, size, size)
                assert room.tobytes() == noise(size).tobytes() + b"\7\7\7"


async def test_every_mode_delivers_objects_of_every_size(comm, each_protocol):
    for mode in ["send", "ssend", "bsend", "isend", "issend", "ibsend"]:
        for size in SIZES:
            if comm.rank == 0:
                request = await getattr(comm, mode)([mode, noise(size)], dest=1)
                assert (await request if mode.startswith("i") else request) is None
            else:
                name, array = await comm.recv(source=0)
                assert name == mode
                assert np.array_equal(array, noise(size))


async def test_messages_of_mixed_sizes_do_not_overtake(comm, each_protocol):
    sizes = SIZES[::-1] + SIZES
    sends = [await comm.isend(bytes(size), 1 - comm.rank) for size in sizes]
    assert [len(await comm.recv()) for _ in sizes] == sizes
    await MPI.Request.Waitall(sends)


async def test_a_rank_can_send_to_itself(comm, each_protocol):
    for own, rank in [(comm, comm.rank), (MPI.COMM_SELF, 0)]:
        assert own.transport(rank) == "self"
        for size in SIZES:
            room = np.empty(size, np.uint8)
            await own.Sendrecv(noise(size), rank, 0, room, rank)
            assert np.array_equal(room, noise(size))


async def test_a_synchronous_send_waits_for_its_receive_and_not_for_a_probe(comm, each_transport):
    if comm.rank == 0:
        requests = [await comm.issend("x", 1, 1), await comm.Issend(b"", 1, 2)]
        await comm.barrier()
        assert MPI.Request.Testsome(requests) == []
        await comm.barrier()
        await MPI.Request.Waitall(requests)
    else:
        await comm.probe(0, 2)
        await comm.barrier()
        await comm.barrier()
        assert await comm.recv(source=0, tag=1) == "x"
        assert (await comm.Recv(bytearray(), 0, 2)).count == 0


async def test_starting_never_waits_for_a_peer(comm, each_protocol, blocker):
    if comm.rank == 0:
        requests = [await comm.isend(noise(size), 1) for size in SIZES]
        requests += [await comm.irecv(source=1), await comm.ibarrier()]
        blocker.release()
        assert (await MPI.Request.waitall(requests))[-2] == "reply"
    else:
        blocker.block()
        assert [len(await comm.recv()) for _ in SIZES] == SIZES
        await comm.send("reply", 0)
        await (await comm.ibarrier())


@pytest.mark.parametrize("size", [8, 30_000, LARGE])
async def test_a_completed_send_needs_no_further_loop_turn(comm, each_protocol, blocker, size):
    if comm.rank == 0:
        await comm.Send(noise(size), 1)
        blocker.block()
    else:
        room = np.empty(size, np.uint8)
        await comm.Recv(room, 0)
        blocker.release()
        assert np.array_equal(room, noise(size))


async def test_an_object_may_change_once_isend_has_returned(comm, each_protocol):
    if comm.rank == 0:
        requests = []
        for start in [comm.isend, comm.issend, comm.ibsend]:
            value = {"array": noise(LARGE), "bytes": bytearray(b"a" * 100_000), "list": [1]}
            requests.append(await start(value, 1))
            value["array"][:] = 0
            value["bytes"].clear()
            value["list"].append(2)
        await comm.barrier()
        await MPI.Request.Waitall(requests)
    else:
        await comm.barrier()
        for _ in range(3):
            value = await comm.recv()
            assert np.array_equal(value.pop("array"), noise(LARGE))
            assert value == {"bytes": b"a" * 100_000, "list": [1]}


async def test_isend_takes_its_place_in_the_order_before_its_copy(comm, each_protocol):
    if comm.rank == 0:
        requests = await asyncio.gather(comm.isend(noise(4 * LARGE), 1), comm.isend("after", 1))
        await MPI.Request.Waitall(requests)
    else:
        assert np.array_equal(await comm.recv(), noise(4 * LARGE))
        assert await comm.recv() == "after"


async def test_a_buffered_send_completes_unreceived_and_frees_its_buffer(comm, each_protocol):
    data = noise(LARGE)
    await comm.Bsend(data, 1 - comm.rank)
    data[:] = 0
    await comm.barrier()
    await comm.Recv(data)
    await MPI.Flush_buffer()
    assert np.array_equal(data, noise(LARGE))


@pytest.mark.ranks(1)
@pytest.mark.parametrize("scope", ["process", "communicator"])
async def test_an_attached_buffer_limits_buffered_sends(comm, scope):
    owner = MPI if scope == "process" else comm
    space, room = bytearray(LARGE + MPI.BSEND_OVERHEAD), bytearray(LARGE)
    owner.Attach_buffer(space)
    await comm.Bsend(bytes(LARGE), 0)
    with pytest.raises(MPI.MPIError) as caught:
        await comm.Bsend(bytes(LARGE), 0)
    assert caught.value.Get_error_class() == MPI.ERR_BUFFER
    flush = await owner.Iflush_buffer()
    assert not flush.Test()
    await comm.Recv(room)
    await flush
    await comm.Bsend(bytes(LARGE), 0)
    await comm.Recv(room)
    assert await owner.Detach_buffer() is space
    assert not comm.iprobe()


@pytest.mark.ranks([1, 3], transport=["shm", "tcp"])
async def test_every_sendrecv_form_shifts_round_a_ring(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    for size in [0, 10, LARGE + 1]:
        mine, theirs = noise(size, comm.rank), noise(size, left)
        rooms = [np.empty_like(mine), np.empty_like(mine), mine.copy(), mine.copy()]
        status = MPI.Status()
        statuses = [
            await comm.Sendrecv(mine, right, 4, rooms[0], left, 4),
            await (await comm.Isendrecv(mine, right, 4, rooms[1], left, 4)),
            await comm.Sendrecv_replace(rooms[2], right, 4, left, 4),
            await (await comm.Isendrecv_replace(rooms[3], right, 4, left, 4)),
        ]
        rooms.append(await comm.sendrecv(mine, right, 4, source=left, status=status))
        assert all(np.array_equal(room, theirs) for room in rooms)
        assert {(each.source, each.tag, each.count) for each in statuses} == {(left, 4, size)}
        assert (status.source, status.tag) == (left, 4)


async def test_sendrecv_replace_swaps_over_every_protocol(comm, each_protocol):
    other = 1 - comm.rank
    for size in SIZES:
        data = noise(size, comm.rank)
        await comm.Sendrecv_replace(data, other, source=other)
        assert np.array_equal(data, noise(size, other))


async def test_isendrecv_replace_matches_before_a_later_receive(comm, each_transport):
    if comm.rank == 0:
        await comm.probe(1)
        first, second = np.zeros(4 * LARGE, np.uint8), np.zeros(1, np.uint8)
        requests = [await comm.Isendrecv_replace(first, 1, source=1), await comm.Irecv(second, 1)]
        await MPI.Request.Waitall(requests)
        assert (first[0], second[0]) == (1, 2)
    else:
        await comm.Send(b"\1", 0)
        await comm.Send(b"\2", 0)
        await comm.Recv(bytearray(4 * LARGE), 0)


@pytest.mark.ranks(1)
async def test_proc_null_completes_at_once_and_moves_nothing(comm):
    room, null = bytearray(b"same"), MPI.PROC_NULL
    for send in [comm.send, comm.ssend, comm.bsend, comm.Send, comm.Ssend, comm.Bsend]:
        await send(b"data", null)
    statuses = [MPI.Status(), MPI.Status(), MPI.Status()]
    assert await comm.recv(source=null, status=statuses[0]) is None
    assert await comm.sendrecv(1, null, source=null, status=statuses[1]) is None
    assert await comm.probe(null, status=statuses[2])
    statuses += [await comm.Recv(room, null), await comm.Sendrecv_replace(room, null, 0, null)]
    assert {(each.source, each.tag, each.count) for each in statuses} == {(null, MPI.ANY_TAG, 0)}
    assert room == b"same"
    assert [message async for message in comm.messages(null)] == []
    assert not comm.iprobe()
