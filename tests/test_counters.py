"""Counters against values worked out by hand. Point-to-point ones are in ``core/test_flow.py``."""

import numpy as np
import pytest

import aiompi as MPI
from aiompi.counters import NAMES


def moved(stats, column):
    """The counters that are above zero."""
    return {name: stats[f"{column}.{name}"] for name in NAMES if stats[f"{column}.{name}"] > 0}


@pytest.mark.ranks(1)
async def test_a_reset_returns_the_counts_and_keeps_absent_zero_and_unknown_apart(comm):
    await comm.Sendrecv(b"four", 0, recvbuf=bytearray(4))
    assert MPI.stats(reset=True)["self.p2p.bytes"] == 4
    stats = MPI.stats()
    assert (stats["self.p2p.bytes"], stats["self.p2p.single_copy_bytes"]) == (0, -1)
    assert "self.p2p.byte" not in stats
    await comm.Sendrecv(b"to", 0, recvbuf=bytearray(2))
    assert MPI.stats()["self.p2p.received_bytes"] == 2


@pytest.mark.ranks(2, transport=["shm", "tcp"])
async def test_a_collective_counts_the_messages_of_its_algorithm(comm):
    await comm.Allreduce(np.ones(5), np.ones(5))  # one exchange of 40 bytes
    await comm.Bcast(bytearray(100))  # one message from rank 0
    found = moved(MPI.stats(), f"{comm.transport(1 - comm.rank)}.coll")
    many, few = (2, 140), (1, 40)
    (sends, sent), (receives, received) = (few, many) if comm.rank else (many, few)
    assert found.pop("headers") >= sends  # a rank that has waited long also sends a notice
    assert found == {
        "sends": sends,
        "data_buffers": sends,
        "bytes": sent,
        "receives": receives,
        "received_bytes": received,
    }


@pytest.mark.ranks(2, transport=["shm", "tcp"])
async def test_one_sided_calls_are_counted_exactly(comm):
    window = await MPI.Win.Allocate(64, comm=comm)
    if comm.rank == 0:
        await window.Lock(1)
        await window.Put(np.ones(1), 1)  # so that the two have been introduced
        await window.Flush(1)
    await comm.barrier()
    MPI.stats(reset=True)
    await comm.barrier()
    if comm.rank == 0:
        await window.Put(np.ones(3), 1)
        comm.Iprobe()  # its poll sends the put, as a turn of the loop might
        await window.Get(np.ones(2), 1, 32)
        await window.Unlock(1)
    await comm.barrier()
    transport = comm.transport(1 - comm.rank)
    fetched = {"receives": 1, "received_bytes": 16}
    expected = {
        ("shm", 0): {"sends": 2, "bytes": 24, "single_copy_sends": 2, "single_copy_bytes": 24}
        | fetched,
        ("shm", 1): {},
        # The unlock is a bare request, with a bare reply.
        ("tcp", 0): {"sends": 1, "bytes": 24, "headers": 3, "data_buffers": 1} | fetched,
        ("tcp", 1): {"sends": 1, "bytes": 16, "headers": 2, "data_buffers": 1}
        | {"receives": 1, "received_bytes": 24},
    }
    assert moved(MPI.stats(), f"{transport}.rma") == expected[transport, comm.rank]
    await window.Free()


def test_the_table_sums_all_ranks_and_sessions_whatever_was_reset(launcher):
    source = """
        import aiompi
        async def main(comm):
            await comm.Sendrecv(bytes(1000), 1 - rank, recvbuf=bytearray(1000))
            aiompi.stats(reset=True)
        aiompi.run(main)
        aiompi.run(main)
    """
    job = launcher.run("-n", 2, "--transport", "tcp", "--stats", source=source)
    assert job.err.splitlines() == [
        "aiompi: counters of ranks 0-1",
        "                   tcp.p2p",
        "sends                    4",
        "bytes                4,000",
        "headers                  4",
        "data_buffers             4",
        "single_copy_sends        -",
        "single_copy_bytes        -",
        "header_retries           0",
        "buffer_retries           0",
        "receives                 4",
        "received_bytes       4,000",
    ]
