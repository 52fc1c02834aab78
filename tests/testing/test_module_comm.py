"""``module_comm`` lets a wider fixture communicate, while each test still has its own ``comm``."""

import asyncio

import pytest

import aiompi

pytestmark = pytest.mark.ranks(2, timeout=15)


@pytest.fixture(scope="module")
async def doubler(module_comm):
    """Each rank answers the other's numbers, from one test to the next."""

    async def serve():
        while True:
            number = await module_comm.recv(tag=1)
            await module_comm.send(2 * number, 1 - module_comm.rank, tag=2)

    async def ask(number):
        other = 1 - module_comm.rank
        return await module_comm.sendrecv(number, other, 1, source=other, recvtag=2)

    server = asyncio.create_task(serve())
    yield ask
    assert await module_comm.allreduce(1) == 2
    server.cancel()


@pytest.mark.parametrize("attempt", [1, 2, 3])
async def test_a_wider_fixture_outlasts_each_tests_messages(comm, module_comm, doubler, attempt):
    assert await doubler(attempt) == 2 * attempt
    assert comm.Compare(module_comm) == aiompi.CONGRUENT
    await comm.barrier()
    assert not comm.iprobe()
    await comm.barrier()
    await comm.send("never received", 1 - comm.rank, tag=1)


@pytest.mark.parametrize("attempt", [1, 2])
async def test_a_send_is_finished_after_its_test_has_returned(comm, module_comm, attempt):
    if comm.rank == 0:
        await comm.isend(bytes(1 << 20), 1)
    else:
        assert len(await comm.recv()) == 1 << 20


@pytest.mark.ranks(2, transport=["shm", "tcp"])
async def test_other_settings_take_a_new_one(comm, module_comm, doubler, request):
    other = 1 - comm.rank
    assert await doubler(4) == 8
    assert request.node.name.endswith(f"[{module_comm.transport(other)}]")
    assert comm.transport(other) == module_comm.transport(other)
