"""Making, comparing and freeing intracommunicators."""

import asyncio
import gc
import itertools
import pickle
import tracemalloc

import pytest

import aiompi as MPI
from aiompi.testing import simulate

simulated = pytest.mark.ranks(5, simulate=True)


async def members(comm):
    """The world ranks of ``comm``, as its messages and its group both tell them."""
    found = await comm.allgather(MPI.COMM_WORLD.rank)
    assert found == comm.group.Translate_ranks()
    assert found[comm.rank] == MPI.COMM_WORLD.rank
    return found


def ring(comm):
    return [(comm.rank - 1) % comm.size], [(comm.rank + 1) % comm.size]


CONSTRUCTORS = {
    "Dup": lambda comm, **tag: comm.Dup(**tag),
    "Clone": lambda comm, **tag: comm.Clone(**tag),
    "Split": lambda comm, **tag: comm.Split(**tag),
    "Split_type": lambda comm, **tag: comm.Split_type(MPI.COMM_TYPE_SHARED, **tag),
    "Create": lambda comm, **tag: comm.Create(comm.group, **tag),
    "Create_group": lambda comm, **tag: comm.Create_group(comm.group, **tag),
    "Create_cart": lambda comm, **tag: comm.Create_cart([comm.size], **tag),
    "Create_graph": lambda comm, **tag: comm.Create_graph([1] * comm.size, [0], **tag),
    "Create_dist_graph": lambda comm, **tag: comm.Create_dist_graph([0], [1], [0], **tag),
    "Create_dist_graph_adjacent": lambda comm, **tag: comm.Create_dist_graph_adjacent(
        *ring(comm), **tag
    ),
}
each_constructor = pytest.mark.parametrize("name", CONSTRUCTORS)


@pytest.mark.ranks(3)
async def test_every_constructor_works_on_real_processes_without_pickle(comm):
    async with MPI.world(allow_pickle=False):
        for construct in CONSTRUCTORS.values():
            made = await construct(comm)
            assert await members(made) == [0, 1, 2]
            made.Free()
        half = await comm.Split(comm.rank % 2, -comm.rank)
        bridge = await half.Create_intercomm(0, comm, 2 if comm.rank % 2 else 1)
        assert await members(await bridge.Merge(comm.rank % 2)) == [2, 0, 1]


@simulated
async def test_a_duplicate_has_a_message_space_of_its_own(comm):
    duplicate = await comm.Dup()
    (left,), (right,) = ring(comm)
    sends = [await each.isend(word, right) for each, word in ((comm, "old"), (duplicate, "new"))]
    assert [await duplicate.recv(source=left), await comm.recv(source=left)] == ["new", "old"]
    await MPI.Request.Waitall(sends)


@simulated
async def test_a_duplicate_keeps_the_class_of_its_handle(comm):
    class Mine(MPI.Intracomm):
        pass

    assert type(await Mine(comm).Dup()) is Mine
    assert type(await Mine(comm).Split()) is MPI.Intracomm


@simulated
async def test_idup_returns_before_the_other_ranks_call(comm):
    if comm.rank:
        await comm.recv(source=0)
    duplicate, request = await comm.Idup_with_info(MPI.Info.Create({"a": "1"}))
    if comm.rank == 0:
        assert not request.Test()
        for rank in range(1, 5):
            await comm.send(None, rank)
    assert await request is None
    assert (await members(duplicate), duplicate.info["a"]) == ([0, 1, 2, 3, 4], "1")


@simulated
async def test_split_orders_by_key_and_then_by_rank(comm):
    part = await comm.Split([7, 7, MPI.UNDEFINED, 7, 2**40][comm.rank], [1, -1, 0, 1, 0][comm.rank])
    if comm.rank == 2:
        assert (type(part), part) == (MPI.Intracomm, MPI.COMM_NULL)
    else:
        assert await members(part) == ([4] if comm.rank == 4 else [1, 0, 3])


@pytest.mark.parametrize("hosts", [1, 3, 7])
async def test_split_type_groups_the_ranks_of_each_host(hosts):
    async def main(comm):
        names = await comm.allgather(MPI.Get_processor_name())
        here = [rank for rank, name in enumerate(names) if name == names[comm.rank]]
        assert await members(await comm.Split_type(MPI.COMM_TYPE_SHARED, -comm.rank)) == here[::-1]
        guide = MPI.Info.Create({"mpi_hw_resource_type": "mpi_shared_memory"})
        assert await members(await comm.Split_type(MPI.COMM_TYPE_HW_GUIDED, 0, guide)) == here
        assert not await comm.Split_type(MPI.COMM_TYPE_RESOURCE_GUIDED)
        assert bool(await comm.Split_type(MPI.COMM_TYPE_HW_UNGUIDED)) == (len(here) < comm.size)
        part = await comm.Split_type(MPI.COMM_TYPE_SHARED if comm.rank else MPI.UNDEFINED)
        assert part.size == len({*here} - {0}) if comm.rank else not part

    await simulate(main, ranks=7, seed=1, hosts=hosts)


@simulated
async def test_create_takes_one_group_or_disjoint_ones(comm):
    made = await comm.Create(comm.group.Incl([3, 1]))
    assert await members(made) == [3, 1] if comm.rank in (1, 3) else not made
    ranks = [[2, 0], [1, 3], [2, 0], [1, 3], []][comm.rank]
    made = await comm.Create(comm.group.Incl(ranks))
    assert await members(made) == ranks if ranks else not made


@simulated
async def test_create_group_needs_only_the_members(comm):
    group = comm.group.Incl([4, 0, 2])
    if comm.rank % 2 == 0:
        first, second = await comm.Create_group(group), await comm.Create_group(group)
        assert await members(first) == [4, 0, 2]
        assert first.Compare(second) == MPI.CONGRUENT
        assert await members(await MPI.Intracomm.Create_from_group(group)) == [4, 0, 2]
    elif comm.rank == 1:
        assert not await comm.Create_group(group)
        assert not await comm.Create_group(MPI.GROUP_EMPTY)
    assert await members(await comm.Dup()) == [0, 1, 2, 3, 4]


@simulated
async def test_overlapping_groups_can_be_created_at_once_with_one_tag(comm):
    groups = [[comm.rank, (comm.rank + 1) % 5], [(comm.rank - 1) % 5, comm.rank]]
    made = await asyncio.gather(*[comm.Create_group(comm.group.Incl(each)) for each in groups])
    assert await asyncio.gather(*map(members, made)) == groups


@simulated
async def test_compare_tells_four_degrees_of_likeness(comm):
    others = [MPI.Comm(comm), await comm.Dup(), await comm.Split(0, -comm.rank), MPI.COMM_SELF]
    assert list(map(comm.Compare, others)) == [MPI.IDENT, MPI.CONGRUENT, MPI.SIMILAR, MPI.UNEQUAL]
    with pytest.raises(ValueError, match="COMM_NULL"):
        comm.Compare(MPI.COMM_NULL)
    with pytest.raises(TypeError, match="give a Comm"):
        comm.Compare(comm.group)


@simulated
async def test_free_makes_every_handle_null_and_lets_operations_finish(comm):
    duplicate = await comm.Dup()
    handle, kept = MPI.Intracomm(duplicate), {duplicate}
    (left,), (right,) = ring(comm)
    requests = [await duplicate.irecv(source=left), await duplicate.iallreduce(1)]
    requests.append(await duplicate.isend(comm.rank, right))
    duplicate.Free()
    assert await MPI.Request.waitall(requests) == [left, 5, None]
    assert not handle
    assert handle == duplicate == MPI.COMM_NULL
    kept.remove(duplicate)
    handle.free()
    for call in (handle.Free, handle.Dup, handle.Get_group, handle.Is_inter):
        with pytest.raises(ValueError, match="COMM_NULL, or was freed"):
            call()


@simulated
async def test_predefined_communicators_cannot_be_freed(comm):
    with pytest.raises(ValueError, match="can't be freed"):
        MPI.COMM_SELF.Free()
    handle = MPI.Intracomm(comm)
    handle.free()
    comm.free()
    assert not handle
    await comm.Barrier()


@simulated
async def test_only_predefined_and_null_communicators_can_be_pickled(comm):
    for handle in (MPI.COMM_WORLD, MPI.COMM_SELF, MPI.COMM_NULL, MPI.ERRORS_RETURN):
        assert pickle.loads(pickle.dumps(handle)) is handle
    for handle in (MPI.Comm(comm), MPI.Cartcomm()):
        copy = pickle.loads(pickle.dumps(handle))
        assert (type(copy), copy) == (type(handle), handle)
    with pytest.raises(ValueError, match="cannot serialize"):
        pickle.dumps(await comm.Dup())


@simulated
async def test_a_handle_must_suit_its_communicator(comm):
    grid = await comm.Create_cart([5])
    assert MPI.Cartcomm(MPI.Comm(grid)).dims == [5]
    for kind, other in (
        (MPI.Topocomm, comm),
        (MPI.Graphcomm, grid),
        (MPI.Intercomm, comm),
        (MPI.Comm, 3),
    ):
        with pytest.raises(TypeError, match=kind.__name__):
            kind(other)


@simulated
@each_constructor
async def test_constructors_match_by_tag_and_in_the_order_of_their_calls(comm, name):
    tags = ["a", "b"] if comm.rank % 2 else ["b", "a"]
    calls = {(tag, n): CONSTRUCTORS[name](comm, tag=tag) for tag in tags for n in range(2)}
    order = sorted(calls, reverse=comm.rank < 2)
    made = await asyncio.gather(*[calls[key] for key in order])
    answers = await asyncio.gather(
        *[each.bcast(key) for each, key in zip(made, order, strict=True)]
    )
    assert answers == order


@simulated
@each_constructor
@pytest.mark.parametrize("turns", [0, 1], ids=["unstarted", "waiting"])
async def test_a_cancelled_constructor_fails_the_others_and_leaves_the_parent_usable(
    comm, name, turns
):
    if comm.rank == 1:
        task = asyncio.create_task(CONSTRUCTORS[name](comm))
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    await comm.Barrier(tag="cancelled")
    if comm.rank != 1:
        with pytest.raises(MPI.MPIError, match="cancelled"):
            await CONSTRUCTORS[name](comm)
    await (await CONSTRUCTORS[name](comm)).Barrier()


async def make_bridge(comm):
    side = await comm.Split(comm.rank % 2)
    await comm.Barrier()
    return side.Create_intercomm(0, comm, 1 - comm.rank % 2)


@pytest.mark.parametrize("name", [*CONSTRUCTORS, "Create_intercomm"])
async def test_nobody_waits_in_a_communicator_that_a_cancelled_rank_lacks(name):
    async def main(comm, delay):
        call = await make_bridge(comm) if name == "Create_intercomm" else CONSTRUCTORS[name](comm)
        try:
            async with asyncio.timeout(delay if comm.rank == 2 else None):
                made = await call
            if made:
                await made.Barrier()
            outcome = "made"
        except (TimeoutError, MPI.MPIError) as error:
            outcome = type(error).__name__
        return await comm.allgather(outcome, tag="outcomes")

    seen = set()
    for delay in itertools.count(0.5):  # cancelled in each round of messages in turn
        outcomes, *_ = await simulate(main, delay, ranks=5, latency=1.0, hosts=1)
        seen.update(outcomes)
        if outcomes[2] == "made":
            break
    assert "RevokedError" in seen


BAD_ARGUMENTS = {
    "Dup": ([None], [{}], TypeError, "info is {}; give an Info"),
    "Split": ([0], [-1], ValueError, "color is -1; give 0 or more"),
    "Split-key": ([0, 0], [0, "a"], TypeError, "key is 'a'; give an int"),
    "Split-wide": ([0, 0], [0, 2**70], ValueError, "give an int of 64 bits"),
    "Split_type": ([MPI.UNDEFINED], [99], ValueError, "is 99; give one of COMM_TYPE_SHARED"),
    "Create": ([MPI.GROUP_EMPTY], [MPI.GROUP_NULL], ValueError, "GROUP_NULL"),
    "Create_cart": ([[5]], [[2, 3]], ValueError, "needs 6 ranks, and the communicator has 5"),
    "Create_cart-zero": ([[5]], [[0]], ValueError, r"dims\[0\] is 0; give 1 or more"),
    "Create_cart-periods": ([[5]], [[5], [1, 1]], ValueError, "periods has 2 items; give 1"),
    "Create_graph": ([[1], [0]], [[1], [1]], ValueError, r"edges\[0\] is 1; give 0 to 0"),
    "Create_graph-index": ([[1], [0]], [[2], [0]], ValueError, "index counts 2 edges"),
    "Create_dist_graph": ([[], [], []], [[0], [2], [1]], ValueError, "has 1 items; give 2"),
    "Create_dist_graph_adjacent": ([[], []], [[5], []], ValueError, "is 5; give 0 to 4"),
    "Create_dist_graph_adjacent-weights": ([[], []], [[2], [2], [1]], ValueError, "or neither"),
}


@simulated
@pytest.mark.parametrize("case", BAD_ARGUMENTS)
async def test_a_bad_argument_on_one_rank_fails_the_call_on_all(comm, case):
    good, bad, kind, words = BAD_ARGUMENTS[case]
    method = getattr(comm, case.partition("-")[0])
    with pytest.raises(MPI.MPIError, match=f"on rank 2: .*{words}") as caught:
        await method(*(bad if comm.rank == 2 else good))
    assert comm.rank != 2 or isinstance(caught.value, kind)
    await method(*good)


@simulated
async def test_a_mismatch_in_create_group_names_the_parents_ranks(comm):
    if comm.rank >= 3:
        with pytest.raises(MPI.MismatchError, match=r"rank 3 gave .*, but rank 4 gave"):
            await comm.Create_group(comm.group.Incl([comm.rank, 7 - comm.rank]))


@pytest.mark.ranks(1)
async def test_another_thread_can_construct_and_free(comm):
    duplicate = await asyncio.to_thread(lambda: MPI.from_thread(comm.Dup).result())
    await duplicate.Barrier()
    await asyncio.to_thread(duplicate.Free)
    assert duplicate == MPI.COMM_NULL


@simulated
async def test_a_group_must_be_part_of_the_communicator(comm):
    for method in (MPI.COMM_SELF.Create, MPI.COMM_SELF.Create_group):
        with pytest.raises(ValueError, match="not in the communicator"):
            await method(comm.group)


@simulated
async def test_ranks_that_disagree_get_a_mismatch_error(comm):
    odd = comm.rank == 3
    with pytest.raises(MPI.MismatchError, match=r"group \[0, 1, 3\].*rank 3 gave \[3, 4\]"):
        await comm.Create(comm.group.Incl([3, 4] if comm.rank >= 3 else [0, 1, 3]))
    with pytest.raises(MPI.MismatchError, match=r"\[0, 1, 2, 3, 4\].*\[4, 3, 2, 1, 0\]"):
        await comm.Create_group(comm.group.Range_incl([(4, 0, -1) if odd else (0, 4, 1)]))
    with pytest.raises(MPI.MismatchError, match="rank 3 gave COMM_TYPE_HW_UNGUIDED"):
        await comm.Split_type(MPI.COMM_TYPE_HW_UNGUIDED if odd else MPI.COMM_TYPE_SHARED)
    with pytest.raises(MPI.MismatchError, match=r"Dup.*Split|Split.*Dup"):
        await (comm.Dup() if odd else comm.Split())
    assert await comm.allreduce(1) == 5


@pytest.mark.parametrize("name", ["Dup", "Split", "Create_dist_graph"])
def test_a_forgotten_await_fails_the_job_and_is_reported_once(name, caplog):
    async def main(comm):
        CONSTRUCTORS[name](comm)

    with pytest.raises(MPI.MPIError, match=rf"{name}\(\.\.\.\) was never awaited"):
        MPI.run(main)
    assert not caplog.records


@pytest.mark.ranks(1)
async def test_100_000_duplicates_that_are_never_freed_succeed(comm):
    first = await comm.Dup()
    for _ in range(100_000):
        last = await comm.Dup()
    await first.send("first", 0)
    await last.send("last", 0)
    assert [await last.recv(), await first.recv()] == ["last", "first"]


@pytest.mark.ranks(1)
async def test_freed_communicators_give_their_memory_back(comm):
    async def churn(count):
        for _ in range(count):
            duplicate = await comm.Dup()
            (await duplicate.Create_group(comm.group)).Free()
            duplicate.Free()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = await churn(300)
        assert await churn(300) - before < 300 * 1000
    finally:
        tracemalloc.stop()


async def test_many_ranks_split_into_rows_and_columns():
    async def main(comm):
        row, column = divmod(comm.rank, 10)
        rows, columns = await comm.Split(row), await (await comm.Dup()).Split(column)
        return await columns.allreduce(await rows.allreduce(comm.rank))

    assert await simulate(main, ranks=70, seed=1) == [sum(range(70))] * 70


@pytest.mark.parametrize("hosts", [1, 3])
async def test_every_rank_learns_of_one_rank_with_other_arguments(hosts):
    async def main(comm):
        for odd in range(comm.size):
            with pytest.raises(MPI.MismatchError, match=rf"rank {odd} gave dims=\[6\]"):
                await comm.Create_cart([6 if comm.rank == odd else 7])
        return (await comm.Create_cart([7])).size

    assert await simulate(main, ranks=7, seed=1, hosts=hosts) == [7] * 7
