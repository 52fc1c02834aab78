"""Operations that no flush follows hold bounded memory."""

import gc

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

CALLS = {
    "Put": lambda win, data: win.Put(data, 1),
    "Get": lambda win, data: win.Get(data, 1),
    "Accumulate": lambda win, data: win.Accumulate(data, 1),
    "Get_accumulate": lambda win, data: win.Get_accumulate(data, data.copy(), 1),
    "Fetch_and_op": lambda win, data: win.Fetch_and_op(data, data.copy(), 1),
    "Compare_and_swap": lambda win, data: win.Compare_and_swap(data, data, data.copy(), 1),
}


async def most_incomplete(comm, name, length, count):
    memory, incomplete, most = np.zeros(length, "i8"), [], 0
    async with MPI.Win.Create(memory, 8, comm=comm) as win:
        await win.Fence()
        for _ in range(count if comm.rank == 0 else 0):
            incomplete.append(await CALLS[name](win, np.ones(length, "i8")))
            incomplete = [request for request in incomplete if not request.done()]
            most = max(most, len(incomplete))
        await win.Fence()
    return most, int(memory[0])


@pytest.mark.parametrize("name", CALLS)
async def test_a_call_waits_while_many_small_operations_are_incomplete(name, monkeypatch):
    monkeypatch.setattr("aiompi.rma.state.BACKLOG_LIMIT", 64 << 10)
    settings = {"ranks": 2, "hosts": 2, "latency": 1.0, "env": {"AIOMPI_BUDGET": 0}}
    (most, _), (_, value) = await simulate(most_incomplete, name, 1, 100, **settings)
    assert 4 < most <= 16
    assert value == {"Put": 1, "Get": 0, "Compare_and_swap": 0}.get(name, 100)


@pytest.mark.parametrize("name", ["Put", "Get", "Accumulate"])
async def test_a_call_waits_while_a_few_large_operations_are_incomplete(name):
    (most, _), _ = await simulate(most_incomplete, name, 1 << 17, 12, ranks=2, hosts=2, latency=1.0)
    assert 1 < most <= 4


async def test_failures_that_wait_for_a_flush_do_not_pile_up():
    async def main(comm):
        async with MPI.Win.Create_dynamic(comm=comm) as win, win.locked(0):
            for address in range(100):
                await win.Put(np.ones(1), 0, address)
            with pytest.raises(MPI.MPIError, match="addresses 100 to"):
                await (await win.Put(np.ones(1), 0, 100))
            gc.collect()
            kept = [each for each in gc.get_objects() if type(each) is MPI.MPIError]
            assert sum("no attached memory" in str(error) for error in kept) < 10
            with pytest.raises(MPI.MPIError, match="addresses 0 to 8"):
                await win.Flush(0)

    await simulate(main, ranks=1)
