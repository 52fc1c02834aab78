"""Calls that complete without an operation, and objects that are used again."""

import asyncio
import inspect
import sys
import weakref

import numpy as np
import pytest

import aiompi as MPI

pair = pytest.mark.ranks(2, transport="shm", timeout=20)
alone = pytest.mark.ranks(1, timeout=20)


async def answered(comm, *messages):
    """Have rank 1 send ``(data, tag)`` pairs once rank 0 asks. True on rank 0, which polls next."""
    if comm.rank == 0:
        await comm.send(None, 1, 99)
        return True
    await comm.recv(source=0, tag=99)
    for data, tag in messages:
        await comm.Send(data, 0, tag)
    return False


@pair
async def test_a_blocking_receive_overtakes_no_posted_receive_and_no_earlier_message(comm):
    for _ in range(50):
        first, room = np.zeros(1), np.zeros(8, "u1")
        posted = await comm.Irecv(first, 1, 1) if comm.rank == 0 else None
        untyped, exact = [np.full(8, 2, "u1"), MPI.BYTE], np.full(1, 3.0)
        if await answered(comm, (np.ones(1), 1), (untyped, 1), (exact, 1)):
            await comm.Recv(room.view("f8"), 1, 1)  # its types differ, so it is queued first
            assert (room == 2).all()
            await comm.Recv(room.view("f8"), 1, 1)
            assert room.view("f8")[0] == 3
            await posted
            assert first[0] == 1


@pair
@pytest.mark.parametrize("mode", ["Isend", "Issend"])
async def test_a_receive_that_copied_from_the_frame_puts_its_message_back(comm, mode):
    room = np.zeros(2)
    request = await comm.Irecv(room) if comm.rank == 0 else None
    await comm.barrier()
    if comm.rank == 1:
        sends = [await getattr(comm, mode)(np.full(2, tag, "f8"), 0, tag) for tag in (5, 6)]
        await MPI.Request.Waitall(sends)
        return
    status = MPI.Status()
    while not request.Get_status(status):
        pass
    assert (status.source, status.tag, status.count) == (1, 5, 16)
    await comm.Probe(1, 6)
    assert request.cancel()
    room[:] = 0
    for tag in (5, 6):
        assert (await comm.Recv(room)).tag == tag
        assert room.tolist() == [tag, tag]


@pair
async def test_a_small_synchronous_send_waits_for_the_receive_and_not_for_a_probe(comm):
    if comm.rank == 0:
        request = await comm.Issend(b"abc", 1)
        assert await comm.recv(source=1, tag=1) == "claimed"
        assert not request.Test()
        await comm.send("go on", 1, 1)
        await request
    else:
        message, room = await comm.Mprobe(0, 0), bytearray(3)
        await comm.send("claimed", 0, 1)
        await comm.recv(source=0, tag=1)
        await message.Recv(room)
        assert room == b"abc"


@pair
@pytest.mark.parametrize("source", [1, MPI.ANY_SOURCE])
@pytest.mark.parametrize("waits", [True, False])
async def test_a_message_that_was_claimed_from_its_frame_goes_back_to_its_place(
    comm, source, waits
):
    room = np.zeros(1)
    for _ in range(20):
        if await answered(comm, (np.full(1, 5.0), 5), (np.full(1, 6.0), 6)):
            status = MPI.Status()
            message = await comm.Mprobe(source, status=status) if waits else None
            while message is None:
                message = comm.Improbe(source, status=status)
            assert (status.source, status.tag, status.count) == (1, 5, 8)
            while not comm.Iprobe(1, status=status):
                pass
            assert status.tag == 6
            request = await MPI.Message(message).Irecv(room)
            assert not message
            assert request.cancel()
            for tag in (5, 6):
                assert (await comm.Recv(room)).tag == room[0] == tag


@alone
async def test_calls_and_requests_that_are_kept_stay_as_they_were(comm):
    calls, requests, statuses = [], [], []
    for tag in range(20):
        calls.append(comm.Send(bytes(tag), 0, tag))
        request = await comm.Irecv(bytearray(20), 0, tag)
        requests.append(MPI.Request(request))
        await calls[-1]
        await request.Wait()
        await comm.Send(bytes(tag), 0, tag)
        statuses.append(await comm.Recv(bytearray(20)))
    expected = [(tag, tag) for tag in range(20)]
    assert [(each.result().tag, each.result().count) for each in requests] == expected
    assert [(each.tag, each.count) for each in statuses] == expected
    for call in calls:
        with pytest.raises(RuntimeError, match="already awaited"):
            await call


@alone
async def test_awaiting_a_call_again_that_had_to_wait_raises_and_loses_no_reference(comm):
    call = comm.recv()
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    await comm.send(1, 0)
    await task
    references, message = sys.getrefcount(call), ""
    try:
        await call
    except RuntimeError as error:  # `pytest.raises` would keep the frames that refer to it
        message = str(error)
    assert (message, sys.getrefcount(call)) == (
        "cannot reuse already awaited coroutine",
        references,
    )


@alone
async def test_a_finished_call_keeps_neither_its_buffers_nor_its_communicator(comm):
    other, data, room = await comm.Dup(), np.ones(1), np.zeros(1)
    alive = [weakref.ref(data), weakref.ref(room), weakref.ref(other)]
    receiving = asyncio.create_task(other.Recv(room))
    await asyncio.sleep(0)
    await other.Ssend(data, 0)
    await receiving
    await other.Sendrecv(data, 0, 0, room)
    del other, data, room
    assert [each() for each in alive] == [None] * 3


@alone
async def test_inspect_can_ask_for_the_state_of_a_call(comm):
    call = comm.recv()
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    assert inspect.getcoroutinestate(call) == inspect.CORO_SUSPENDED
    await comm.send(1, 0)
    assert await task == 1


@alone
async def test_a_persistent_request_outlasts_its_datatype(comm):
    data, room = np.arange(6.0), np.zeros(3)
    every_other = MPI.DOUBLE.Create_vector(3, 1, 2).Commit()
    requests = [comm.Recv_init(room, 0), comm.Send_init([data, 1, every_other], 0)]
    every_other.Free()
    for _ in range(3):
        data += 1
        await MPI.Prequest.Startall(requests)
        await MPI.Request.Waitall(requests)
        assert np.array_equal(room, data[::2])


@pair
async def test_a_column_is_sent_without_waiting_and_is_received_or_dropped_in_order(comm):
    matrix = np.arange(600 * 80.0).reshape(600, 80)
    room = np.zeros_like(matrix)
    posted = await comm.Irecv(room[:, 0], 1, 0) if comm.rank == 0 else None
    await comm.barrier()
    if comm.rank == 1:
        for column in range(6):
            await comm.Send(matrix[:, column], 0, column)
        await comm.send("sent", 0, 9)
        return
    comm.discard(1, 1)
    assert await comm.recv(source=1, tag=9) == "sent"
    await posted
    assert (await comm.Irecv(room[:, 2], 1)).cancel()
    assert (await comm.Recv(room[:, 2], 1)).tag == 2
    await (await comm.Mprobe(1)).Recv(room[:, 3])
    with pytest.raises(MPI.TruncateError):
        await comm.Recv(room[1:, 4], 1)
    assert (await comm.Recv(room[:, 5], 1)).tag == 5
    assert np.array_equal(room[:, [0, 2, 3, 5]], matrix[:, [0, 2, 3, 5]])
    assert not room[:, [1, 4]].any()
