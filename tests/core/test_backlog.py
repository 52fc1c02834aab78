"""Envelopes past the budget wait at their sender, and no message is hidden or out of order."""

import asyncio
import gc
import random
import weakref

import numpy as np
import pytest

import aiompi as MPI
from aiompi.comm.base import current_rank
from aiompi.core.backlog import RemoteBacklog
from aiompi.core.message import IncomingMessage
from aiompi.testing import kill, simulate

BUDGET = {"AIOMPI_BUDGET": "16K"}
NO_BUDGET = {"AIOMPI_BUDGET": "0"}
FLOOD = 250
ROOM = 16 * 1024 // 512 + 64 + 4
"""The envelopes that the budget pays for, those that are free, and a few that were asked for."""


def simulated(ranks=2, env=BUDGET, **options):
    return pytest.mark.ranks(ranks, simulate=True, env=env, **options)


def waiting():
    """How many messages this rank keeps for later receives."""
    return sum(
        queues.unexpected.count
        for queues in current_rank().peer_table.queue_table.by_context.values()
    )


async def by_polling(comm):
    while not comm.iprobe(0, 1):
        pass
    return await comm.recv(source=0, tag=1)


async def by_probing(comm):
    await comm.probe(tag=1, status=(status := MPI.Status()))
    return await comm.recv(source=status.source, tag=status.tag)


async def by_claiming(comm):
    return await (await comm.mprobe(0, 1)).recv()


@pytest.mark.ranks(2, transport=["shm", "tcp"], env=BUDGET, timeout=20)
async def test_empty_sends_stay_within_the_budget_and_hide_nothing_behind_them(comm):
    takers = [lambda comm: comm.recv(tag=1), by_polling, by_probing, by_claiming]
    if comm.rank == 0:
        sends = [await comm.Isend(b"", 1) for _ in range(FLOOD)]
        for number in range(len(takers)):
            await comm.send(number, 1, 1)
            await comm.barrier()
        await MPI.Request.Waitall(sends)
        return
    for number, take in enumerate(takers):
        assert await take(comm) == number
        await comm.barrier()
        assert waiting() <= ROOM
    for _ in range(FLOOD):
        await comm.Recv(bytearray())


@simulated()
@pytest.mark.parametrize("start", ["Issend", "large", "Ibcast"])
async def test_other_started_sends_stay_within_the_budget(comm, start):
    data = np.zeros(70_000 if start == "large" else 1, "u1")
    if comm.rank == 1:
        await asyncio.sleep(1)
        assert waiting() <= ROOM
    if start == "Ibcast":
        requests = [await comm.Ibcast(data.copy(), 0) for _ in range(FLOOD)]
    elif comm.rank == 0:
        send = comm.Issend if start == "Issend" else comm.Isend
        requests = [await send(data, 1) for _ in range(FLOOD)]
    else:
        requests = [await comm.Irecv(data) for _ in range(FLOOD)]
    await MPI.Request.Waitall(requests)


@simulated(env={"AIOMPI_BUDGET": "256K"})
async def test_a_budget_with_room_takes_envelopes_so_that_a_send_behind_them_completes(comm):
    if comm.rank == 0:
        sends = [await comm.issend(None, 1) for _ in range(FLOOD)]
        await comm.send("buffered", 1, 1)
    await comm.barrier()
    if comm.rank == 0:
        await MPI.Request.Waitall(sends)
    else:
        assert [await comm.recv() for _ in range(FLOOD + 1)][-1] == "buffered"


@simulated(3)
async def test_a_backlog_moves_on_when_another_sender_s_messages_free_the_budget(comm):
    if comm.rank == 0:
        await asyncio.sleep(2)
        for _ in range(30):
            await comm.Recv(bytearray(), 1)
        await comm.barrier()
        for _ in range(70):
            await comm.Recv(bytearray(), 2)
        return
    await asyncio.sleep(comm.rank - 1)
    sends = [await comm.Issend(b"", 0) for _ in range(69 if comm.rank == 2 else 0)]
    await asyncio.gather(*[comm.Send(b"", 0) for _ in range(1 if comm.rank == 2 else 30)])
    await comm.barrier()
    await MPI.Request.Waitall(sends)


@pytest.mark.ranks(1, env=NO_BUDGET)
async def test_a_full_budget_keeps_no_message_that_was_received(comm):
    def alive():
        return sum(isinstance(each, IncomingMessage) for each in gc.get_objects())

    never = await comm.isend("it keeps its place at the head of the queue", 0, 1)
    before = alive()
    for number in range(50):
        request = await comm.isend(number, 0)
        await comm.probe(tag=0)
        assert await comm.recv(tag=0) == number
        await request
    assert alive() < before + 5
    await comm.recv()
    await never


@pytest.mark.ranks(1)
async def test_a_receive_that_waits_keeps_no_result_of_later_ones_alive(comm):
    listener = await comm.irecv(tag=1)
    request = await comm.irecv(tag=0)
    await comm.send({1}, 0)
    result = weakref.ref(await request)
    del request
    await asyncio.sleep(0)  # if that await yielded, asyncio holds what woke the task until now
    gc.collect(1)
    assert result() is None
    assert listener.cancel()


async def match_at_random(comm, seed):
    """Rank 0 posts what a model can predict: each receive gets the earliest one that is left."""
    draw = random.Random(seed)
    tags = {source: [draw.randrange(12) for _ in range(40)] for source in (1, 2)}
    other = await comm.Dup()
    if comm.rank:
        for _ in range(64):  # so that all the others have to wait at their sender
            await other.isend(None, 0)
        for number, tag in enumerate(tags[comm.rank]):
            await comm.isend(number, 0, tag)
        return
    left = {source: dict(enumerate(each)) for source, each in tags.items()}
    requests = []
    while sources := [source for source in left if left[source]]:
        source = draw.choice(sources)
        tag = draw.choice([MPI.ANY_TAG, *[draw.choice([*left[source].values()][-9:])] * 3])
        number = next(n for n, each in left[source].items() if tag in (each, MPI.ANY_TAG))
        action = draw.randrange(6)
        if action == 0:
            await comm.probe(source, tag, status := MPI.Status())
            assert status.tag == left[source][number]
        elif action == 1:
            request = await comm.irecv(source=source, tag=tag)
            await asyncio.wait([request], timeout=draw.choice([None, 0]))
            assert request.cancel()
        else:
            del left[source][number]
            requests.append((await comm.irecv(source=source, tag=tag), number))
    assert [await request for request, _ in requests] == [number for _, number in requests]
    for _ in range(128):
        await other.recv()


@pytest.mark.parametrize("seed", range(6))
def test_matching_is_as_if_every_envelope_had_come_in_order(seed):
    asyncio.run(simulate(match_at_random, seed, ranks=3, seed=seed, env=NO_BUDGET))


def test_receives_behind_wildcards_take_linear_work(monkeypatch):
    async def main(comm):
        if comm.rank == 0:
            await MPI.Request.Waitall([await comm.isend(tag, 1, tag) for tag in range(300)])
            return
        await comm.probe(0, 299)
        tags = [MPI.ANY_TAG] * 180 + [*range(200, 300)]
        requests = [await comm.irecv(source=0, tag=tag) for tag in tags]
        assert await MPI.Request.waitall(requests) == [*range(180), *range(200, 300)]
        assert [await comm.recv() for _ in range(20)] == [*range(180, 200)]

    served, serve = [], RemoteBacklog.serve
    monkeypatch.setattr(RemoteBacklog, "serve", lambda *given: served.append(serve(*given)))
    asyncio.run(simulate(main, ranks=2, seed=0, env=NO_BUDGET))
    assert 300 < len(served) < 5 * 300


@simulated(env=NO_BUDGET)
async def test_a_send_that_waits_for_room_can_be_cancelled(comm):
    if comm.rank == 0:
        sends, statuses = [await comm.isend(number, 1) for number in range(100)], []
        await comm.barrier()
        for send in sends[70:90]:
            send.Cancel()
        await comm.barrier()
        await MPI.Request.Waitall(sends, statuses)
        assert sum(status.Is_cancelled() for status in statuses) == 20
    else:
        await comm.barrier()
        await comm.barrier()
        assert [await comm.recv() for _ in range(80)] == [*range(70), *range(90, 100)]


@simulated(env=NO_BUDGET)
async def test_a_leaving_sender_serves_its_backlog_and_fails_receives_of_other_tags(comm):
    if comm.rank == 0:
        for tag in range(100):
            await comm.isend(tag, 1, tag)
        return
    early = await comm.irecv(source=0, tag=100)
    await asyncio.sleep(1)
    for absent in (early, comm.recv(source=0, tag=101), comm.probe(0, 102)):
        with pytest.raises(MPI.PeerLeftError):
            await absent
    assert await comm.recv(source=0, tag=99) == 99
    assert [message.data async for message in comm.messages(0)] == [*range(99)]


@simulated(env=NO_BUDGET)
async def test_two_ranks_leave_with_a_backlog_for_each_other(comm, caplog):
    for _ in range(100):
        await comm.isend(None, 1 - comm.rank)


@simulated(env=NO_BUDGET, on_failure="continue")
async def test_a_receive_fails_when_a_sender_dies_with_its_backlog(comm):
    if comm.rank == 0:
        await asyncio.gather(*[comm.send(tag, 1, tag) for tag in range(100)])
    await comm.probe(0, 99)
    absent = await comm.irecv(source=0, tag=100)
    kill(0)
    for receive in (absent, comm.recv(source=0, tag=99), comm.recv(source=0, tag=98)):
        with pytest.raises(MPI.ProcFailedError):
            await receive


@simulated(env=NO_BUDGET)
@pytest.mark.parametrize("end", ["Free", "Revoke"])
async def test_a_backlog_ends_with_its_communicator(comm, end, caplog):
    other = await comm.Dup()
    if comm.rank == 0:
        held = [await comm.isend(None, 1) for _ in range(64)]
        sends = [await other.isend(None, 1, tag) for tag in range(20)]
        await asyncio.gather(*sends, return_exceptions=True)
        await comm.barrier()
        await MPI.Request.Waitall(held)
    else:
        await other.probe(0, 19)
        getattr(other, end)()
        await comm.barrier()
        for _ in range(64):
            await comm.recv()


@simulated(env=NO_BUDGET)
async def test_a_backlog_outlasts_a_checkpoint(comm):
    sends = [await comm.isend(tag, 1 - comm.rank, tag) for tag in range(100)]
    await comm.probe(tag=90)
    async with MPI.checkpoint():
        pass
    assert await comm.recv(tag=99) == 99
    assert [await comm.recv() for _ in range(99)] == [*range(99)]
    await MPI.Request.Waitall(sends)


@simulated(env=NO_BUDGET)
async def test_probes_for_tags_that_never_come_are_forgotten(comm):
    sends = [await comm.isend(None, 1 - comm.rank) for _ in range(65)]
    await comm.barrier()
    wanted = await comm.irecv(tag=1)
    for tag in range(2, 1200):
        assert not comm.iprobe(tag=tag)
    await comm.barrier()
    await comm.send("found", 1 - comm.rank, 1)
    assert await wanted == "found"
    assert len(comm._live().queues.backlogs[1 - comm.rank].sought) < 200
    await comm.barrier()
    for _ in sends:
        await comm.recv()
