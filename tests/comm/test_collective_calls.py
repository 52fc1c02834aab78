"""What every collective call promises, shown on barrier, broadcast and allreduce."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI

three = pytest.mark.ranks(3, transport=["shm", "tcp"], timeout=20)


@pytest.mark.ranks([1, 2, 3, 4], timeout=30)
async def test_results_are_right_for_every_root_and_size(comm):
    ranks = range(comm.size)
    for root in ranks:
        assert await comm.bcast({"from": comm.rank}, root) == {"from": root}
        for count in [0, 5, 100_003]:
            data = np.arange(count) * (comm.rank + 1)
            await comm.Bcast(data, root)
            assert np.array_equal(data, np.arange(count) * (root + 1))
    for count in [0, 5, 100_003]:
        data, total = np.arange(count) + comm.rank, np.empty(count, int)
        await comm.Allreduce(data, total)
        await comm.Allreduce(MPI.IN_PLACE, data, MPI.MAX)
        assert np.array_equal(total, np.arange(count) * comm.size + sum(ranks))
        assert np.array_equal(data, np.arange(count) + comm.size - 1)
    assert await comm.allreduce([comm.rank]) == list(ranks)
    assert await comm.allreduce(comm.rank, lambda x, y: max(x, y)) == comm.size - 1


async def test_request_forms_work_over_every_protocol(comm, each_protocol):
    data, total = np.full(50_000, comm.rank + 1.0), np.empty(50_000)
    shared, value = data.copy(), [data.copy()]
    requests = [await comm.ibcast(value, 1), await comm.iallreduce(comm.rank + 1)]
    value[0][:] = 0
    requests += [await comm.Iallreduce(data, total), await comm.Ibcast(shared)]
    [array], *rest = await asyncio.gather(*requests, await comm.Ibarrier())
    assert rest == [3, None, None, None]
    assert [set(each) for each in (array, total, shared)] == [{2}, {3}, {1}]


@three
async def test_nobody_passes_a_barrier_before_everyone_has_reached_it(comm, shared_tmp_path):
    (shared_tmp_path / str(comm.rank)).touch()
    await comm.barrier()
    assert {"0", "1", "2"} <= {path.name for path in shared_tmp_path.iterdir()}
    if comm.rank == 0:
        request = await comm.ibarrier()
        await comm.sendrecv(None, 1, source=1)
        assert not request.Test()
        await comm.send(None, 1)
        await request
        return
    if comm.rank == 1:
        await comm.send(await comm.recv(source=0), 0)
        await comm.recv(source=0)
    await comm.barrier()


@three
async def test_calls_match_in_the_order_of_calling_and_not_of_starting(comm):
    calls = [comm.allreduce(number) for number in range(6)]
    step = -1 if comm.rank else 1
    assert (await asyncio.gather(*calls[::step]))[::step] == [0, 3, 6, 9, 12, 15]


@three
async def test_different_tags_are_independent(comm):
    tags = [0, 1, "1", "loss"]
    tags = tags[comm.rank :] + tags[: comm.rank]
    results = await asyncio.gather(*[comm.allreduce([tag], tag=tag) for tag in tags])
    assert results == [[tag] * 3 for tag in tags]


@three
@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda c, odd: c.Allreduce(np.ones(2 + odd), np.ones(2 + odd)), "2 x.*3 x|3 x.*2 x"),
        (lambda c, odd: c.Allreduce(MPI.IN_PLACE, np.ones(2, "df"[odd])), "float32"),
        (lambda c, odd: c.allreduce(1, MPI.MAX if odd else MPI.SUM), "MAX"),
        (lambda c, odd: c.barrier() if odd else c.allreduce(1), "(?i)barrier"),
    ],
    ids=["count", "type", "op", "call"],
)
async def test_a_mismatch_fails_every_rank_and_spares_the_next_call(comm, call, words):
    with pytest.raises(MPI.MismatchError, match=words):
        await call(comm, int(comm.rank == 1))
    assert await comm.allreduce(1) == 3


@three
async def test_a_bad_argument_on_one_rank_hangs_no_other(comm):
    with pytest.raises(ValueError if comm.rank == 1 else MPI.MPIError, match="read-only"):
        await comm.Allreduce(np.ones(1), bytes(8) if comm.rank == 1 else np.ones(1))
    with pytest.raises(ValueError, match="root=3"):
        await comm.bcast(None, 3)
    assert await comm.allreduce(1) == 3


@three
@pytest.mark.parametrize("when", ["before-it-runs", "waiting"])
async def test_a_cancelled_call_fails_the_others_and_spares_the_next_call(comm, when):
    data, total = np.ones(100_000), np.zeros(100_000)
    if comm.rank == 1:
        task = asyncio.create_task(comm.Allreduce(data, total))
        if when == "waiting":
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        total[:] = -1
    await comm.barrier(tag="cancelled")
    if comm.rank != 1:
        with pytest.raises(MPI.MPIError, match="cancel"):
            await comm.Allreduce(data, total)
    assert await comm.allreduce(1) == 3
    assert comm.rank != 1 or (total == -1).all()


async def test_cancelling_at_any_stage_gives_the_right_result_or_an_error(comm, each_protocol):
    for polls in [0, 1, 2, 5, 20, 100, 1000]:
        data, total = np.ones(50_000), np.zeros(50_000)
        request = await comm.Iallreduce(data, total)
        if comm.rank == 1:
            for _ in range(polls):
                request.Get_status()
            request.cancel()
        [outcome] = await asyncio.gather(request, return_exceptions=True)
        if outcome is None:
            assert (total == 2).all()
        else:
            assert isinstance(outcome, asyncio.CancelledError if comm.rank else MPI.MPIError)
        data[:] = total[:] = -1
        assert await comm.allreduce(1) == 2
        assert (total == -1).all()


@pytest.mark.ranks(1)
async def test_an_awaitable_can_delegate_to_any_collective_call(comm):
    class Wrapper:
        def __init__(self, call):
            self.call = call

        def __await__(self):
            return (yield from self.call.__await__())

    assert await Wrapper(comm.allreduce((1, 2))) == (1, 2)
    assert await Wrapper(comm.Barrier()) is None
    assert await Wrapper(comm.Agree(5)) == 5
    (await Wrapper(comm.Dup())).Free()
