"""Cancelling loses no message, shows none twice, and frees the caller's buffer."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI

alone = pytest.mark.ranks(1, timeout=20)
COUNT = 100_000
POLLS = [0, 1, 2, 3, 5, 10, 30, 100, 300, None]
"""How often a transfer is polled before it is cancelled. None is until it is complete."""


@pytest.fixture
def count(each_protocol):
    """The numbers in a transfer. In slices of 1 KiB, fewer are enough to outlast `POLLS`."""
    return 40_000 if "streamed" in each_protocol else COUNT


def advance(request, polls):
    """Poll without reporting the request, and without a loop turn."""
    while polls != 0 and not request.Get_status():
        polls = polls and polls - 1


async def started(coroutine):
    task = asyncio.create_task(coroutine)
    await asyncio.sleep(0)
    return task


async def assert_cancelled(awaitable):
    with pytest.raises(asyncio.CancelledError):
        await awaitable


async def awaiting(request):
    return await request


WAITS = {
    "recv": lambda comm: comm.recv(),
    "Recv": lambda comm: comm.Recv(bytearray(100)),
    "probe": lambda comm: comm.probe(),
    "mprobe": lambda comm: comm.mprobe(),
    "messages": lambda comm: awaiting(anext(comm.messages())),
    "sendrecv": lambda comm: comm.sendrecv(None, MPI.PROC_NULL),
}


@alone
@pytest.mark.parametrize("call", WAITS)
async def test_a_receive_that_times_out_consumes_nothing(comm, call):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.001):
            await WAITS[call](comm)
    await comm.send("kept", 0)
    assert await comm.recv() == "kept"


@alone
@pytest.mark.parametrize("call", WAITS)
async def test_a_task_cancelled_in_the_turn_of_its_completion_consumes_nothing(comm, call):
    task = await started(WAITS[call](comm))
    for tag, value in enumerate(["first", "second"]):
        await comm.isend(value, 0, tag)
    while not comm.iprobe(tag=1):
        pass
    assert task.cancel()
    await assert_cancelled(task)
    assert [await comm.recv(), await comm.recv()] == ["first", "second"]
    assert not comm.iprobe()


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)], ids=str)
async def test_messages_return_to_their_places_in_any_order(comm, each_protocol, order):
    values = [bytes([number]) * size for number, size in enumerate([1, 100_000, 500, 1])]
    sends = [await comm.isend(value, 1 - comm.rank) for value in values]
    requests = [await comm.irecv() for _ in range(3)]
    await asyncio.wait(requests)
    await comm.probe()
    for index in order:
        assert requests[index].cancel()
    for request in requests:
        await assert_cancelled(request)
        assert request.cancelled()
    assert [await comm.recv() for _ in values] == values
    await MPI.Request.Waitall(sends)


@alone
async def test_a_message_that_is_put_back_goes_to_a_receive_that_waits(comm):
    first, second = await comm.Irecv(bytearray(4)), await comm.Irecv(room := bytearray(4))
    await comm.Send(b"once", 0)
    await asyncio.wait([first])
    assert first.cancel()
    await second
    assert room == b"once"
    with pytest.raises(asyncio.CancelledError):
        first.result()


@alone
async def test_a_message_that_did_not_fit_can_be_put_back_whole(comm):
    request = await comm.Irecv(bytearray(1))
    await comm.Send(b"too long", 0)
    await asyncio.wait([request])
    assert request.cancel()
    await comm.Recv(room := bytearray(8))
    assert room == b"too long"


@alone
async def test_a_result_that_was_taken_cannot_be_put_back(comm):
    await comm.send("taken", 0)
    request = await comm.irecv()
    await request
    assert not request.cancel()
    assert request.result() == "taken"
    assert not comm.iprobe()


@alone
async def test_cancelling_gather_keeps_what_it_was_handed_and_cancels_the_rest(comm):
    requests = [await comm.irecv(tag=0), await comm.irecv(tag=1)]
    both = asyncio.gather(*requests)
    await comm.send("handed", 0, 0)
    await asyncio.wait(requests[:1])
    both.cancel()
    await assert_cancelled(both)
    assert requests[0].result() == "handed"
    assert requests[1].cancelled()
    assert not comm.iprobe()


@alone
async def test_cancelling_an_awaiter_cancels_the_request(comm):
    requests = [await comm.irecv(), await comm.irecv()]
    task = await started(awaiting(requests[0]))
    task.cancel()
    await assert_cancelled(task)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(requests[1], 0.001)
    assert [request.cancelled() for request in requests] == [True, True]


@alone
@pytest.mark.parametrize(
    "wait",
    [
        lambda request: request.Wait(),
        lambda request: MPI.Request.waitall([request]),
        lambda request: MPI.Request.Waitany([request]),
        lambda request: MPI.Request.waitsome([request]),
        lambda request: asyncio.wait([request]),
        lambda request: awaiting(asyncio.shield(request)),
    ],
    ids=["Wait", "waitall", "Waitany", "waitsome", "asyncio.wait", "shield"],
)
@pytest.mark.parametrize("complete", [False, True], ids=["pending", "same-turn"])
async def test_cancelling_a_wait_leaves_the_request_running(comm, wait, complete):
    request = await comm.irecv(tag=1)
    task = await started(wait(request))
    await comm.isend("kept", 0, 1 if complete else 2)
    advance(request, None if complete else 1)
    task.cancel()
    await assert_cancelled(task)
    assert request
    if not complete:
        await comm.send(await comm.recv(tag=2), 0, 1)
    assert await request == "kept"


@alone
async def test_a_failing_task_group_cancels_its_receives(comm):
    async def fail():
        async with asyncio.TaskGroup() as group:
            group.create_task(comm.recv())
            await asyncio.sleep(0)
            raise KeyError

    with pytest.raises(ExceptionGroup):
        await fail()
    await comm.send("kept", 0)
    assert await comm.recv() == "kept"


@alone
async def test_mpi_cancel_stops_a_pending_receive_and_spares_a_complete_one(comm):
    pending, complete, statuses = await comm.irecv(tag=1), await comm.irecv(tag=2), []
    await comm.send("done", 0, 2)
    await asyncio.wait([complete])
    pending.Cancel()
    complete.Cancel()
    assert await MPI.Request.waitall([pending, complete], statuses) == [None, "done"]
    assert [status.Is_cancelled() for status in statuses] == [True, False]
    await assert_cancelled(pending)


async def test_mpi_cancel_succeeds_only_while_the_buffer_is_untouched(comm, count):
    data, status = np.arange(count), MPI.Status()
    calls = ["Irecv", "Irecv", "Irecv", "strided", "Imrecv", "Recv_init"]
    for call, polls in zip(calls, (0, 2, 30, 10, 5, 20), strict=True):
        if comm.rank == 0:
            await comm.Send(data, 1)
            continue
        room = np.full(2 * count, -1)[:: 2 if call == "strided" else 1][:count]
        await comm.probe(0)
        if call == "Recv_init":
            await (request := comm.Recv_init(room, 0)).Start()
        else:
            request = await (await comm.Mprobe() if call == "Imrecv" else comm).Irecv(room)
        advance(request, polls)
        request.Cancel()
        await request.Wait(status)
        if status.Is_cancelled():
            assert (room == -1).all()
            await comm.Recv(room)
        assert np.array_equal(room, data)


@pytest.mark.ranks(1, simulate=True, env={"AIOMPI_SLICE_SIZE": "1K"})
async def test_mpi_cancel_fails_while_a_buffered_message_is_copied_out(comm):
    data, room, status = np.arange(1000), np.full(1000, -1), MPI.Status()
    await comm.Send(data, 0)
    await comm.probe()
    request = await comm.Irecv(room)
    assert (room[0], room[-1]) == (0, -1)
    request.Cancel()
    await request.Wait(status)
    assert not status.Is_cancelled()
    assert np.array_equal(room, data)


@pytest.mark.ranks(2, simulate=True)
async def test_mpi_cancel_spares_an_exchange_that_has_received(comm):
    room, status = bytearray(4), MPI.Status()
    if comm.rank == 1:
        await comm.Recv(room)
        return
    await comm.Send(b"mine", 0)
    await comm.probe()
    request = await comm.Isendrecv(b"ours", 1, recvbuf=room)  # its send waits for a connection
    request.Cancel()
    await request.Wait(status)
    assert (room, status.Is_cancelled()) == (b"mine", False)


@alone
@pytest.mark.parametrize("size", [100, COUNT, 10 * COUNT])
async def test_the_wait_after_mpi_cancel_needs_no_receive(comm, size):
    data, status = np.arange(size), MPI.Status()
    await comm.sendrecv(None, 0)
    request = await comm.Isend(data, 0)
    request.Cancel()
    await request.Wait(status)
    assert not status.Is_cancelled()
    data[:] = -1
    await comm.Recv(data)
    assert np.array_equal(data, np.arange(size))


async def test_mpi_cancel_spares_a_synchronous_send_that_is_matched(comm, each_protocol):
    request, status = await comm.issend("sent", 1 - comm.rank), MPI.Status()
    message = await comm.mprobe()
    await comm.barrier()
    request.Cancel()
    await request.Wait(status)
    assert not status.Is_cancelled()
    assert await message.recv() == "sent"


async def test_mpi_cancel_takes_back_a_synchronous_send_that_is_not_matched(comm, count):
    request, status = await comm.Issend(np.arange(count), 1 - comm.rank), MPI.Status()
    await comm.probe()
    await comm.barrier()
    request.Cancel()
    await request.Wait(status)
    assert status.Is_cancelled()
    await comm.barrier()
    assert await comm.sendrecv("next", 1 - comm.rank) == "next"


@pytest.mark.ranks(2, simulate=True)
async def test_mpi_cancel_takes_back_the_sends_to_a_rank_that_leaves(comm, caplog):
    if comm.rank == 1:
        await comm.probe(tag=2)
        await comm.send(None, 0)
        return
    early, late, taken = [await comm.issend(None, 1, tag) for tag in range(3)]
    await comm.recv()
    early.Cancel()
    with pytest.raises(MPI.PeerLeftError):
        await taken
    late.Cancel()
    taken.Cancel()
    await MPI.Request.Waitall([early, late], statuses := [])
    assert [status.Is_cancelled() for status in statuses] == [True, True]
    assert not taken.cancelled()


@pytest.mark.ranks(2, simulate=True, env={"AIOMPI_BUDGET": "0"})
async def test_mpi_cancel_takes_back_synchronous_sends_past_the_budget(comm):
    requests, statuses = [await comm.issend(None, 1 - comm.rank, tag) for tag in range(80)], []
    await comm.probe(tag=75)
    await comm.barrier()
    for request in reversed(requests):
        request.Cancel()
    await MPI.Request.Waitall(requests, statuses)
    assert all(status.Is_cancelled() for status in statuses)
    await comm.barrier()
    assert await comm.sendrecv("next", 1 - comm.rank, 75, recvtag=75) == "next"
    assert not comm.iprobe()


# The progress thread would take all the messages while the receiver is blocked.
@pytest.mark.ranks(
    2, transport=["shm", "tcp"], env={"AIOMPI_RING_SIZE": "4K", "AIOMPI_PROGRESS": "off"}
)
async def test_exactly_the_sends_that_report_cancelled_are_not_delivered(comm, blocker):
    if comm.rank == 0:
        requests, statuses = [await comm.isend([n, bytes(500)], 1) for n in range(100)], []
        for request in requests[1::2]:
            request.Cancel()
        blocker.release()
        await MPI.Request.Waitall(requests, statuses)
        sent = [number for number, status in enumerate(statuses) if not status.Is_cancelled()]
        assert 50 <= len(sent) < 100
        await comm.send(sent, 1, 1)
    else:
        blocker.block()
        sent = await comm.recv(tag=1)
        assert [(await comm.recv())[0] for _ in sent] == sent


async def test_a_cancelled_send_does_not_wait_for_its_receiver(
    comm, each_shm_tcp_protocol, blocker
):
    data = np.arange(COUNT)
    await comm.barrier()
    if comm.rank == 0:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.001):
                await comm.Ssend(data, 1)
        data[:] = -1
        blocker.release()
    else:
        blocker.block()
        await comm.Recv(room := np.empty_like(data))
        assert np.array_equal(room, data)


async def test_a_cancelled_receive_does_not_wait_for_its_sender(
    comm, each_shm_tcp_protocol, blocker
):
    data = np.arange(COUNT)
    await comm.barrier()
    if comm.rank == 0:
        request = await comm.Isend(data, 1)
        blocker.block()
        await request
    else:
        await comm.probe(0)
        request = await comm.Irecv(np.empty_like(data))
        request.cancel()
        await assert_cancelled(request)
        blocker.release()
        await comm.Recv(room := np.empty_like(data))
        assert np.array_equal(room, data)


@pytest.mark.parametrize("as_object", [False, True], ids=["buffer", "object"])
async def test_a_send_cancelled_at_any_stage_arrives_whole(comm, count, as_object):
    for step, polls in enumerate(POLLS):
        data = np.arange(count) + step
        await comm.barrier()
        if comm.rank == 1:
            room = await comm.recv() if as_object else np.empty_like(data)
            if not as_object:
                await comm.Recv(room)
            assert np.array_equal(room, data)
            continue
        if as_object:
            sending = await started(comm.send(data, 1))
            for _ in range(polls or 0):
                comm.iprobe()
        else:
            sending = await comm.Isend(data, 1)
            advance(sending, polls)
        sending.cancel()
        await asyncio.wait([sending])
        data[:] = -1


@pytest.mark.parametrize("stride", [1, 2], ids=["contiguous", "strided"])
async def test_a_receive_cancelled_at_any_stage_leaves_its_buffer(comm, count, stride):
    for step, polls in enumerate(POLLS):
        data = np.arange(count) + step
        if comm.rank == 0:
            await comm.Send(data, 1)
            continue
        await comm.probe(0)
        rooms = [np.empty(stride * count, data.dtype)[::stride] for _ in range(3)]
        for room in rooms[:2]:
            request = await comm.Irecv(room, 0)
            advance(request, polls)
            assert request.cancel()
            await assert_cancelled(request)
            room[:] = -1
        await comm.Recv(rooms[2], 0)
        assert np.array_equal(rooms[2], data)
        assert (rooms[0] == -1).all()
        assert (rooms[1] == -1).all()


async def test_both_ends_can_cancel_one_transfer(comm, count):
    for step, polls in enumerate(POLLS):
        data, room = np.arange(count) + step, np.empty(count, int)
        await comm.barrier()
        requests = [await comm.Isend(data, 1 - comm.rank), await comm.Irecv(room)]
        advance(requests[1], polls)
        for request in requests:
            request.cancel()
        again = await comm.Irecv(final := np.empty(count, int))
        await asyncio.wait(requests)
        data[:] = room[:] = -1
        await again
        assert np.array_equal(final, np.arange(count) + step)
        assert (room == -1).all()


@pytest.mark.ranks(1, env={"AIOMPI_SLICE_SIZE": "1K"})
async def test_further_cancellations_do_not_cut_the_private_copy_short(comm):
    data = np.arange(10 * COUNT)
    await comm.sendrecv(None, 0)
    task = await started(comm.Send(data, 0))
    while task.cancel():
        await asyncio.sleep(0)
    assert task.cancelled()
    data[:] = -1
    await comm.Recv(data)
    assert np.array_equal(data, np.arange(10 * COUNT))


@alone
async def test_a_cancelled_receive_of_a_claimed_message_returns_it(comm):
    await comm.send("claimed", 0)
    await comm.send("later", 0)
    request = await (await comm.mprobe()).irecv()
    assert request.cancel()
    assert [await comm.recv(), await comm.recv()] == ["claimed", "later"]
