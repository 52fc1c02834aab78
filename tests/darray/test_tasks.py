"""Requests, concurrent tasks and cancellation."""

import asyncio
from functools import partial

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import Block, Cyclic, DistArray, Whole, steps
from aiompi.testing import kill, simulate

FULL = np.arange(12)
BACKWARDS = FULL[::-1]


@pytest.mark.ranks(3, timeout=30)
@pytest.mark.parametrize("axis", [Block(), Whole()])
async def test_requests_are_real_and_advance_without_the_loop(comm, axis):
    a = await DistArray.distribute(comm, FULL, axis)
    b = await DistArray.zeros(comm, 12, axis, int)
    plan, values = await a.plan(BACKWARDS), FULL.copy()
    requests = [
        await plan.igather(a),
        await plan.iscatter(b, values),
        await plan.iscatter(b, values, MPI.SUM),
    ]
    a.local = values[:] = -1  # both have been read
    while not MPI.Request.Get_status_all(requests):
        pass
    gathered, *_ = await MPI.Request.waitall([*requests, await comm.ibarrier()])
    assert np.array_equal(gathered, BACKWARDS)
    assert np.array_equal(await b.collect(), 4 * BACKWARDS)


@pytest.mark.ranks(3, simulate=True)
async def test_starting_a_run_waits_for_no_other_rank(comm):
    a = await DistArray.distribute(comm, FULL)
    plan = await a.plan(BACKWARDS)
    if comm.rank:
        await comm.recv(source=comm.rank - 1)
    request = await plan.igather(a)
    if comm.rank < 2:
        await comm.send("started", comm.rank + 1)
    assert np.array_equal(await request, BACKWARDS)


@pytest.mark.ranks(3, simulate=True, seed=range(3))
async def test_calls_match_and_scatters_apply_in_the_order_of_the_calls(comm):
    a = await DistArray.distribute(comm, FULL, Cyclic())
    b = await DistArray.zeros(comm, 12, Whole(), int)
    from_a, to_b = await a.plan(BACKWARDS), await b.plan(FULL)
    calls = [
        b.scatter(FULL, 1, MPI.SUM),
        a.gather(3),
        to_b.scatter(b, 2, MPI.PROD),
        comm.allreduce(1),
        from_a.gather(a),
        b.scatter(FULL, 5, MPI.SUM),
        a.collect(),
    ]
    order = np.random.default_rng(comm.rank).permutation(len(calls))
    tasks = {place: asyncio.create_task(calls[place]) for place in order}
    results = [np.asarray(await tasks[place]).tolist() for place in range(len(calls))]
    assert results == [None, 3, None, 3, BACKWARDS.tolist(), None, FULL.tolist()]
    assert (b.local == 3 * 2**3 + 15).all()


@pytest.mark.ranks(3, simulate=True, seed=range(2))
async def test_tasks_with_their_own_tags_share_an_array_and_a_plan(comm):
    arrays = [await DistArray.distribute(comm, FULL * tag) for tag in range(3)]
    plan = await arrays[0].plan(BACKWARDS)

    async def work(tag):
        await asyncio.sleep((tag + comm.rank) % 3)
        assert await arrays[1].gather(tag, tag=tag) == tag
        await asyncio.sleep((tag - comm.rank) % 3)
        assert np.array_equal(await plan.gather(arrays[tag], tag=tag), BACKWARDS * tag)

    await asyncio.gather(*map(work, range(3)))


@pytest.mark.ranks(4, simulate=True, seed=range(3))
async def test_replicas_apply_scatters_with_different_tags_in_one_order(comm):
    a = await DistArray.zeros(comm, 2, Block(), int, grid=(2, 2))
    plan = await a.plan(comm.rank % 2, agree=False)
    rng = np.random.default_rng(comm.rank)

    async def started(*arguments, tag):
        await (await plan.iscatter(a, *arguments, tag=tag))

    async def work(tag):
        ways = [partial(a.scatter, comm.rank % 2), partial(plan.scatter, a), started]
        for _ in range(4):
            await asyncio.sleep(rng.integers(3) * 1e-4)
            await ways[tag % 3](tag + 2, MPI.PROD if tag % 2 else MPI.SUM, tag=tag)

    await asyncio.gather(*map(work, range(6)))
    parts = await comm.allgather(a.local.item())
    assert parts[::2] == parts[1::2]


@pytest.mark.ranks(2, simulate=True)
@pytest.mark.parametrize("planned", [False, True])
async def test_a_scatter_into_replicas_waits_for_none_that_a_rank_has_yet_to_begin(comm, planned):
    a = await DistArray.zeros(comm, 1, Whole(), int)
    scatter = partial((await a.plan(0)).scatter, a) if planned else partial(a.scatter, 0)
    late = asyncio.create_task(scatter(3, MPI.PROD, tag="late")) if comm.rank == 0 else None
    await asyncio.sleep(1)
    await scatter(1, MPI.SUM)
    await comm.barrier()
    await (late or scatter(3, MPI.PROD, tag="late"))
    assert a.local == 18


@pytest.mark.parametrize("name", ["gather", "scatter", "plan", "planned scatter", "redistribute"])
async def test_a_cancellation_at_any_point_causes_no_hang_or_partial_write(
    name, monkeypatch, caplog
):
    monkeypatch.setattr(steps, "ELEMENTS_PER_STEP", 2)

    async def main(comm):
        a = await DistArray.distribute(comm, FULL)
        plan = await a.plan(BACKWARDS)
        start = {
            "gather": lambda: a.gather(BACKWARDS),
            "scatter": lambda: a.scatter(BACKWARDS, 1, MPI.SUM),
            "plan": lambda: a.plan(BACKWARDS),
            "planned scatter": lambda: plan.scatter(a, 1, MPI.SUM),
            "redistribute": lambda: a.redistribute(Cyclic()),
        }[name]
        cancelled = 0
        for delay in [None, 0, 0.5e-3, 1.5e-3, 2.5e-3, 3.5e-3, 1]:
            await comm.barrier()
            task = asyncio.create_task(start())
            if comm.rank == 1:
                if delay is not None:
                    await asyncio.sleep(delay)
                task.cancel()
            (outcome,) = await asyncio.gather(task, return_exceptions=True)
            cancelled += task.cancelled()
            assert task.cancelled() or not task.exception() or isinstance(outcome, MPI.MPIError)
            change = a.local - FULL[a.global_indices()]
            assert set(change) == ({3} if outcome is None else {0}) or task.cancelled()
            assert set(change) in ({0}, {3})
            a.local -= change
            assert np.array_equal(await plan.gather(a), BACKWARDS)
        return cancelled

    assert 2 <= (await simulate(main, ranks=3, latency=1e-3))[1] < 7
    assert not caplog.records


@pytest.mark.ranks(1, timeout=30)
async def test_a_long_scatter_lets_tasks_run_and_is_never_partly_applied(comm):
    a = await DistArray.zeros(comm, 2_000_000, dtype="f4")
    plan = await a.plan(slice(None))
    task = asyncio.create_task(plan.scatter(a, 1, MPI.SUM))
    while not a.local[0]:
        await asyncio.sleep(0)
    assert not a.local[-1]
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert (a.local == 1).all()


@pytest.mark.ranks(3, simulate=True, on_failure="continue")
async def test_a_death_fails_a_run(comm):
    a = await DistArray.distribute(comm, FULL)
    plan = await a.plan(BACKWARDS)
    if comm.rank == 2:
        await asyncio.sleep(1)
        kill(2)
    with pytest.raises(MPI.ProcFailedError):
        await plan.gather(a)


@pytest.mark.ranks(1, timeout=30)
async def test_request_from_gives_a_generators_outcome(comm):
    def doubled(awaited):
        yield
        yield awaited
        return 2 * awaited.result()

    request = MPI.request_from(doubled(await comm.irecv(source=0)), comm)
    await comm.send(21, 0)
    assert await request == 42

    future = asyncio.get_running_loop().create_future()
    abandoned, failing = (MPI.request_from(doubled(future), comm) for _ in range(2))
    assert not failing.Test()
    assert abandoned.cancel()
    assert abandoned.cancelled()
    future.set_result(None)
    with pytest.raises(TypeError, match="NoneType"):
        await failing
    with pytest.raises(TypeError, match="yielded 5"):
        await MPI.request_from(doubled(5), comm)
    with pytest.raises(TypeError, match="give a generator"):
        MPI.request_from(doubled, comm)
