"""Requests as MPI sees them, and as asyncio does."""

import asyncio
import gc
import inspect
import weakref

import numpy as np
import pytest

import aiompi as MPI
from aiompi import Request

alone = pytest.mark.ranks(1, timeout=20)


async def receives(comm, count):
    return [await comm.irecv(tag=tag) for tag in range(count)]


async def complete(comm, requests, *tags):
    """Complete some of `receives`, without reporting them."""
    for tag in tags:
        await comm.send(f"m{tag}", 0, tag)
    await asyncio.wait([requests[tag] for tag in tags])


@pytest.mark.parametrize("size", [1, 300_000])
async def test_a_bare_test_loop_advances_from_the_first_message(comm, each_protocol, size):
    room = bytearray(size)
    requests = [await comm.Isend(b"x" * size, 1 - comm.rank), await comm.Irecv(room)]
    for request in requests:
        while not request.Test():
            pass
    assert room == b"x" * size


async def test_a_request_advances_unawaited_and_keeps_its_buffer_alive(comm, each_protocol):
    room, arrived = np.zeros(50_000), asyncio.Event()
    send = await comm.Isend(np.arange(50_000.0), 1 - comm.rank)
    gc.collect()
    receive = await comm.Irecv(room)
    receive.add_done_callback(lambda _: arrived.set())
    await arrived.wait()
    assert np.array_equal(room, np.arange(50_000))
    assert receive.result().count == room.nbytes
    await send


async def test_a_finished_request_lets_go_of_its_buffer(comm, each_protocol):
    for size in [1, 200_000]:
        data, room = np.ones(size, "u1"), np.empty(size, "u1")
        alive = [weakref.ref(data), weakref.ref(room)]
        requests = [await comm.Isend(data, 1 - comm.rank), await comm.Irecv(room)]
        await Request.Waitall(requests)
        await comm.barrier()
        del data, room
        assert [each() is None for each in alive] == [True, True]


@alone
async def test_results_are_the_object_the_status_or_none_any_number_of_times(comm):
    sends = [await comm.isend([1], 0), await comm.Isend(b"ab", 0, 4)]
    objects, buffers = await comm.irecv(), await comm.Irecv(bytearray(2))
    assert [await each for each in sends * 2] == [None] * 4
    assert await objects == [1]
    assert await objects is objects.result()
    assert (await buffers).tag == (await buffers).tag == buffers.result().tag == 4
    assert objects.exception() is None


@alone
@pytest.mark.parametrize("how", ["await", "Wait", "Test", "Waitall", "Testany", "Waitsome"])
async def test_a_request_is_null_once_reported_and_not_before(comm, how):
    [request] = requests = await receives(comm, 1)
    members = {request}
    with pytest.raises(asyncio.InvalidStateError):
        request.result()
    await complete(comm, requests, 0)
    assert request.done()
    assert request.Get_status()
    assert request
    assert request != MPI.REQUEST_NULL
    if how == "await":
        await request
    else:
        answer = getattr(Request, how)(request if how in ("Wait", "Test") else requests)
        if inspect.isawaitable(answer):
            await answer
    assert not request
    assert request == MPI.REQUEST_NULL
    assert request in members
    assert request.result() == "m0"
    assert await Request.Waitany(requests) == MPI.UNDEFINED


@alone
async def test_requests_compare_by_identity(comm):
    one, two = await comm.isend(1, MPI.PROC_NULL), await comm.isend(1, MPI.PROC_NULL)
    await Request.Waitall([one, two])
    assert one != two
    assert len({one, two, one}) == 2


@alone
async def test_the_any_family_reports_each_request_once(comm):
    requests, status = await receives(comm, 3), MPI.Status()
    assert Request.testany(requests) == (MPI.UNDEFINED, False, None)
    await complete(comm, requests, 2)
    assert Request.Get_status_any(requests) == (2, True)
    assert await Request.waitany(requests, status) == (2, "m2")
    assert status.tag == 2
    await complete(comm, requests, 1, 0)
    assert Request.testany(requests) == (0, True, "m0")
    assert await Request.Waitany(requests) == 1
    assert Request.Testany(requests) == (MPI.UNDEFINED, True)


@alone
async def test_the_some_family_reports_all_that_are_complete(comm):
    requests, statuses = await receives(comm, 4), []
    assert Request.testsome(requests) == ([], [])
    await complete(comm, requests, 3, 1)
    assert Request.Get_status_some(requests) == [1, 3]
    assert await Request.waitsome(requests, statuses) == ([1, 3], ["m1", "m3"])
    assert [status.tag for status in statuses] == [1, 3]
    await complete(comm, requests, 0, 2)
    assert Request.Testsome(requests) == [0, 2]
    assert await Request.Waitsome(requests) is None


@alone
async def test_the_all_family_reports_all_or_none(comm):
    requests, statuses = [*await receives(comm, 2), MPI.REQUEST_NULL], []
    await complete(comm, requests, 0)
    assert Request.testall(requests) == (False, None)
    assert not Request.Get_status_all(requests)
    assert requests[0]
    await complete(comm, requests, 1)
    assert Request.testall(requests, statuses) == (True, ["m0", "m1", None])
    assert [status.tag for status in statuses] == [0, 1, MPI.ANY_TAG]
    assert await Request.Waitall(requests)
    assert await Request.waitall([]) == []


@alone
async def test_waitall_raises_one_failure_and_keeps_the_other_results(comm):
    requests, statuses = [await comm.irecv(), await comm.Irecv(bytearray(1))], []
    await comm.send("good", 0)
    await comm.Send(b"too long", 0)
    with pytest.raises(MPI.TruncateError):
        await Request.Waitall(requests, statuses)
    assert [status.error for status in statuses] == [MPI.SUCCESS, MPI.ERR_TRUNCATE]
    assert await Request.waitall(requests) == ["good", None]


async def test_persistent_requests_carry_the_buffer_as_it_is_at_each_start(comm, each_protocol):
    data, room, other = np.empty(20_000), np.empty(20_000), 1 - comm.rank
    receive = comm.Recv_init(room, other, 2)
    for make in [comm.Send_init, comm.Ssend_init, comm.Rsend_init, comm.Bsend_init]:
        send = make(data, other, 2)
        for step in range(3):
            data[:] = step + comm.rank
            if step:
                await MPI.Prequest.Startall([receive, send])
                await Request.Waitall([receive, send])
            else:
                await receive.Start()
                await send.Start()
                assert (await receive).count == room.nbytes
                await send
            assert (room == step + other).all()
        assert send
        send.Free()
        assert send == MPI.REQUEST_NULL


@alone
async def test_a_persistent_request_is_no_future_and_starts_only_when_inactive(comm):
    request, status = comm.Recv_init(bytearray(1)), MPI.Status()
    assert not asyncio.isfuture(request)
    assert request.Test()
    with pytest.raises(ValueError, match="twice"):
        await MPI.Prequest.Startall([request, request])
    await request.Start()
    with pytest.raises(ValueError, match="still active"):
        await request.Start()
    request.Cancel()
    await request.Wait(status)
    assert status.Is_cancelled()
    await request.Start()
    await comm.Send(b"x", 0)
    assert (await request).count == 1
    request.Free()
    with pytest.raises(ValueError, match="freed"):
        await request.Start()


async def test_asyncio_functions_take_requests(comm, each_transport):
    requests = await receives(comm, 8)
    assert asyncio.isfuture(requests[0])
    await comm.barrier()
    for tag in range(7):
        await comm.send(tag, 1 - comm.rank, tag)
    assert await asyncio.gather(*requests[:2]) == [0, 1]
    assert await asyncio.wait_for(requests[2], 20) == 2
    assert await asyncio.shield(requests[3]) == 3
    assert {await each for each in asyncio.as_completed(requests[4:6])} == {4, 5}
    done, pending = await asyncio.wait(requests[6:], return_when=asyncio.FIRST_COMPLETED)
    assert ([each.result() for each in done], pending) == ([6], {requests[7]})
    assert requests[7].cancel()


async def test_calls_run_as_tasks_of_a_task_group(comm, each_protocol):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(comm.recv(tag=tag)) for tag in range(20)]
        for tag in reversed(range(20)):
            group.create_task(comm.ssend([tag] * 100, 1 - comm.rank, tag))
    assert [task.result() for task in tasks] == [[tag] * 100 for tag in range(20)]


@alone
async def test_many_tasks_can_await_one_request(comm):
    request = await comm.irecv()
    tasks = [asyncio.create_task(asyncio.wait_for(request, None)) for _ in range(3)]
    await asyncio.sleep(0)
    await comm.send("shared", 0)
    assert await asyncio.gather(*tasks) == ["shared"] * 3


@alone
async def test_done_callbacks_run_once_from_the_loop_unless_removed(comm):
    requests, kept, removed = await receives(comm, 1), [], []
    requests[0].add_done_callback(kept.append)
    requests[0].add_done_callback(removed.append)
    assert requests[0].remove_done_callback(removed.append) == 1
    await complete(comm, requests, 0)
    requests[0].add_done_callback(kept.append)
    assert (kept, removed) == (requests, [])
    await asyncio.sleep(0)
    assert kept == requests * 2
    assert await requests[0] == "m0"


@alone
async def test_a_loop_of_calls_that_never_wait_lets_other_tasks_run(comm):
    other = asyncio.create_task(asyncio.sleep(0, "ran"))
    while not other.done():
        await comm.send(1, 0)
        await comm.recv()
    assert other.result() == "ran"


@alone
@pytest.mark.parametrize("call", ["irecv", "ibarrier"])
async def test_a_dropped_request_is_logged_with_its_source_line(comm, caplog, call):
    line = inspect.currentframe().f_lineno + 1
    await getattr(comm, call)()
    gc.collect()
    [record] = caplog.records
    assert call in record.getMessage()
    assert f"test_requests.py:{line}" in record.getMessage()


@alone
async def test_an_error_that_is_never_retrieved_is_logged(comm, caplog):
    line = inspect.currentframe().f_lineno + 1
    request = await comm.Irecv(bytearray(1))
    await comm.Send(b"too long", 0)
    await asyncio.wait([request])
    del request
    await asyncio.sleep(0)
    gc.collect()
    [message] = [each.getMessage() for each in caplog.records if each.levelname == "ERROR"]
    assert "8 bytes" in message
    assert f"test_requests.py:{line}" in message


@alone
async def test_dropped_sends_and_freed_or_cancelled_receives_are_not_logged(comm, caplog):
    room = bytearray(200_000)
    (await comm.irecv()).cancel()
    (await comm.Irecv(room)).Free()
    await comm.Isend(b"x" * 200_000, 0)
    await comm.isend("dropped", 0)
    gc.collect()
    assert await comm.recv() == "dropped"
    assert caplog.records == []


@alone
async def test_a_coroutine_in_place_of_a_request_is_a_type_error_that_says_so(comm):
    with pytest.raises(TypeError, match=r"coroutine.*await"):
        await Request.Waitall([comm.isend(1, 0), comm.irecv()])
    with pytest.raises(TypeError, match=r"coroutine.*await"):
        Request.Testany([comm.irecv()])
