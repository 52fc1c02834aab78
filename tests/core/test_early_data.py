"""On TCP the start of a large message follows its RTS at once, and is kept if a receive waits."""

import numpy as np
import pytest

import aiompi as MPI

pytestmark = pytest.mark.ranks(2, transport="tcp", timeout=20)
SIZES = [64 * 1024 + 1, 300_000]


@pytest.mark.parametrize("posted_first", [True, False])
@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
async def test_a_large_message_arrives_whole(comm, posted_first, step):
    for size in SIZES:
        data = np.random.default_rng(size).integers(1, 250, size, "u1")
        if comm.rank == 0:
            await comm.recv(source=1)
            before = MPI.stats()["tcp.p2p.data_buffers"]
            request = await comm.Isend(data, 1, 1)
            frames = MPI.stats()["tcp.p2p.data_buffers"] - before
            # A posted receive may have asked for the rest while the call let the loop run.
            assert frames >= 1 if posted_first else frames == 1
            await comm.send(None, 1, 2)
            await request.Wait()
            continue
        room = np.zeros(size * step, "u1")[::step]
        request = await comm.Irecv(room, 0, 1) if posted_first else None
        await comm.send(None, 0)
        await comm.recv(source=0, tag=2)
        await (request.Wait() if posted_first else comm.Recv(room, 0, 1))
        assert np.array_equal(room, data)


@pytest.mark.ranks(2, transport="tcp", env={"AIOMPI_EAGER_LIMIT": "64"}, timeout=20)
async def test_a_send_that_left_whole_completes_only_when_it_is_matched(comm):
    await comm.barrier()
    data = np.arange(100)
    if comm.rank == 0:
        request = await comm.Issend(data, 1, 1)
        await comm.sendrecv(None, 1, 2, source=1)
        assert not request.Test()
        await comm.send(None, 1, 3)
        await request.Wait()
        await comm.recv(source=1)
        await comm.Ssend(data, 1, 1)
        return
    await comm.recv(source=0, tag=2)
    await comm.send(None, 0)
    await comm.recv(source=0, tag=3)
    first, second = np.zeros_like(data), np.zeros_like(data)
    await comm.Recv(first, 0, 1)
    request = await comm.Irecv(second, 0, 1)
    await comm.send(None, 0)
    await request.Wait()
    assert first.tolist() == second.tolist() == data.tolist()
