"""Ranks that disagree, bad arguments and failing functions: an error everywhere, and no hang."""

import asyncio
import functools
import operator
import random
import threading

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

from .checks import CHECKS, Variant


def ones(length=4, dtype=float):
    return np.ones(length, dtype)


async def outcomes(call, ranks=5, seed=0, **keywords):
    """Each rank's result or error. The communicator must work afterwards."""

    async def main(comm):
        try:
            outcome = await call(comm)
        except (MPI.MPIError, ZeroDivisionError) as error:
            outcome = error
        assert await comm.allreduce([comm.rank]) == list(range(comm.size))
        return outcome

    return await simulate(main, ranks=ranks, seed=seed, **keywords)


def all_sum(comm, length=4, dtype=float, op=MPI.SUM):
    return comm.Allreduce(ones(length, dtype), ones(length, dtype), op)


def gathered(comm, counts):
    return comm.Allgatherv(ones(counts[comm.rank]), [ones(sum(counts)), counts])


def shared_out(comm, counts):
    return comm.Reduce_scatter(ones(sum(counts)), ones(counts[comm.rank]), counts)


DISAGREEMENTS = {
    "kind": (all_sum, lambda comm: comm.Barrier(), "Allreduce(4 x float64, op=SUM)", "Barrier()"),
    "objects": (all_sum, lambda comm: comm.allreduce(1), "Allreduce(", "allreduce(op=SUM)"),
    "op": (all_sum, lambda comm: all_sum(comm, op=MPI.MAX), "op=SUM", "op=MAX"),
    "type": (all_sum, lambda comm: all_sum(comm, dtype="i8"), "4 x float64", "4 x int64"),
    "count": (all_sum, lambda comm: all_sum(comm, 5), "4 x float64", "5 x float64"),
    "zero": (all_sum, lambda comm: all_sum(comm, 0), "4 x float64", "0 x float64"),
    "algorithm": (all_sum, lambda comm: all_sum(comm, 10**5), "4 x float64", "100000 x float64"),
    "gather-scatter": (
        lambda comm: comm.allgather(1),
        lambda comm: comm.alltoall(range(5)),
        *("allgather()", "alltoall()"),
    ),
    "vector": (
        lambda comm: gathered(comm, [1, 2, 3, 4, 5]),
        lambda comm: gathered(comm, [1, 2, 3, 4, 6]),
        *("Allgatherv(15 x float64)", "Allgatherv(16 x float64)"),
    ),
    "shares": (
        lambda comm: shared_out(comm, [1, 2, 3, 4, 5]),
        lambda comm: shared_out(comm, [1, 2, 3, 5, 4]),
        *("Reduce_scatter(15 x float64, op=SUM)", "different counts"),
    ),
}


@pytest.mark.parametrize("case", DISAGREEMENTS)
async def test_one_rank_that_disagrees_fails_all_and_both_calls_are_shown(case):
    usual, odd, *words = DISAGREEMENTS[case]
    for seed in range(4):
        errors = await outcomes(lambda comm: (odd if comm.rank == 2 else usual)(comm), seed=seed)
        for error in errors:
            assert isinstance(error, MPI.MismatchError)
            assert all(word in str(error) for word in [*words, "rank 2 called"]), error


@pytest.mark.parametrize("length", [1, 100_000])
@pytest.mark.parametrize("odd_one", range(5))
async def test_ranks_that_disagree_on_the_root_get_an_error_or_their_own_roots_data(
    odd_one, length
):
    async def call(comm):
        root, data = 3 if comm.rank == odd_one else 0, np.full(length, comm.rank)
        await comm.Bcast(data, root)
        assert (data == root).all()

    errors = [error for error in await outcomes(call, seed=odd_one) if error is not None]
    assert all(isinstance(error, MPI.MismatchError) for error in errors)
    # Rank 3 as a second root only sends, and so may never learn of it.
    assert any("root=0" in str(e) and "root=3" in str(e) for e in errors) or odd_one == 3


async def test_ranks_that_all_wait_to_receive_find_out_why():
    errors = await outcomes(lambda comm: comm.bcast(None, 1 - comm.rank), ranks=2)
    assert all("bcast(root=1), but rank 1 called bcast(root=0)" in str(error) for error in errors)


@pytest.mark.parametrize("ranks", [3, 9])
@pytest.mark.parametrize("sent", [ones(3), ones(1), ones(2, "i8"), ones(0), ones(9000)], ids=repr)
async def test_the_blocks_of_a_v_form_are_compared_pair_by_pair(ranks, sent):
    def gather(comm):
        return comm.Gatherv(sent if comm.rank == 2 else ones(2), ones(2 * ranks))

    def scatter(comm):
        return comm.Scatterv(ones(2 * ranks), sent.copy() if comm.rank == 2 else ones(2))

    amount = f"{sent.size} x {sent.dtype}"
    error = (await outcomes(gather, ranks))[0]
    assert isinstance(error, MPI.MismatchError)
    assert f"rank 2 called Gatherv to send {amount} to rank 0" in str(error)
    assert "receive 2 x float64 from rank 2" in str(error)
    error = (await outcomes(scatter, ranks))[2]
    assert isinstance(error, MPI.MismatchError)
    assert f"rank 2 called Scatterv to receive {amount} from rank 0" in str(error)


async def test_a_rank_that_gives_an_allgatherv_other_counts_with_the_same_sum_is_told_which():
    async def call(comm):
        await gathered(comm, [2, 1, 3, 4, 5] if comm.rank == 2 else [1, 2, 3, 4, 5])

    for seed in range(4):
        error = (await outcomes(call, seed=seed))[2]
        assert isinstance(error, MPI.MismatchError)
        assert "but rank 2 called Allgatherv to receive" in str(error)


async def test_different_forced_algorithms_never_mix():
    async def call(comm):
        await comm.Barrier()
        if comm.rank == 1:  # all ranks of a simulation have one environment
            comm._known().collectives.schedules.forced = {"allreduce": "ring"}
        await all_sum(comm)

    async def main(comm):
        with pytest.raises(MPI.MismatchError, match="is AIOMPI_ALGORITHMS the same"):
            await call(comm)

    await simulate(main, ranks=3, hosts=1)


def add(x, y, datatype=None):
    return x + y if datatype is None else np.frombuffer(y).__iadd__(np.frombuffer(x))


def multiply(x, y, datatype=None):
    return x * y if datatype is None else np.frombuffer(y).__imul__(np.frombuffer(x))


def add_again(a, b, kind=None):
    """Other names and a docstring, but the same code."""
    return a + b if kind is None else np.frombuffer(b).__iadd__(np.frombuffer(a))


def paired(comm, call, function):
    return call(comm, ones(comm.size), ones(comm.size), MPI.Op.Create(function))


REDUCTIONS = {
    "allreduce": lambda comm, function: comm.allreduce(3, function),
    "created": lambda comm, function: comm.allreduce(3, MPI.Op.Create(function)),
    "reduce": lambda comm, function: comm.reduce(3, function, root=comm.size - 1),
    "scan": lambda comm, function: comm.scan(3, function),
    "Allreduce": lambda comm, function: paired(comm, MPI.Intracomm.Allreduce, function),
    "Reduce": lambda comm, function: comm.Reduce(
        ones(), ones(), MPI.Op.Create(function), root=comm.size - 1
    ),
    "Scan": lambda comm, function: paired(comm, MPI.Intracomm.Scan, function),
    "Reduce_scatter": lambda comm, function: comm.Reduce_scatter(
        ones(comm.size), ones(1), [1] * comm.size, MPI.Op.Create(function)
    ),
}


@pytest.mark.parametrize("name", REDUCTIONS)
async def test_functions_whose_code_differs_are_different_operations(name):
    def given(other):
        return outcomes(lambda comm: REDUCTIONS[name](comm, other if comm.rank else add), ranks=4)

    error = (await given(multiply))[-1]
    assert isinstance(error, MPI.MismatchError)
    assert "with functions whose code differs" in str(error)
    assert ("root=3" in str(error)) == (name.lower() == "reduce")
    expected = await given(add)
    assert await given(add_again) == expected
    assert await given(functools.partial(add)) == expected


async def test_the_constants_and_inner_code_of_functions_count():
    for one, other in [
        (lambda x, y: (x + y) % 5, lambda x, y: (x + y) % 7),
        (lambda x, y: max(x, y), lambda x, y: min(x, y)),
        (lambda x, y: sum(v + v for v in (x, y)), lambda x, y: sum(v * v for v in (x, y))),
    ]:
        errors = await outcomes(lambda c, both=(one, other): c.allreduce(1, both[c.rank]), ranks=2)
        assert all(isinstance(error, MPI.MismatchError) for error in errors)


@pytest.mark.parametrize(
    "other",
    [
        "import numpy as np\nop = lambda a, b: np.add(a, b) if a else b",
        "op = lambda a, b: (\n np.add(\n a,\n b,\n )\n if a\n else b)",
    ],
)
async def test_a_function_is_the_same_wherever_it_was_compiled(other):
    modules = [{"np": np}, {"np": np}]
    exec("op = lambda a, b: np.add(a, b) if a else b", modules[0])
    exec(other, modules[1])
    assert await outcomes(lambda c: c.allreduce(1, modules[c.rank]["op"]), ranks=2) == [2, 2]


async def test_roots_are_compared_beside_a_function_that_cannot_be():
    errors = await outcomes(lambda c: c.reduce(1, [add, operator.add][c.rank], c.rank), ranks=2)
    assert all("root=0" in str(error) and "root=1" in str(error) for error in errors)


class Undecodable:
    def __reduce__(self):
        return int, ("no number",)


@pytest.mark.parametrize("ranks", [4, 11])
@pytest.mark.parametrize(
    "call",
    [
        lambda comm, value: comm.bcast(value, root=3),
        lambda comm, value: comm.scatter([value] * comm.size, root=3),
        lambda comm, value: comm.gather(value, root=1),
        lambda comm, value: comm.allgather(value),
        lambda comm, value: comm.alltoall([value] * comm.size),
    ],
)
async def test_an_object_that_cannot_be_decoded_has_its_source_named(call, ranks):
    error = (await outcomes(lambda c: call(c, Undecodable() if c.rank == 3 else 0), ranks))[1]
    assert "on rank 1: the object from rank 3 can't be decoded: ValueError" in str(error)
    assert error.source == 3


async def test_a_reduction_names_the_source_of_an_operand_that_cannot_be_decoded():
    errors = await outcomes(lambda c: c.allreduce(Undecodable() if c.rank == 3 else 0), hosts=1)
    assert all("the object from rank 3 can't be decoded" in str(error) for error in errors)


async def test_a_source_in_the_other_group_is_named_by_its_rank_there():
    async def call(comm):
        half = await comm.Split(comm.rank // 3)
        both = await half.Create_intercomm(0, comm, 0 if comm.rank >= 3 else 3)
        await both.allgather(Undecodable() if comm.rank == 4 else 0)

    assert "on rank 2: the object from remote rank 1 can't" in str((await outcomes(call))[2])


READ_ONLY = np.broadcast_to(ones(1), 4)
BAD_ARGUMENTS = {
    "root=5 is no rank": lambda comm: comm.Reduce(ones(), ones(), root=5),
    "root=-1 is no rank": lambda comm: comm.gather(1, MPI.PROC_NULL),
    "root='0' is not an int": lambda comm: comm.Scatter(ones(5), ones(1), "0"),
    "make one with Op.Create": lambda comm: all_sum(comm, op=max),
    "give an Op such as SUM": lambda comm: comm.allreduce(1, MPI.OP_NULL),
    "MPI_BAND is not defined for MPI_DOUBLE": lambda comm: all_sum(comm, op=MPI.BAND),
    "give pairs such as DOUBLE_INT": lambda comm: all_sum(comm, op=MPI.MINLOC),
    "is read-only": lambda comm: comm.Allreduce(ones(), READ_ONLY),
    "32 bytes of float64, but the receive buffer 40": lambda comm: comm.Scan(ones(), ones(5)),
    "overlap; give IN_PLACE": lambda comm: comm.Allreduce(both := ones(), both),
    "IN_PLACE is not allowed": lambda comm: comm.Allreduce(ones(), MPI.IN_PLACE),
    "7 elements, which is not an equal block": lambda comm: comm.Allgather(ones(1), ones(7)),
    "to receive 1 x float64": lambda comm: comm.Allgather(ones(2), ones(5)),
    "there are 4 counts; give 5": lambda comm: comm.Allgatherv(ones(1), [ones(5), [1] * 4]),
    "the counts hold -1": lambda comm: comm.Alltoallv([ones(5), [1, 1, -1, 1, 1]], ones(5)),
    "is 0.5; give an int": lambda comm: comm.Alltoallv([ones(5), [0.5] * 5], ones(5)),
    "block 4 of the receive buffer ends at byte 40": lambda comm: comm.Alltoallv(
        ones(5), [ones(4), 1]
    ),
    "blocks 0 and 1 of the receive buffer overlap": lambda comm: comm.Alltoallv(
        ones(5), [ones(5), 1, 0, MPI.DOUBLE]
    ),
    "give 5, one for each rank": lambda comm: comm.Alltoallw(ones(5), [ones(5), [MPI.DOUBLE]]),
    "receive 5 elements in all, but the send buffer has 6": lambda comm: comm.Reduce_scatter(
        ones(6), ones(1), [1] * 5
    ),
    "with IN_PLACE, give recvcounts": lambda comm: comm.Reduce_scatter(MPI.IN_PLACE, ones(5)),
    "give 5 objects, one for each rank, not 3": lambda comm: comm.alltoall([1, 2, 3]),
    "give a sequence of 5 objects, not a int": lambda comm: comm.scatter(7, root=3),
    "lock can't be sent": lambda comm: comm.allgather(threading.Lock()),
}


@pytest.mark.parametrize("words", BAD_ARGUMENTS)
async def test_a_bad_argument_on_one_rank_is_named_on_all(words):
    errors = await outcomes(lambda c: BAD_ARGUMENTS[words](c) if c.rank == 3 else c.Barrier())
    assert all(words in str(error) for error in errors), errors
    assert isinstance(errors[3], ValueError | TypeError | MPI.MismatchError)


async def test_a_request_form_raises_a_bad_argument_itself():
    errors = await outcomes(lambda comm: comm.Ibcast(ones(), root=9))
    assert all(isinstance(error, ValueError) for error in errors)


@pytest.mark.parametrize("objects", [False, True])
async def test_an_operation_that_raises_on_one_rank_fails_those_that_depend_on_it(objects):
    def call(comm):
        op = MPI.Op.Create(lambda x, y, datatype: 1 / (comm.rank - 1))
        return comm.allreduce(1, op) if objects else all_sum(comm, op=op)

    errors = await outcomes(call, ranks=4, hosts=1)
    assert isinstance(errors[1], ZeroDivisionError)
    assert "on rank 1 raised ZeroDivisionError" in str(errors[3])


@pytest.mark.parametrize("name", CHECKS)
async def test_after_a_cancellation_at_any_moment_each_rank_is_right_or_has_an_error(name):
    async def main(comm):
        seen = set()
        for turn in range(12):
            dice = random.Random(turn)
            variant = Variant(dice.choice([3, 200]), turn % 2 == 0, objects=turn % 5 == 0)
            victim, delay = dice.randrange(comm.size), dice.choice([0, 1e-6 * 3**turn % 3e-4])
            own = await comm.Dup()
            task = asyncio.create_task(CHECKS[name](own, variant, turn % comm.size))
            await asyncio.sleep(0)
            if comm.rank == victim:
                await asyncio.sleep(delay)
                task.cancel()
            await asyncio.wait([task])
            failed = task.cancelled() or task.exception() is not None
            assert not failed or task.cancelled() or "cancelled its call" in str(task.exception())
            seen.add(failed)
            assert await own.allgather(own.rank, tag="after") == list(range(comm.size))
            own.Free()
        return seen

    env = {"AIOMPI_SLICE_SIZE": "512", "AIOMPI_EAGER_LIMIT": "128"}
    assert set().union(*await simulate(main, ranks=9, env=env)) == {False, True}


async def test_a_call_that_never_ran_still_fails_the_others_and_keeps_the_order():
    async def call(comm):
        task = asyncio.create_task(comm.allgather(comm.rank))
        if comm.rank == 1:
            task.cancel()
        await asyncio.wait([task])
        return "cancelled" if task.cancelled() else task.result()

    results = await outcomes(call)
    assert results.pop(1) == "cancelled"
    assert all("rank 1 cancelled its call" in str(error) for error in results)


@pytest.mark.ranks(3, transport=["shm", "tcp"])
async def test_on_real_processes_too(comm):
    for usual, odd, *words in [DISAGREEMENTS[case] for case in ("kind", "op", "algorithm")]:
        with pytest.raises(MPI.MismatchError) as caught:
            await (odd if comm.rank == 2 else usual)(comm)
        assert all(word in str(caught.value) for word in words)
    with pytest.raises(MPI.MismatchError):
        await comm.bcast(None, (comm.rank + 1) % 3)
    assert await comm.allreduce(1) == 3


@pytest.mark.parametrize("late", [0, 0.01, 1])
async def test_a_mismatch_is_named_though_the_other_ranks_have_freed_the_communicator(late):
    async def call(comm):
        own = await comm.Dup()
        await asyncio.sleep(late * (comm.rank == 2))
        try:
            await own.reduce(1, root=1 if comm.rank == 2 else 0)
        finally:
            own.Free()

    assert isinstance((await outcomes(call, ranks=3))[0], MPI.MismatchError)


@pytest.mark.parametrize("last", [0, 1])
@pytest.mark.parametrize(
    ("raised", "seen"), [(StopIteration, RuntimeError), (asyncio.CancelledError,) * 2]
)
async def test_an_operation_may_raise_what_asyncio_gives_a_meaning(raised, seen, last):
    def fail(x, y):
        raise raised

    async def call(comm):
        await asyncio.sleep(comm.rank == last)
        if comm.rank == 0:
            with pytest.raises(seen):
                await comm.reduce(1, fail)
        else:
            await comm.reduce(1, fail)

    await outcomes(call, ranks=2)
