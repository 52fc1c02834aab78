"""The budget for early messages, and the counters that show which protocol carried what."""

import numpy as np
import pytest

import aiompi as MPI

BOTH = ["shm", "tcp"]
KIB = 1024
COUNTERS = [
    *("sends", "bytes", "headers", "data_buffers", "single_copy_sends", "single_copy_bytes"),
    *("header_retries", "buffer_retries", "receives", "received_bytes"),
]


def counts(transport, kind="p2p"):
    """The counters that are above zero."""
    stats = MPI.stats()
    found = {name: stats[f"{transport}.{kind}.{name}"] for name in COUNTERS}
    return {name: count for name, count in found.items() if count > 0}


async def test_sends_of_32_kib_complete_without_a_receive(comm, each_transport):
    for number in range(300):  # more than one sender's credit, and less than the budget
        await comm.Send(np.full(32 * KIB, number % 256, "u1"), 1 - comm.rank)
    await comm.barrier()
    room = np.empty(32 * KIB, "u1")
    for number in range(300):
        await comm.Recv(room)
        assert (room == number % 256).all()


@pytest.mark.ranks(2, transport="shm", env={"AIOMPI_BUDGET": "256K"})
async def test_a_run_of_started_sends_finds_new_credit_without_waiting(comm, blocker):
    data = np.zeros(512, "u1")  # the credit is for 32 of these
    await comm.barrier()
    if comm.rank == 0:
        sends = [await comm.Isend(data, 1) for _ in range(20)]
        blocker.block()
        await MPI.Request.Waitall(sends + [await comm.Isend(data, 1) for _ in range(20)])
    else:
        for number in range(40):
            await comm.Recv(data, 0)
            if number == 19:
                blocker.release()
        assert "headers" not in counts("shm")  # it had to ask for no payload


@pytest.mark.ranks(2, transport=BOTH, env={"AIOMPI_BUDGET": "256K"})
async def test_past_the_budget_only_envelopes_travel_and_the_budget_comes_back(comm):
    room = np.empty(16 * KIB, "u1")
    for _ in range(3):
        if comm.rank == 0:
            sends = [await comm.Isend(np.full_like(room, tag), 1, tag) for tag in range(64)]
            await MPI.Request.Waitall(sends[:8])
            await comm.barrier()
            assert sum(send.Get_status() for send in sends) <= 256 // 16
            await comm.barrier()
            await MPI.Request.Waitall(sends)
        else:
            await comm.probe(0, 63)
            await comm.barrier()
            await comm.barrier()
            for tag in [63, *range(63)]:
                await comm.Recv(room, 0, tag)
                assert (room == tag).all()
        await comm.barrier()


@pytest.mark.ranks(3, transport=BOTH, env={"AIOMPI_BUDGET": "64K"})
async def test_a_sender_that_used_up_the_budget_holds_up_no_other(comm):
    if comm.rank == 1:
        sends = [await comm.isend(bytes(8 * KIB), 0, tag) for tag in range(40)]
        await MPI.Request.Waitall(sends)
    elif comm.rank == 2:
        await comm.send(await comm.recv(source=0), 0)
    else:
        await comm.probe(1, 39)
        assert await comm.sendrecv(bytes(8 * KIB), 2, source=2) == bytes(8 * KIB)
        assert [len(await comm.recv(source=1)) for _ in range(40)] == [8 * KIB] * 40


async def test_every_counter_is_there_from_the_start(comm, each_transport):
    direct = ("shm", "ofi")
    expected = {
        f"{transport}.{kind}.{name}": -1 if "single_copy" in name and transport not in direct else 0
        for transport in ("self", each_transport)
        for kind in ("p2p", "coll", "rma")
        for name in COUNTERS
    }
    assert expected.items() <= MPI.stats().items()


async def test_eager_messages_are_counted_exactly(comm, each_transport):
    assert comm.transport(1 - comm.rank) == each_transport
    for size in [0, 8, 1000]:
        await comm.Sendrecv(bytes(size), 1 - comm.rank, recvbuf=bytearray(size))
    await comm.Send(b"nowhere", MPI.PROC_NULL)
    sent = {"sends": 3, "bytes": 1008, "headers": 3, "data_buffers": 2}
    assert counts(each_transport) == sent | {"receives": 3, "received_bytes": 1008}
    assert counts(each_transport, "coll") == counts("self") == {}


async def test_collectives_are_counted_apart(comm, each_transport):
    await comm.Bcast(bytearray(100))
    found = counts(each_transport, "coll")
    assert found["received_bytes" if comm.rank else "bytes"] == 100
    assert counts(each_transport) == {}


STREAMED = {"AIOMPI_EAGER_LIMIT": "64", "AIOMPI_SLICE_SIZE": "1K", "AIOMPI_SINGLE_COPY": "0"}


@pytest.mark.ranks(2, transport=BOTH, env=STREAMED)
async def test_a_streamed_message_is_one_header_and_a_data_buffer_a_slice(comm):
    if comm.rank == 0:
        await comm.Send(bytes(4 * KIB + 1), 1)
        expected = {"sends": 1, "bytes": 4 * KIB + 1, "headers": 1, "data_buffers": 5}
    else:
        await comm.Recv(bytearray(8 * KIB))
        expected = {"headers": 1, "receives": 1, "received_bytes": 4 * KIB + 1}
    assert counts(comm.transport(1 - comm.rank)) == expected


@pytest.mark.ranks(2, transport="shm")
async def test_a_single_copy_is_counted_once_and_uses_no_data_buffers(comm):
    size = 1 << 20
    for _ in range(3):
        await (comm.Recv(bytearray(size)) if comm.rank else comm.Send(bytes(size), 1))
    await comm.barrier()
    if comm.rank == 0:
        if "single_copy_sends" not in counts("shm"):
            pytest.skip("this kernel does not let ranks read each other's memory")
        copied = {"single_copy_sends": 3, "single_copy_bytes": 3 * size}
        assert counts("shm") == {"sends": 3, "bytes": 3 * size, "headers": 3} | copied


@pytest.mark.ranks(2, transport="shm", env={"AIOMPI_RING_SIZE": "4K", "AIOMPI_PROGRESS": "off"})
async def test_a_full_ring_counts_as_a_retry(comm, blocker):
    await comm.barrier()
    if comm.rank == 0:
        await comm.recv()
        sends = [await comm.Isend(bytes(500), 1) for _ in range(50)]
        assert counts("shm")["header_retries"] == 1
        blocker.release()
        await MPI.Request.Waitall(sends)
        assert counts("shm")["sends"] == 50
    else:
        await comm.send("standing still", 0)
        blocker.block()
        for _ in range(50):
            await comm.Recv(bytearray(500))


@pytest.mark.ranks(1)
async def test_a_message_that_is_put_back_is_counted_once(comm):
    await comm.Send(b"four", 0)
    request = await comm.Irecv(bytearray(4))
    assert request.Get_status()
    request.cancel()
    await comm.Recv(bytearray(4))
    assert (counts("self")["receives"], counts("self")["received_bytes"]) == (1, 4)
