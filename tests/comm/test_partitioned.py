"""Partitioned sends: matching, early delivery, and what each mistake or failure leads to."""

import asyncio
from functools import partial

import numpy as np
import pytest

import aiompi as MPI
from aiompi.core.rank import Rank
from aiompi.testing import kill, simulate

pair = pytest.mark.ranks(2, simulate=True)
SMALL, LARGE = 12, 60_000
NO_CREDIT = {"AIOMPI_BUDGET": "0"}
teams = {}


def channel(comm, array, sent=4, received=4, tag=0):
    """Rank 0 sends, and rank 1 receives."""
    if comm.rank == 0:
        return comm.Psend_init(array, sent, 1, tag)
    return comm.Precv_init(array, received, 0, tag)


async def transfer(comm, request, partitions=4):
    await request.Start()
    if comm.rank == 0:
        for partition in range(partitions):
            await request.Pready(partition)
    await request.Wait()


async def check_transfer(comm, request, array, value):
    array[:] = value if comm.rank == 0 else -1
    await transfer(comm, request)
    assert (array == value).all()


async def until_arrived(request, partition):
    while not request.Parrived(partition):
        await asyncio.sleep(1e-4)


async def exchange(comm):
    other, status = 1 - comm.rank, MPI.Status()
    for count in (0, SMALL, LARGE):
        for step in (1, 2):
            sent, received = np.zeros(count * step)[::step], np.zeros(count * step)[::step]
            requests = [comm.Precv_init(received, 6, other, 5), comm.Psend_init(sent, 4, other, 5)]
            for turn in range(3):
                sent[:] = np.arange(count) + turn + comm.rank
                await MPI.Prequest.Startall(requests)
                if turn == 0:
                    for partition in (2, 0, 3, 1):
                        await requests[1].Pready(partition)
                elif turn == 1:
                    await requests[1].Pready_range(1, 3)
                    await requests[1].Pready_range(0, 0)
                else:
                    await requests[1].Pready_list(np.array([3, 0, 1]))
                    await requests[1].Pready_list([])
                    await requests[1].Pready_list((2,))
                await MPI.Request.Waitall(requests, [status, MPI.Status()])
                assert (received == np.arange(count) + turn + other).all()
                assert (status.source, status.tag, status.count) == (other, 5, 8 * count)


async def test_partitions_arrive_over_every_protocol(comm, each_protocol):
    await exchange(comm)


@pytest.mark.parametrize("options", [{}, {"strict": True}, {"env": NO_CREDIT}], ids=str)
@pytest.mark.parametrize("count", [SMALL, LARGE])
async def test_a_ready_partition_arrives_before_the_others_are_ready(count, options):
    async def main(comm):
        array = np.arange(count) * (1 - comm.rank)
        request = channel(comm, array, 4, 6)
        await request.Start()
        if comm.rank == 0:
            await request.Pready(3)
            await comm.recv()
            assert not request.Test()
            await request.Pready_range(0, 2)
        else:
            await until_arrived(request, 5)
            assert (array[-count // 6 :] == np.arange(count)[-count // 6 :]).all()
            assert not any(map(request.Parrived, range(5)))  # 4 has only a half
            await comm.send(None, 0)
        await request
        assert (array == np.arange(count)).all()
        assert comm.rank == 0 or all(map(request.Parrived, range(6)))

    await simulate(main, ranks=2, **options)


@pair
async def test_requests_match_in_the_order_of_their_init_calls_and_no_other_message(comm):
    arrays = [np.full(4, (1 - comm.rank) * number) for number in (1, 2, 3)]
    ordinary = await comm.irecv() if comm.rank else None
    requests = [channel(comm, array) for array in arrays]
    requests.pop(0).Free()
    for request in requests[:: 1 if comm.rank else -1]:
        await transfer(comm, request)
    assert [array[0] for array in arrays[1:]] == [2, 3]
    if comm.rank == 0:
        await comm.send("ordinary", 1)
    else:
        assert await ordinary == "ordinary"


@pair
async def test_a_sender_may_be_many_starts_ahead(comm):
    array = np.zeros(4)
    if comm.rank:
        await comm.Barrier()
    request = channel(comm, array)
    for turn in range(20):
        await check_transfer(comm, request, array, turn)
    if comm.rank == 0:
        await comm.Barrier()


@pair
async def test_every_kind_of_buffer_and_peer(comm):
    expected = np.arange(12.0).reshape(4, 3)
    given = np.asfortranarray(expected).astype(">f8") if comm.rank == 0 else np.zeros((4, 3))
    request = channel(comm, given)
    await request.Start()
    if comm.rank == 0:
        await request.Pready_range(0, 1)
        await comm.Barrier()
        await comm.Barrier()
        await request.Pready_range(2, 3)
    else:
        await comm.Barrier()
        assert not request.Parrived(0)  # the first columns are no whole row
        await comm.Barrier()
    await request
    assert (given == expected).all()

    array = np.arange(30) * (1 - comm.rank)
    column = MPI.LONG.Create_vector(2, 1, 2).Commit()
    request = channel(comm, [array, 2, MPI.LONG] if comm.rank else [array, 1, column])
    column.Free()
    await transfer(comm, request)
    assert comm.rank == 0 or array[:9].tolist() == [0, 2, 3, 5, 6, 8, 9, 11, 0]

    inter = await MPI.COMM_SELF.Create_intercomm(0, comm, 1 - comm.rank)
    for each, peer in [(inter, 0), (comm, comm.rank), (comm, MPI.PROC_NULL)]:
        room = bytearray(2)
        receive, send = each.Precv_init(room, 1, peer, 1), each.Psend_init(b"ab", 2, peer, 1)
        await MPI.Prequest.Startall([receive, send])
        await send.Pready_list([1, 0])
        assert ((await receive).source, await send) == (peer, None)
        assert room == (bytes(2) if peer == MPI.PROC_NULL else b"ab")


@pytest.mark.ranks(1, simulate=True)
async def test_bad_arguments_are_refused_and_mark_nothing(comm):
    sent, received = np.arange(4), np.zeros(4, int)
    for call, error_class, words in [
        (partial(comm.Precv_init, received, 4, tag=0), MPI.ERR_RANK, "no wildcard"),
        (partial(comm.Precv_init, received, 4, 0), MPI.ERR_TAG, "no wildcard"),
        (partial(comm.Precv_init, b"ab", 2, 0, 0), MPI.ERR_BUFFER, "read-only"),
        (partial(comm.Psend_init, sent, 3, 0), MPI.ERR_COUNT, "not 3 equal partitions"),
        (partial(comm.Psend_init, [sent, 2, MPI.LONG], 4, 0), MPI.ERR_COUNT, "outside"),
        (partial(comm.Psend_init, sent, 0, 0), MPI.ERR_ARG, "partitions is 0"),
        (partial(comm.Psend_init, sent, 1 << 40, 0), MPI.ERR_ARG, "partitions is"),
        (partial(comm.Psend_init, sent, 4, 1), MPI.ERR_RANK, "dest=1"),
        (partial(comm.Psend_init, sent, 4, 0, 0, {}), MPI.ERR_INFO, "info"),
    ]:
        with pytest.raises(MPI.MPIError, match=f"_init on rank 0: .*{words}") as caught:
            call()
        assert caught.value.error_class == error_class
    send, receive = comm.Psend_init(sent, 4, 0), comm.Precv_init(received, 2, 0, 0)
    assert (receive.Parrived(1), MPI.Prequest().Parrived(0)) == (True, True)
    with pytest.raises(ValueError, match="call Start first"):
        await send.Pready(0)
    twin = MPI.Prequest(send)
    await MPI.Prequest.Startall([send, receive])
    await send.Pready(2)
    for call, words in [
        (partial(send.Pready, 2), "partition 2 is marked ready twice"),
        (partial(send.Pready_range, 0, 3), "partition 2 is marked ready twice"),
        (partial(send.Pready_list, [0, 1, 0]), "partition 0 is marked ready twice"),
        (partial(send.Pready_list, [0, 4]), "the partition is 4; give 0 to 3"),
        (partial(send.Pready, -1), "the partition is -1"),
        (partial(send.Pready, "0"), "give an int"),
        (partial(send.Pready_list, 0), "give a sequence"),
        (partial(send.Pready_range, 1, 0), "reversed"),
        (partial(receive.Parrived, 2), "give 0 to 1"),
        (partial(receive.Pready, 0), "needs a request from Psend_init"),
        (partial(send.Parrived, 0), "needs a request from Precv_init"),
        (partial(comm.Send_init(sent, 0).Pready_list, [0]), "needs a request from Psend_init"),
        (partial(MPI.Prequest().Pready, 0), "null"),
        (send.Start, "still active"),
        (twin.Start, "still active"),
    ]:
        with pytest.raises(MPI.MPIError, match=words):
            await call()
    send.Cancel()
    receive.Cancel()
    await send.Pready_list([0, 1, 3])
    await MPI.Request.Waitall([send, receive])
    assert (received == sent).all()


@pair
@pytest.mark.parametrize("count", [SMALL, LARGE])
async def test_a_buffer_of_another_size_or_type_fails_the_receive_only(comm, count):
    for room, kind, words in [
        (np.zeros(count - 4), MPI.TruncateError, f"has {8 * count} bytes"),
        (np.zeros(count + 4), MPI.MismatchError, f"has {8 * count} bytes"),
        (np.zeros(count, int), MPI.MismatchError, "is float64, but the receive expects int64"),
    ]:
        request = channel(comm, room if comm.rank else np.ones(count))
        for _ in range(2):
            if comm.rank == 0:
                await transfer(comm, request)
                continue
            await request.Start()
            with pytest.raises(kind, match=words):
                await until_arrived(request, 0)
            with pytest.raises(kind, match=words):
                await request.Wait()
        assert not room.any()


@pair
@pytest.mark.parametrize("count", [SMALL, LARGE])
@pytest.mark.parametrize("ready", [0, 2])
async def test_a_cancelled_or_freed_send_fails_its_receive(comm, count, ready):
    array = np.zeros(count)
    request = channel(comm, array)
    for give_up in (request.cancel, request.Free):
        await check_transfer(comm, request, array, 7)
        await request.Start()
        if comm.rank == 0:
            await request.Pready_list(range(ready))
            give_up()
            await request.Wait()
        else:
            with pytest.raises(MPI.MPIError, match="was cancelled by its sender"):
                await request.Wait()


@pair
@pytest.mark.parametrize("count", [SMALL, LARGE])
async def test_a_cancelled_receive_loses_no_message_unnoticed(comm, count):
    array = np.zeros(count)
    request = channel(comm, array) if comm.rank else None
    for _ in range(2):  # before and after the sender's init call
        if comm.rank:
            await request.Start()
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(request, 1)
        await comm.Barrier()
        request = request or channel(comm, array)
        await check_transfer(comm, request, array, 3)
    await request.Start()
    if comm.rank == 0:
        await request.Pready(0)
        await comm.Barrier()
        await request.Pready_range(1, 3)
        await request.Wait()
    else:
        await until_arrived(request, 0)
        request.cancel()
        await request.Wait()
        await comm.Barrier()
        with pytest.raises(MPI.MPIError, match="is lost, since its receive was cancelled"):
            await transfer(comm, request)
    await check_transfer(comm, request, array, 4)


@pytest.mark.parametrize("seed", range(12))
async def test_each_start_gets_its_own_message_or_an_error_whenever_either_side_cancels(seed):
    async def main(comm):
        dice, array = np.random.default_rng([seed, comm.rank]), np.zeros(LARGE)
        request, turn = channel(comm, array), 0
        while turn < 6:
            array[:] = -1 if comm.rank else turn
            await request.Start()
            if comm.rank == 0:
                await request.Pready_list(dice.permutation(4))
            try:
                await asyncio.wait_for(request, 10 ** dice.uniform(-6, -2))
                assert (array == turn).all()
            except TimeoutError:
                await request.Wait()
                turn -= comm.rank
            except MPI.MPIError as error:
                assert "cancelled" in str(error)  # noqa: PT017
            turn += 1
        await comm.Barrier()

    await simulate(main, ranks=2, seed=seed, env=NO_CREDIT if seed % 2 else None)


@pytest.mark.ranks(2, simulate=True, on_failure="continue")
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("matched", [False, True])
async def test_a_dead_peer_fails_every_start(comm, victim, matched):
    request = channel(comm, np.zeros(LARGE)) if matched or comm.rank != victim else None
    await comm.Barrier()
    if comm.rank == victim:
        await asyncio.sleep(1)
        kill(victim)
    for _ in range(2):
        with pytest.raises(MPI.ProcFailedError, match="_init"):
            await transfer(comm, request)


@pair
async def test_revoking_the_communicator_fails_both_sides(comm):
    twin = await comm.Dup()
    request = channel(twin, np.zeros(LARGE))
    await request.Start()
    if comm.rank == 0:
        await request.Pready(0)
    await comm.Barrier()
    if comm.rank:
        twin.Revoke()
    with pytest.raises(MPI.RevokedError):
        await request.Wait()
    for each in (request, channel(twin, np.zeros(4))):
        with pytest.raises(MPI.RevokedError):
            await transfer(comm, each)


@pair
async def test_a_transfer_outlives_its_communicator_and_then_nothing_is_left(comm):
    owner = Rank.of(comm._known())
    for turn in range(12):
        twin, array = await comm.Dup(), np.full(4, 1 - comm.rank)
        request, unmatched = channel(twin, array), twin.Precv_init(array, 1, 0, 9)
        await request.Start()
        await comm.Barrier()
        twin.Free()
        if comm.rank == 0:
            await request.Pready_range(0, 3)
        await request.Wait()
        assert array.all(), turn
        with pytest.raises(ValueError, match="was freed"):
            await unmatched.Start()
    assert len(owner.contexts) < 8


async def send_or_fail(value, failing):
    team = teams[MPI.COMM_WORLD.rank]
    if team.rank == failing:
        raise KeyError("before the init call")
    array = np.full(4, 0 if team.rank else value)
    await transfer(team, channel(team, array))
    return int(array[0])


@pytest.mark.ranks(3, simulate=True)
@pytest.mark.parametrize("failing", [0, 1])
async def test_a_request_of_a_pool_task_that_failed_matches_nothing_later(comm, failing):
    teams[comm.rank] = await comm.Split(0 if comm.rank else MPI.UNDEFINED)
    async with MPI.Pool(comm) as pool:
        if comm.rank == 0:
            with pytest.raises(KeyError):
                await pool.run_all(send_or_fail, 1, failing)
            assert await pool.run_all(send_or_fail, 2, None) == [2, 2]


async def test_reports_say_what_each_side_waits_for():
    async def main(comm):
        request = channel(comm, np.zeros(4), 4, 2)
        await request.Start()
        if comm.rank == 0:
            await request.Pready_range(0, 1)
            await request.Wait()
        unmatched = comm.Precv_init(np.zeros(4), 2, 0, 8)
        await unmatched.Start()
        await MPI.Request.Waitall([request, unmatched])

    with pytest.raises(MPI.DeadlockError) as caught:
        await simulate(main, ranks=2)
    for text in [
        "(partitions=4, dest=1, tag=0) on rank 0, waiting for Pready of partition 2 and 1 more",
        "Precv_init(partitions=2, source=0, tag=0) on rank 1, with 1 of 2 partitions arrived",
        "tag=8) on rank 1, waiting for rank 0 to call Psend_init",
    ]:
        assert text in str(caught.value)


async def test_partitions_that_were_never_received_are_logged(caplog):
    async def main(comm):
        request = channel(comm, np.zeros(4))
        if comm.rank == 0:
            await transfer(comm, request)
        await comm.Barrier()

    await simulate(main, ranks=2)
    assert caplog.messages == ["rank 1 never received some of the partitions from rank 0"]
