"""What a rank sees when another one leaves, or dies."""

import asyncio
import os
import signal

import numpy as np
import pytest

import aiompi as MPI

LARGE = 1 << 20


def surviving(ranks):
    return pytest.mark.ranks(ranks, transport=["shm", "tcp"], on_failure="continue", timeout=20)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


async def until_left(comm, rank):
    with pytest.raises(MPI.PeerLeftError, match=f"rank {rank} has left"):
        await comm.recv(source=rank, tag=999)


async def test_what_was_sent_before_leaving_can_still_be_received(comm, each_protocol):
    values = [b"small", bytes(LARGE), b"last"]
    if comm.rank == 0:
        for value in values:
            await comm.isend(value, 1)
        return
    await until_left(comm, 0)
    assert [message.data async for message in comm.messages(0)] == values


async def test_operations_that_name_a_rank_that_left_raise(comm, each_transport):
    if comm.rank == 0:
        return
    await until_left(comm, 0)
    for call in [comm.send, comm.bsend, comm.Ssend, comm.recv, comm.sendrecv]:
        with pytest.raises(MPI.PeerLeftError):
            await call(b"", 0)
    for probe in [comm.probe, comm.mprobe]:
        with pytest.raises(MPI.PeerLeftError):
            await probe(0)
    with pytest.raises(MPI.PeerLeftError):
        await comm.barrier()


async def test_a_send_that_waits_fails_when_its_receiver_leaves(comm, each_protocol):
    if comm.rank == 0:
        await comm.probe(1)
        return
    with pytest.raises(MPI.PeerLeftError):
        await comm.Send(bytes(LARGE), 0)


async def test_a_wildcard_receive_goes_on_waiting_after_a_rank_left(comm, each_transport):
    if comm.rank == 1:
        request = await comm.irecv()
        await until_left(comm, 0)
        assert not request.Test()
        await comm.send("own", 1)
        assert await request == "own"


async def test_a_sendrecv_whose_send_fails_consumes_nothing(comm, each_transport):
    if comm.rank == 1:
        await comm.send("kept", 1)
        await until_left(comm, 0)
        with pytest.raises(MPI.PeerLeftError):
            await comm.sendrecv(None, 0, source=1)
        assert await comm.recv() == "kept"


async def test_leaving_fails_pending_receives_and_logs_unreceived_messages(
    comm, each_transport, caplog
):
    other = 1 - comm.rank
    request = await comm.irecv(tag=1)
    await comm.isend(bytes(LARGE), other, 2)
    await comm.probe(other, 2)
    await comm.barrier()
    await MPI.leave()
    with pytest.raises(MPI.MPIError, match="left the job"):
        await request
    assert f"never received 1 message: 1 from rank {other} with tag 2" in caplog.text
    with pytest.raises(MPI.MPIError, match="left"):
        await comm.send(1, other)


@surviving(2)
async def test_a_death_fails_what_names_the_rank_and_spares_what_it_had_sent(comm):
    if comm.rank == 1:
        await comm.probe(0, 2)
        await comm.send("last words", 0, 1)
        await comm.Isend(bytes(LARGE), 0, 3)
        die()
    pending = [await comm.irecv(source=1, tag=2), await comm.Isend(bytes(LARGE), 1, 2)]
    assert await comm.wait_failed() == [1]
    later = [comm.send(1, 1), comm.probe(1, 2), comm.Recv(bytearray(LARGE), 1, 3), comm.barrier()]
    for call in pending + later:
        with pytest.raises(MPI.ProcFailedError) as caught:
            await call
        assert caught.value.ranks == [1]
        assert caught.value.Get_error_class() == MPI.ERR_PROC_FAILED
    assert await comm.recv(source=1) == "last words"


@surviving(3)
async def test_a_death_fails_wildcards_until_it_is_acknowledged(comm):
    if comm.rank == 2:
        die()
    if comm.rank == 1:
        await comm.send(await comm.recv(source=0), 0)
        return
    messages = comm.messages()
    for call in [comm.recv(), comm.recv(), anext(messages), comm.probe()]:
        with pytest.raises(MPI.ProcFailedError, match="Ack_failed") as caught:
            await call
        assert caught.value.ranks == [2]
    assert comm.Ack_failed(0) == 0
    assert comm.Ack_failed() == 1
    await comm.send("echo", 1)
    assert await anext(messages) == ("echo", 1, 0)


@surviving(3)
async def test_wait_failed_tells_every_waiter_of_the_deaths_it_does_not_know(comm):
    if comm.rank:
        await comm.recv(source=0)
        die()
    waiters = asyncio.gather(comm.wait_failed(), comm.wait_failed())
    second = asyncio.create_task(comm.wait_failed(known=[2]))
    unrelated, doomed = await comm.irecv(source=0), await comm.irecv(source=2)
    await comm.send("die", 2)
    with pytest.raises(MPI.ProcFailedError):
        await MPI.Request.Waitall([unrelated, doomed])
    assert await waiters == [[2], [2]]
    assert not second.done()
    await comm.send("die", 1)
    assert await second == [1]
    assert await comm.wait_failed() == [1, 2]
    assert unrelated.cancel()


@pytest.mark.ranks(
    2,
    transport=["shm", "tcp"],
    on_failure="continue",
    env={"AIOMPI_SINGLE_COPY": "0", "AIOMPI_SLICE_SIZE": "4K"},
)
async def test_a_death_in_mid_transfer_fails_the_receive(comm):
    data = np.ones(16 * LARGE, "u1")
    if comm.rank == 1:
        request, key = await comm.Isend(data, 0), f"{comm.transport(0)}.p2p.data_buffers"
        while not MPI.stats()[key]:
            request.Test()
        die()
    with pytest.raises(MPI.ProcFailedError):
        await comm.Recv(data, 1)


@pytest.mark.ranks(4, timeout=20)
async def test_the_first_call_that_names_a_rank_that_left_unnoticed_fails(comm):
    if comm.rank == 3:
        await until_left(comm, 2)  # the two have no connection, so the launcher knows by now
        await comm.send(None, 0)
    elif comm.rank == 2:
        await until_left(comm, 1)
    elif comm.rank == 0:
        await comm.recv(source=3)
        peers = comm._live().owner.connections.peers.values()
        assert sorted(peer.identity.rank for peer in peers) == [1, 3]
        with pytest.raises(MPI.PeerLeftError, match="rank 2 has left the job"):
            comm.iprobe(source=2)


@pytest.mark.ranks(3, timeout=20)
async def test_a_wildcard_receive_fails_once_the_whole_other_group_has_left(comm):
    half = await comm.Split(comm.rank > 0)
    inter = await half.Create_intercomm(0, comm, 0 if comm.rank else 1)
    if comm.rank:
        await inter.send(comm.rank, 0)
        return
    assert {await inter.recv(), await inter.recv()} == {1, 2}
    with pytest.raises(MPI.PeerLeftError, match="every rank of the other group has left"):
        await inter.recv()
