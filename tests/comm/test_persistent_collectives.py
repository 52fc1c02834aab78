"""Each start of a persistent collective does what the ordinary call does."""

import asyncio

import numpy as np
import pytest

import aiompi as MPI
from aiompi.comm.persistent_collective import REMEMBERED_COUNTERS
from aiompi.testing import kill, simulate

three = pytest.mark.ranks(3, simulate=True)
SHAPES = {
    "flat": lambda blocks: np.zeros(blocks * 5),
    "long": lambda blocks: np.zeros(blocks * 20_000),
    "strided": lambda blocks: np.zeros(blocks * 10)[::2],
    "swapped": lambda blocks: np.zeros(blocks * 5, ">f8"),
    "half": lambda blocks: np.zeros(blocks * 5, "f2"),
    "rows": lambda blocks: np.zeros((blocks * 2, 6)),
    "columns": lambda blocks: np.zeros((6, blocks * 2), order="F"),
    "Fortran rows": lambda blocks: np.zeros((blocks * 6, 6), order="F"),
}


def every_call(size):
    """By name, how many blocks each of its buffers has."""
    calls = dict.fromkeys(["Allreduce", "Scan", "Exscan", "Reduce"], (1, 1))
    calls |= dict.fromkeys(["Gather", "Gatherv", "Allgather", "Allgatherv"], (1, size))
    calls |= dict.fromkeys(["Scatter", "Scatterv", "Reduce_scatter_block"], (size, 1))
    calls |= dict.fromkeys(["Alltoall", "Alltoallv"], (size, size))
    return {**calls, "Reduce_scatter": (size, 1), "Bcast": (1,)}


async def assert_same_as_ordinary(comm, name, make, arrange=lambda *arrays: arrays):
    ours, theirs, dice = make(), make(), np.random.default_rng(comm.rank)
    request = await getattr(comm, f"{name}_init")(*arrange(*ours))
    for turn in range(3):
        for one, other in zip(ours, theirs, strict=True):
            one[...] = other[...] = dice.integers(9, size=one.shape)
        await request.Start()
        await getattr(comm, name)(*arrange(*theirs))
        await request.Wait()
        assert all(map(np.array_equal, ours, theirs)), (name, turn)


@pytest.mark.parametrize("shape", SHAPES)
async def test_every_start_gives_the_result_of_the_ordinary_call(shape):
    async def main(comm):
        for name, blocks in every_call(comm.size).items():
            await assert_same_as_ordinary(comm, name, lambda b=blocks: list(map(SHAPES[shape], b)))
        for name in "Allreduce", "Scan", "Allgather", "Allgatherv", "Alltoall", "Alltoallv":
            await assert_same_as_ordinary(
                comm, name, lambda: [SHAPES[shape](comm.size)], lambda array: (MPI.IN_PLACE, array)
            )

    await simulate(main, ranks=3, hosts=1 if shape != "flat" else 2)


@three
@pytest.mark.parametrize("part", [(2, 6), (6, 2), (12,)])
@pytest.mark.parametrize("orders", ["CFC", "FCF", "FFF"])
async def test_so_it_does_where_the_ranks_must_find_the_axis_of_their_blocks(comm, part, orders):
    def make():
        return [np.zeros(shape, order=orders[comm.rank]) for shape in ((6, 6), part)]

    def scatter_in_place(whole, own):
        # A root in place sends rows, since it can't know that the others want columns.
        return whole, own if comm.rank or part == (6, 2) else MPI.IN_PLACE

    for name in "Scatter", "Scatterv":
        await assert_same_as_ordinary(comm, name, make, scatter_in_place)
    for name in "Gather", "Allgather", "Allgatherv":
        await assert_same_as_ordinary(comm, name, make, lambda whole, own: (own, whole))


async def test_so_it_does_among_many_ranks_whose_blocks_are_bundled():
    async def main(comm):
        for name in "Gatherv", "Scatterv", "Allgatherv", "Alltoallv", "Alltoall":
            blocks = every_call(comm.size)[name]
            await assert_same_as_ordinary(comm, name, lambda b=blocks: list(map(np.zeros, b)))

    await simulate(main, ranks=18, hosts=3)


@three
async def test_ranks_may_start_their_requests_in_any_order(comm):
    arrays, room = [np.zeros(1) for _ in range(3)], np.zeros(1)
    made = [comm.Allreduce_init(MPI.IN_PLACE, array, tag=n) for n, array in enumerate(arrays)]
    requests = [*await asyncio.gather(*made), await comm.Barrier_init(), await comm.Barrier_init()]
    requests += [comm.Send_init(np.ones(1), comm.rank), comm.Recv_init(room, comm.rank)]
    dice = np.random.default_rng(comm.rank)
    for turn in range(4):
        for number, array in enumerate(arrays):
            array[0] = number + turn
        await MPI.Prequest.Startall([requests[n] for n in dice.permutation(len(requests))])
        while await MPI.Request.Waitany(requests) != MPI.UNDEFINED:
            pass
        assert [array[0] for array in arrays] == [3 * (number + turn) for number in range(3)]
    assert room[0] == 1


@three
async def test_the_arguments_are_fixed_by_the_init_call(comm):
    def add(left, right, datatype):
        np.frombuffer(right, "f8")[:] += np.frombuffer(left, "f8")

    pair, op = MPI.DOUBLE.Create_contiguous(2).Commit(), MPI.Op.Create(add, True)
    counts, places, sent, received = [1, 1, 1], np.arange(3), np.ones(6), np.zeros(6)
    spec = [received, counts, places, pair]
    requests = [
        await comm.Alltoallv_init(MPI.IN_PLACE, spec),
        # This one is planned again at each start.
        await comm.Reduce_scatter_init([sent, pair], [total := np.zeros(2), pair], None, op),
        await comm.Allreduce_init(sent, summed := np.zeros(6), op),
    ]
    counts[0], places[:], spec[0] = 9, 0, None
    pair.Free()
    op.Free()
    for turn in range(3):
        received[:], total[:], summed[:] = comm.rank + turn, 0, 0
        await MPI.Prequest.Startall(requests)
        await MPI.Request.Waitall(requests)
        assert ((received - turn).tolist(), total[1], summed[5]) == ([0, 0, 1, 1, 2, 2], 3, 3)


@three
async def test_a_mistake_is_raised_by_the_init_call_on_every_rank(comm):
    array, odd = np.zeros(4), comm.rank == 1
    for call, words in [
        (comm.Bcast_init(array, root=odd), "root=1"),
        (comm.Bcast_init(array[odd:]), "3 x float64"),
        (comm.Reduce_init(array, array.copy(), MPI.MAX if odd else MPI.SUM), "op=MAX"),
        (comm.Gather_init("text" if odd else array, np.zeros(12)), "not a buffer"),
        (comm.Barrier_init({} if odd else None), "Barrier_init on rank 1: info"),
        (comm.Barrier_init() if odd else comm.Bcast_init(array), "called Barrier"),
        ((comm.Allreduce if odd else comm.Allreduce_init)(MPI.IN_PLACE, array), "Allreduce"),
    ]:
        with pytest.raises(MPI.MPIError, match=words):
            await call
    request = await comm.Barrier_init()
    await request.Start()
    with pytest.raises(ValueError, match=r"Barrier_init\(tag=0\) on rank . is still active"):
        await request.Start()
    await request.Wait()


@pytest.mark.ranks(4, simulate=True)
async def test_ranks_that_give_proc_null_take_no_part(comm):
    side = comm.rank // 2
    inter = await (await comm.Split(side)).Create_intercomm(0, comm, 2 - 2 * side)
    root, array = [MPI.PROC_NULL, MPI.ROOT, 1, 1][comm.rank], np.full(2, comm.rank)
    request = await inter.Bcast_init(array, root)
    await request.Start()
    await request.Wait()
    assert array[0] == min(comm.rank, 1)
    call = inter.Bcast_init(array[comm.rank == 3 :], root)
    if comm.rank == 0:
        await call
    else:
        with pytest.raises(MPI.MismatchError):
            await call
    await comm.Barrier()


@three
@pytest.mark.parametrize("count", [4, 40_000])
async def test_a_request_can_be_started_after_a_cancellation_or_an_error(comm, count):
    def add(left, right, datatype):
        if fails:
            raise KeyError("in the operation")
        np.frombuffer(right, "f8")[:] += np.frombuffer(left, "f8")

    sent, total = np.ones(count), np.zeros(count)
    request = await comm.Allreduce_init(sent, total, MPI.Op.Create(add, True))
    for trouble in "", "cancel", "", "raise", "", "":
        total[:], fails = 0, trouble == "raise"
        await asyncio.sleep(comm.rank > 0)
        await request.Start()
        if trouble == "cancel" and comm.rank == 0:
            assert request.cancel()
            await request.Wait()
        elif trouble:
            with pytest.raises((MPI.MPIError, KeyError), match=r"cancelled|in the operation"):
                await request.Wait()
        else:
            request.Cancel()
            await request.Wait()
            assert (total == 3).all()
        await comm.Barrier()


@pytest.mark.ranks(3, simulate=True, on_failure="continue")
async def test_a_start_fails_after_a_death_or_a_revocation_and_is_refused_after_a_free(comm):
    twin = await comm.Dup()
    request = await twin.Barrier_init()
    await comm.Barrier()
    await asyncio.sleep(1)
    if comm.rank == 2:
        kill(2)
    for kind in MPI.ProcFailedError, MPI.RevokedError:
        await request.Start()
        with pytest.raises(kind, match="Barrier_init"):
            await request.Wait()
        await asyncio.sleep(1)
        twin.Revoke()
    twin.Free()
    with pytest.raises(ValueError, match="was freed"):
        await request.Start()


@pytest.mark.ranks(2, simulate=True)
async def test_freed_and_dropped_requests_leave_a_bounded_number_of_counters(comm):
    for turn in range(2 * REMEMBERED_COUNTERS):
        request = await comm.Barrier_init()
        await request.Start()
        if turn % 2:
            request.Free()  # it goes on
        else:
            await request.Wait()
    await comm.Barrier()
    assert len(comm._known().collectives.by_key) <= REMEMBERED_COUNTERS + 3


async def test_a_report_names_the_rank_that_has_not_started():
    async def main(comm):
        request = await comm.Barrier_init()
        if comm.rank == 0:
            await request.Start()
            await request.Wait()
        await comm.recv()

    with pytest.raises(MPI.DeadlockError, match="rank 1 has not called Barrier_init"):
        await simulate(main, ranks=2)
