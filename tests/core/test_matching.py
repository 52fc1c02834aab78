"""Which receive gets which message: tags, wildcards, probes, `messages` and `discard`."""

import asyncio
import copy
import gc
import pickle

import numpy as np
import pytest

import aiompi as MPI


async def test_tags_select_messages_out_of_order(comm, each_protocol):
    tags = [*range(40), 2**31 - 1, 2**63 - 1]
    sends = [await comm.isend([tag] * 50, 1 - comm.rank, tag) for tag in tags]
    for tag in reversed(tags):
        assert await comm.recv(tag=tag) == [tag] * 50
    await MPI.Request.Waitall(sends)


async def test_the_earliest_posted_receive_wins_wildcard_or_not(comm, each_protocol):
    other = 1 - comm.rank
    patterns = [
        (other, 5),
        (MPI.ANY_SOURCE, 5),
        (other, MPI.ANY_TAG),
        (MPI.ANY_SOURCE, MPI.ANY_TAG),
    ]
    requests = [await comm.irecv(None, *pattern) for pattern in (patterns + patterns[::-1]) * 3]
    await comm.barrier()
    for number in range(24):
        await comm.send(number, other, 5)
    assert await MPI.Request.waitall(requests) == list(range(24))


@pytest.mark.ranks(4, transport=["shm", "tcp"])
async def test_wildcards_keep_each_senders_order(comm):
    if comm.rank:
        for number in range(50):
            await comm.send((comm.rank, number), 0, number % 3)
        return
    seen, status = {1: [], 2: [], 3: []}, MPI.Status()
    for _ in range(150):
        source, number = await comm.recv(status=status)
        assert (status.source, status.tag) == (source, number % 3)
        seen[source].append(number)
    assert list(seen.values()) == [list(range(50))] * 3


@pytest.mark.ranks(1)
async def test_communicators_and_collectives_do_not_see_each_others_messages(comm):
    await MPI.COMM_SELF.send("self", 0)
    await comm.barrier()
    assert not comm.iprobe()
    assert await MPI.COMM_SELF.recv() == "self"


async def test_a_probe_gives_the_size_and_leaves_the_message(comm, each_protocol):
    for count in [0, 3, 50_000]:
        if comm.rank == 0:
            await comm.Send(np.arange(count, dtype="d"), 1, 9)
            continue
        probed, again = MPI.Status(), MPI.Status()
        assert await comm.Probe(status=probed)
        assert comm.Iprobe(0, 9, again)
        assert not comm.iprobe(0, 8)
        room = np.empty(probed.Get_count(MPI.DOUBLE))
        assert await comm.Recv(room, probed.Get_source(), probed.Get_tag()) == probed == again
        assert np.array_equal(room, np.arange(count))


@pytest.mark.parametrize("probe", ["iprobe", "improbe"])
async def test_a_bare_probe_loop_advances_from_the_first_message(comm, each_transport, probe):
    if comm.rank == 0:
        await comm.send("first", 1)
        return
    while not (found := getattr(comm, probe)(0)):
        pass
    assert await (comm if found is True else found).recv() == "first"


@pytest.mark.ranks(1)
async def test_a_probe_goes_on_waiting_if_its_message_is_taken_first(comm):
    status = MPI.Status()
    probe = asyncio.create_task(comm.probe(status=status))
    await asyncio.sleep(0)
    taker = await comm.irecv(tag=1)
    await comm.send("taken", 0, 1)
    assert await taker == "taken"
    await comm.send("left", 0, 2)
    await probe
    assert (status.tag, await comm.recv()) == (2, "left")


@pytest.mark.ranks(1)
async def test_a_loop_of_probes_lets_other_tasks_run(comm):
    await comm.send("not mine", 0, 1)
    await comm.send("mine", 0, 2)
    status = MPI.Status()
    await comm.probe(tag=2)
    taker = asyncio.create_task(comm.recv(tag=1))
    for _ in range(100_000):
        await comm.probe(status=status)
        if status.tag == 2:
            break
    assert status.tag == 2
    assert (await taker, await comm.recv()) == ("not mine", "mine")


@pytest.mark.ranks(1)
async def test_cancelling_a_loop_of_probes_leaves_the_message_once(comm):
    async def watch():
        for _ in range(100_000):
            await comm.probe()

    await comm.send("once", 0)
    await comm.probe()
    watcher = asyncio.create_task(watch())
    await asyncio.sleep(0)
    watcher.cancel()
    with pytest.raises(asyncio.CancelledError):
        await watcher
    assert await comm.recv() == "once"
    assert not comm.iprobe()


@pytest.mark.ranks(1)
async def test_a_probe_does_not_wait_for_its_own_tasks_checkpoint(comm):
    async with MPI.checkpoint():
        with pytest.raises(MPI.MPIError, match="inside checkpoint"):
            await comm.probe()


async def test_a_matched_probe_hides_its_message_from_other_receives(comm, each_protocol):
    values = [bytes([number]) * size for number, size in enumerate([1, 200_000, 1, 200_000, 1])]
    if comm.rank == 0:
        starts = [comm.isend, comm.isend, comm.Isend, comm.Isend, comm.isend]
        sends = [await start(value, 1) for start, value in zip(starts, values, strict=True)]
        await MPI.Request.Waitall(sends)
        return
    status, rooms = MPI.Status(), [bytearray(1), bytearray(200_000)]
    claims = [await comm.mprobe(), await MPI.Message.probe(comm), await comm.Mprobe(0)]
    claims.append(await comm.Mprobe(status=status))
    assert await comm.recv() == values[4]
    assert await (await claims[3].Irecv(rooms[1])) == status
    await claims[2].Recv(rooms[0])
    assert rooms == values[2:4]
    assert await (await claims[1].irecv()) == values[1]
    assert await claims[0].recv() == values[0]
    assert claims == [MPI.MESSAGE_NULL] * 4
    with pytest.raises(ValueError, match="received already"):
        await claims[0].recv()


@pytest.mark.ranks(1)
async def test_matched_probes_of_nothing_and_of_proc_null(comm):
    assert comm.improbe() is None
    claim, status = await comm.mprobe(MPI.PROC_NULL), MPI.Status()
    assert claim == MPI.MESSAGE_NO_PROC
    assert await claim.recv(status) is None
    assert status.source == MPI.PROC_NULL


@pytest.mark.ranks(1)
async def test_a_claimed_message_that_is_dropped_is_logged(comm, caplog):
    await comm.send(1, 0)
    await comm.mprobe()
    gc.collect()
    assert "never received" in caplog.text
    assert "test_matching.py" in caplog.text


@pytest.mark.ranks(1)
async def test_a_status_counts_elements_and_can_be_copied(comm):
    await comm.Send(np.zeros(3, "i4"), 0, 6)
    given = MPI.Status()
    status = await comm.Recv(np.empty(5, "i4"), status=given)
    assert (status.Get_source(), status.Get_tag(), status.Get_error()) == (0, 6, MPI.SUCCESS)
    assert (status.Get_count(), status.Get_count(MPI.INT), status.Get_elements(MPI.INT)) == (
        12,
        3,
        3,
    )
    assert status.Get_count(MPI.DOUBLE) == MPI.UNDEFINED
    assert not status.Is_cancelled()
    assert status == given == copy.copy(status) == pickle.loads(pickle.dumps(status))
    assert status != MPI.Status()


async def test_messages_never_reads_ahead(comm, each_protocol):
    sends = [await comm.isend(number, 1 - comm.rank, number) for number in range(4)]
    await comm.probe(tag=3)
    async for message in comm.messages():
        assert (message.data, message.source, message.tag) == (0, 1 - comm.rank, 0)
        break
    one, two = comm.messages(), comm.messages()
    assert [(await anext(each)).data for each in (one, two, one)] == [1, 2, 3]
    await MPI.Request.Waitall(sends)


@pytest.mark.ranks(1)
async def test_messages_goes_on_after_one_that_cannot_be_decoded(comm):
    await comm.Send(np.zeros(2), 0, 7)
    await comm.send("next", 0)
    messages = comm.messages()
    with pytest.raises(MPI.MPIError) as caught:
        await anext(messages)
    assert (caught.value.source, caught.value.tag) == (0, 7)
    assert (await anext(messages)).data == "next"


@pytest.mark.parametrize("queued", [True, False], ids=["queued", "to-come"])
async def test_discard_drops_exactly_one_message(comm, each_protocol, queued):
    for size in [1, 200_000]:
        if comm.rank == 0:
            await comm.barrier()
            await comm.send(bytes(size), 1, 3)
            await comm.send("kept", 1, 3)
            continue
        if not queued:
            comm.discard(0, 3)
        await comm.barrier()
        if queued:
            await comm.probe(0, 3)
            comm.discard(0, 3)
        assert await comm.recv(source=0, tag=3) == "kept"


@pytest.mark.ranks(1)
async def test_a_discard_expires(comm):
    comm.discard(0, 3, ttl=0.01)
    await asyncio.sleep(0.05)  # the passing of time is what is tested
    await comm.send("late", 0, 3)
    assert await comm.recv() == "late"
