"""A mistake on one rank raises on all, names the rank and the value, and changes nothing."""

import contextlib
import gc
import re

import numpy as np
import pytest

import aiompi as MPI
from aiompi.darray import COUNT, Block, Cyclic, DistArray, Distribution, Whole
from aiompi.testing import simulate

FULL = np.arange(24).reshape(6, 4)
EVERY_ROW = (np.arange(6), 0)
BAD_INDICES = [
    (([0, 6], 0), IndexError, "index 6 is out of range for axis 0 of length 6"),
    ((0, [-5]), IndexError, "index -5 is out of range for axis 1"),
    ((np.array([2**64 - 1], "u8"), 0), IndexError, f"index {2**64 - 1} is out of range"),
    (([2**70], 0), IndexError, f"index {2**70} is out of range"),
    (([1.0, 2.5], 0), TypeError, "2.5 (float64)"),
    (([1, None], 0), TypeError, "has None"),
    ((None, {1}), TypeError, "has {1}"),
    (([True], 0), TypeError, "mask="),
    (("1", 0), TypeError, "'1'"),
    ((slice(0.5), 0), TypeError, "0.5"),
    (([0, 1], [0, 1, 2]), IndexError, "(2,) and (3,)"),
    ((0, 0, 0), IndexError, "3 items"),
    ((..., ...), IndexError, "more than one"),
    ({2: 0}, IndexError, "axis 2"),
]


async def refused(call, kind, words, rank=1):
    with pytest.raises(kind, match=f"on rank {rank}: .*{re.escape(words)}") as caught:
        await call
    assert isinstance(caught.value, MPI.MPIError)


@pytest.mark.ranks(3, timeout=30)
async def test_one_ranks_bad_argument_raises_on_all(comm):
    def on_1(bad, good):
        return bad if comm.rank == 1 else good

    a = await DistArray.distribute(comm, FULL)
    for bad, kind, words in BAD_INDICES:
        index = on_1(bad, EVERY_ROW)
        for call in a.gather(index), a.scatter(index, 1, MPI.SUM), a.plan(index):
            await refused(call, kind, words)
    await refused(a.scatter(EVERY_ROW, on_1([1, 2], 1)), ValueError, "shape (2,)")
    await refused(a.scatter(EVERY_ROW, on_1(0.5, 1)), TypeError, "0.5")
    await refused(a.scatter(EVERY_ROW, on_1(2**63, 1)), ValueError, str(2**63))
    await refused(a.scatter(EVERY_ROW, 1, on_1(MPI.MAXLOC, COUNT)), TypeError, "MAXLOC")
    await refused(a.gather(EVERY_ROW, mask=on_1([True] * 5, None)), ValueError, "shape (5,)")
    await refused(a.gather(EVERY_ROW, mask=on_1(7, None)), TypeError, "7")
    await refused(a.gather(EVERY_ROW, out=on_1(np.empty(6), None)), TypeError, "float64")
    await refused(a.gather(EVERY_ROW, out=on_1(FULL[:, 0], None)), ValueError, "contiguous")
    await refused(a.collect(on_1(3, 0)), ValueError, "root is 3")
    await refused(a.redistribute([Cyclic(on_1(0, 1)), Whole()]), ValueError, "is 0")
    await refused(a.redistribute(None, grid=on_1((2,), None)), ValueError, "grid (2,)")
    await refused(a.redistribute([on_1(Block, Block())] * 2), TypeError, "give Block()")
    await refused(a.redistribute(on_1("block", None)), TypeError, "'block'")
    await refused(DistArray.zeros(comm, on_1(-1, 4)), ValueError, "-1")
    await refused(DistArray.zeros(comm, 4, Block(on_1([1, 1, 1], None))), ValueError, "[1, 1, 1]")
    await refused(DistArray.distribute(comm, None, root=1), TypeError, "None")
    await refused(DistArray.from_local(comm, np.ones((2, on_1(3, 2)))), ValueError, "(2, 3)")
    await refused(DistArray.from_local(comm, [on_1(1, 0)], Whole()), ValueError, "replica")

    rows = await DistArray.distribute(comm, np.arange(6), Cyclic())
    values = await DistArray.distribute(comm, np.arange(6))
    await refused(a.scatter((rows, 0), values, on_1("sum", MPI.SUM)), TypeError, "'sum'")
    await refused(a.scatter(rows, values), ValueError, "shape (6,)", comm.rank)
    floats = await DistArray.zeros(comm, 3)
    await refused(floats.scatter(0, 1, on_1(MPI.BOR, MPI.SUM)), TypeError, "float64")
    assert np.array_equal(await a.collect(), FULL)


@pytest.mark.ranks(3, timeout=30)
async def test_ranks_that_make_different_calls_are_told_and_stay_in_step(comm):
    a = await DistArray.distribute(comm, FULL)
    b = await a.redistribute([Cyclic(), Whole()])
    copies = await a.redistribute([Whole(), Whole()])
    plan, agreed = await a.plan(EVERY_ROW), await copies.plan(EVERY_ROW, agree=True)
    for usual, other in [
        (lambda: a.gather(0), lambda: a.scatter(0, 1)),
        (lambda: a.gather(0), lambda: b.gather(0)),
        (lambda: a.collect(), lambda: a.plan(0)),
        (lambda: a.scatter(0, 1, MPI.SUM), lambda: a.scatter(0, 1, MPI.MAX)),
        (lambda: DistArray.zeros(comm, 4), lambda: DistArray.zeros(comm, 5)),
        (lambda: plan.gather(a), lambda: plan.scatter(a, 1)),
        (lambda: agreed.gather(copies), lambda: agreed.scatter(copies, 1)),
        (lambda: agreed.scatter(copies, 1, MPI.SUM), lambda: agreed.scatter(copies, 1, MPI.MAX)),
        (lambda: a.plan(0), lambda: copies.plan(0)),
    ]:
        with pytest.raises(MPI.MismatchError, match="rank 1"):
            await (other if comm.rank == 1 else usual)()
    assert np.array_equal(await plan.gather(a), FULL[:, 0])
    assert np.array_equal(await agreed.gather(copies), FULL[:, 0])
    assert np.array_equal(await a.collect(), FULL)


@pytest.mark.parametrize(
    ("axis", "index", "options"),
    [
        (Block(), "all", {}),
        (Block(), "own", {}),
        (Whole(), "all", {}),
        (Block(), "all", {"agree": False}),
        (Whole(), "all", {"agree": False}),
    ],
)
async def test_different_runs_of_a_plan_raise_and_change_nothing(axis, index, options):
    async def main(comm):
        a, floats, objects = [
            await DistArray.distribute(comm, np.arange(6).astype(code), axis) for code in "qdO"
        ]
        selected = np.arange(6) if index == "all" else a.global_indices()[0]
        plan = await a.plan(selected, **options)
        for usual, other, words in [
            (lambda: plan.scatter(a, 9, MPI.SUM), lambda: plan.scatter(a, 9, MPI.MAX), "MAX"),
            (lambda: plan.gather(a), lambda: plan.gather(floats), "float64"),
            (lambda: plan.scatter(a, 9), lambda: plan.scatter(objects, 9), "object"),
            (lambda: plan.gather(a), lambda: plan.scatter(a, 9), "scatter"),
            (lambda: plan.scatter(a, 9), lambda: plan.gather(a), "gather"),
        ]:
            with pytest.raises(MPI.MismatchError, match=f"rank 1 called [^,]*{words}"):
                await (other if comm.rank == 1 else usual)()
            assert np.array_equal(await plan.gather(a), selected)

    await simulate(main, ranks=3)


async def test_objects_that_cannot_be_combined_leave_their_owners_part_unchanged():
    async def main(comm):
        a = await DistArray.distribute(comm, np.array([1, 2, 3, 4], object))
        scatter = a.scatter([0, 1], [[10, 10], [10, None]][comm.rank], MPI.SUM)
        with pytest.raises(TypeError) if comm.rank == 0 else contextlib.nullcontext():
            await scatter
        return a.local.tolist()

    assert await simulate(main, ranks=2) == [[1, 2], [3, 4]]


@pytest.mark.ranks(3, timeout=30)
async def test_a_plan_refuses_what_it_was_not_made_for(comm):
    a = await DistArray.distribute(comm, FULL)
    b = await a.redistribute([Cyclic(), Whole()])
    shared = await a.plan(EVERY_ROW, agree=False)
    aligned = await a.plan((a.global_indices()[0], 0))
    for plan in shared, aligned:
        await refused(plan.igather(b), ValueError, "runs of 1 over 3", comm.rank)
        await refused(plan.gather(b if comm.rank == 1 else a), MPI.MPIError, "runs of 1 over 3")
        await refused(plan.scatter(a, [1] * 5 if comm.rank == 1 else 1), MPI.MPIError, "(5,)")
        await refused(plan.gather(FULL), TypeError, "ndarray", comm.rank)
        await plan.scatter(a, 0, MPI.SUM)
    assert np.array_equal(await a.collect(), FULL)
    assert np.array_equal(await b.collect(), FULL)

    rows = await DistArray.distribute(comm, np.arange(6), Cyclic())
    values = await DistArray.distribute(comm, np.arange(6))
    plan = await values.plan(rows)
    await refused(plan.scatter(values, values), ValueError, "redistribute", comm.rank)
    alone = await DistArray.distribute(MPI.COMM_SELF, np.arange(6))
    await refused(values.gather(alone), ValueError, "other ranks", comm.rank)
    plan.free()
    with pytest.raises(ValueError, match="freed"):
        plan.gather(values)


async def test_ranks_may_spell_one_distribution_differently():
    async def main(comm):
        axes, grid = [(Block(np.array([1, 3])), np.array([2])), ([Block([1, 3])], 2)][comm.rank]
        a = await DistArray.distribute(comm, np.arange(4), axes, grid=grid)
        return (await DistArray.from_local(comm, a.local, axes, grid=grid)).local.tolist()

    assert await simulate(main, ranks=2) == [[0], [1, 2, 3]]


def test_a_distribution_has_no_part_for_a_rank_outside_it():
    distribution = Distribution(10, None, ranks=3)
    for query in distribution.local_shape, distribution.global_indices:
        with pytest.raises(ValueError, match="rank is 3; give 0 to 2"):
            query(3)


async def test_a_forgotten_await_fails_the_job():
    async def main(comm):
        a = await DistArray.zeros(comm, 4)
        a.scatter(0, 1.0)
        gc.collect(0)
        await comm.barrier(tag=1)

    with pytest.raises(MPI.MPIError, match=r"scatter\(...\) was never awaited.*test_bad_input"):
        await simulate(main, ranks=2)


async def test_no_call_pairs_wrongly_after_a_plain_collective_was_met():
    async def main(comm):
        with pytest.raises(MPI.MismatchError):
            await (DistArray.zeros(comm, 4) if comm.rank else comm.allreduce(0))
        for step in range(3):
            with pytest.raises(MPI.MPIError):
                await comm.allreduce(step)

    await simulate(main, ranks=3)


async def test_ranks_stay_in_step_if_only_some_redistribute_an_operand():
    async def main(comm):
        array = await DistArray.zeros(comm, 6)
        index = await DistArray.zeros(comm, 6, dtype=int)
        values = await DistArray.zeros(comm, 6, [Cyclic()])
        with pytest.raises(MPI.MismatchError, match="must be redistributed"):
            await array.scatter(index, values if comm.rank else 1.0)
        assert [await comm.allreduce(step) for step in range(4)] == [0, 3, 6, 9]

    await simulate(main, ranks=3)
