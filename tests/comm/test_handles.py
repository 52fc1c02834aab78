"""Copies of handles, and the corners of mpi4py's request interface."""

import asyncio
import threading

import pytest

import aiompi as MPI
from aiompi._util import handles as ids
from aiompi.testing import simulate

alone = pytest.mark.ranks(1, timeout=20)


@alone
async def test_a_copy_of_a_request_is_a_handle_on_the_same_operation(comm):
    assert MPI.Request(MPI.REQUEST_NULL) == MPI.REQUEST_NULL
    copy = MPI.Request(await comm.irecv())
    await comm.send("same", 0)
    assert await copy.wait() == "same"


@alone
async def test_a_copy_of_a_persistent_request_can_be_started(comm):
    copy, room = MPI.Prequest(comm.Send_init(b"a", 0)), bytearray(1)
    await copy.Start()
    await comm.Recv(room)
    await copy.Wait()
    assert room == b"a"


@alone
async def test_a_message_is_received_once_through_any_of_its_copies(comm):
    assert MPI.Message(MPI.MESSAGE_NO_PROC) == MPI.MESSAGE_NO_PROC
    await comm.send("once", 0)
    message = await comm.mprobe()
    copy = MPI.Message(message)
    assert copy == message
    message.free()
    assert await copy.recv() == "once"
    assert message == MPI.MESSAGE_NULL


@alone
async def test_handles_that_are_equal_have_equal_hashes(comm):
    sends = [await comm.isend(None, 0) for _ in range(2)]
    claims = [await comm.mprobe(source=source) for source in (0, 0, MPI.PROC_NULL, MPI.PROC_NULL)]
    handles = [*sends, MPI.Request(), MPI.Request(), *claims, MPI.Message(claims[0]), MPI.Message()]
    hashes = [hash(handle) for handle in handles]
    await MPI.Request.Waitall(sends)
    for claim in claims[:2]:
        await claim.recv()
    assert [hash(handle) for handle in handles] == hashes
    assert all(hash(one) == hash(other) for one in handles for other in handles if one == other)
    assert sends == [MPI.REQUEST_NULL] * 2
    assert claims == [MPI.MESSAGE_NULL] * 2 + [MPI.MESSAGE_NO_PROC] * 2
    assert len({MPI.REQUEST_NULL, MPI.MESSAGE_NULL, MPI.MESSAGE_NO_PROC}) == 3
    assert await asyncio.gather(sends[0], MPI.REQUEST_NULL) == [None, None]


@alone
async def test_statuses_may_be_a_tuple_and_get_status_has_lower_case_forms(comm):
    await comm.send(None, 0, 7)
    requests, status = [await comm.irecv()], MPI.Status()
    while not MPI.Request.get_status_all(requests):
        pass
    assert MPI.Request.get_status_any(requests) == (0, True)
    assert MPI.Request.get_status_some(requests) == [0]
    await MPI.Request.Waitall(requests, (status,))
    assert status.tag == 7


@alone
async def test_an_empty_message_fits_any_element_type(comm):
    await comm.Send([None, 0, MPI.INT], 0)
    assert (await comm.Recv([bytearray(8), MPI.DOUBLE])).count == 0


@pytest.mark.ranks(2, timeout=20)
async def test_a_leftover_receive_can_be_cancelled_after_its_source_has_left(comm):
    if comm.rank == 0:
        await comm.barrier()
        await MPI.leave()
        return
    leftover, status = await comm.irecv(source=0, tag=99), MPI.Status()
    await comm.barrier()
    with pytest.raises(MPI.PeerLeftError):
        await comm.recv(source=0)
    leftover.Cancel()
    await leftover.Wait(status)
    assert status.Is_cancelled()


async def test_an_id_works_until_its_object_is_freed():
    async def main(comm):
        number = (await comm.Dup()).py2f()
        await comm.Dup()
        found = MPI.Comm.f2py(number)
        assert await found.allreduce(1) == 1
        with pytest.raises(ValueError, match="id of no Group"):
            MPI.Group.f2py(number)
        found.Free()
        with pytest.raises(ValueError, match="or that was freed"):
            MPI.Comm.f2py(number)

    await simulate(main, ranks=1)


@pytest.mark.parametrize("make", [MPI.Info.Create, MPI.INT.Dup, lambda: MPI.Op.Create(print)])
def test_the_ids_of_freed_objects_do_not_pile_up(make):
    kind = type(make())
    make().toint()  # the first id also gives one to each constant
    before, numbers = len(ids._handles), set()
    for _ in range(1000):
        made = make()
        numbers.add(made.handle)
        kind.fromhandle(made.handle).Free()
    assert len(numbers) == 1000
    assert len(ids._handles) < 2 * before + 50


@alone
async def test_another_thread_can_complete_a_generalized_request(comm):
    awaited, polled = MPI.Grequest.Start(), MPI.Grequest.Start()
    thread = threading.Thread(target=polled.complete, args=["polled"])
    thread.start()
    thread.join()
    assert polled.test() == (True, "polled")
    completing = asyncio.to_thread(awaited.complete, "awaited")
    assert await asyncio.gather(awaited, completing) == ["awaited", None]
    with pytest.raises(ValueError, match="completed already"):
        awaited.Complete()


async def test_a_generalized_request_can_time_out_or_fail():
    async def main(comm):
        calls = []
        request = MPI.Grequest.Start(None, lambda: calls.append("free"), calls.append)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 1)
        assert calls == [False]
        request.Complete()
        assert calls == [False, "free"]
        request = MPI.Grequest.Start(lambda status: 1 / 0, lambda: calls.append("freed too"))
        request.Complete()
        with pytest.raises(MPI.MPIError, match="query_fn raised ZeroDivisionError"):
            await request.Wait()
        assert calls[-1] == "freed too"

    await simulate(main, ranks=1)
