"""A collective's blocks lie along the first or the last axis, and keep their indices."""

import math
import random

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate

SWAPPED = np.dtype("d").newbyteorder()
LAYOUTS = {
    "C": lambda shape: np.zeros(shape),
    "Fortran": lambda shape: np.zeros(shape, order="F"),
    "swapped Fortran": lambda shape: np.zeros(shape, SWAPPED, order="F"),
    "strided": lambda shape: np.zeros((*shape, 2))[..., 0],
}
ALGORITHMS = {
    "direct": "gather=linear,scatter=linear,gatherv=linear,scatterv=linear,allgather=ring,"
    "allgatherv=ring,alltoall=pairwise",
    "relayed": "gather=binomial,scatter=binomial,gatherv=binomial,scatterv=binomial,"
    "allgather=bruck,allgatherv=bruck,alltoall=bruck",
}
SMALL = {"AIOMPI_SLICE_SIZE": "256", "AIOMPI_EAGER_LIMIT": "128"}
each_algorithm = pytest.mark.parametrize("algorithms", ALGORITHMS)


def run(main, algorithms="direct", ranks=4):
    env = {**SMALL, "AIOMPI_ALGORITHMS": ALGORITHMS[algorithms]}
    return simulate(main, ranks=ranks, seed=ranks, env=env)


def block(shape, number):
    return np.arange(math.prod(shape), dtype=float).reshape(shape) + 10_000 * number


def fortran(array):
    return np.array(array, order="F")


class Case:
    """Blocks that all ranks draw alike, in layouts that each rank draws for itself."""

    def __init__(self, seed, rank, size, varying):
        dice = random.Random(seed)
        self.own = random.Random(seed if seed % 3 == 0 else seed * 100 + rank)
        self.axis = dice.choice([0, -1])
        self.stacked = not varying and dice.random() < 0.5
        # Primes, so that only one axis gives whole rows. The last is too long for a bundle.
        self.section = dice.choice([(13,), (13, 17), (17, 23)])
        self.lengths = [dice.choice([0, 1, 2, 3]) if varying else 2 for _ in range(size)]
        self.root, self.in_place = dice.randrange(size), dice.random() < 0.4
        self.varying = varying

    def block(self, index, number):
        if self.stacked:
            return block(self.section, number)
        length = [self.lengths[index]]
        return block(
            [*length, *self.section] if self.axis == 0 else [*self.section, *length], number
        )

    def join(self, blocks):
        return (np.stack if self.stacked else np.concatenate)(blocks, self.axis)

    def laid_out(self, values, filled=True):
        array = LAYOUTS[self.own.choice(list(LAYOUTS))](values.shape)
        array[...] = values if filled else -1
        return array

    def spec(self, array, blocks):
        counts = [each.size for each in blocks]
        return (
            self.own.choice([[array, counts], [array, counts, MPI.DOUBLE]])
            if self.varying
            else array
        )


async def check_rooted(comm, case, v):
    blocks = [case.block(rank, rank) for rank in range(comm.size)]
    whole, own = case.join(blocks), blocks[comm.rank]
    in_place = case.in_place and comm.rank == case.root
    expected = whole
    if in_place:
        expected = case.join([each * 0 - 1 if each is own else each for each in blocks])
    recvbuf = case.laid_out(whole, False)
    sending = MPI.IN_PLACE if in_place else case.laid_out(own)
    await getattr(comm, f"Gather{v}")(sending, case.spec(recvbuf, blocks), case.root)
    assert comm.rank != case.root or np.array_equal(recvbuf, expected)
    recvbuf = case.laid_out(own, False)
    spec = case.spec(case.laid_out(whole), blocks)
    await getattr(comm, f"Scatter{v}")(spec, MPI.IN_PLACE if in_place else recvbuf, case.root)
    assert in_place or np.array_equal(recvbuf, own)


async def check_allgather(comm, case, v):
    blocks = [case.block(rank, rank) for rank in range(comm.size)]
    own = blocks[comm.rank]
    recvbuf = case.laid_out(case.join([each if each is own else each * 0 for each in blocks]))
    sending = MPI.IN_PLACE if case.in_place else case.laid_out(own)
    await getattr(comm, f"Allgather{v}")(sending, case.spec(recvbuf, blocks))
    assert np.array_equal(recvbuf, case.join(blocks))


async def check_alltoall(comm, case, v):
    rank, size = comm.rank, comm.size
    going = [case.block((rank + other) % size, rank * size + other) for other in range(size)]
    coming = [case.block((rank + other) % size, other * size + rank) for other in range(size)]
    recvbuf = case.laid_out(case.join(going))
    sending = case.spec(case.laid_out(case.join(going)), going)
    await getattr(comm, f"Alltoall{v}")(
        MPI.IN_PLACE if case.in_place else sending, case.spec(recvbuf, coming)
    )
    assert np.array_equal(recvbuf, case.join(coming))


async def check_reduce_scatter(comm, case, v):
    blocks = [case.block(rank, rank) for rank in range(comm.size)]
    sending, recvbuf = case.laid_out(case.join(blocks)), case.laid_out(blocks[comm.rank], False)
    if v:
        counts = None if case.in_place else [each.size for each in blocks]
        await comm.Reduce_scatter(sending, recvbuf, counts)
    else:
        await comm.Reduce_scatter_block(sending, recvbuf)
    assert np.array_equal(recvbuf, blocks[comm.rank] * comm.size)


@each_algorithm
@pytest.mark.parametrize("v", ["", "v"])
@pytest.mark.parametrize(
    "check", [check_rooted, check_allgather, check_alltoall, check_reduce_scatter]
)
async def test_blocks_keep_their_indices_whatever_each_ranks_layouts(check, v, algorithms):
    async def main(comm):
        for seed in range(9):
            try:
                await check(comm, Case(seed, comm.rank, comm.size, bool(v)), v)
            except Exception as error:
                error.add_note(f"case {seed}")
                raise

    await run(main, algorithms)


@pytest.mark.ranks(2, transport=["shm", "tcp"], timeout=30)
async def test_fortran_blocks_and_rows_between_processes(comm):
    for shape in (2, 3), (301, 203):
        await comm.Allgather(fortran(block(shape, comm.rank)), recvbuf := np.empty((2, *shape)))
        assert np.array_equal(recvbuf, [block(shape, 0), block(shape, 1)])
    await comm.Allgather(block((3,), comm.rank), recvbuf := np.empty((2, 3), order="F"))
    assert np.array_equal(recvbuf, [block((3,), 0), block((3,), 1)])


async def test_the_slowest_axis_wins_where_both_fit():
    async def main(comm):
        rows = np.array([block((4,), rank) for rank in range(4)])
        for order, expected in ("C", rows), ("F", rows.T):
            await comm.Allgather(rows[comm.rank], recvbuf := np.empty((4, 4), order=order))
            assert np.array_equal(recvbuf, expected)
            await comm.Scatter(recvbuf, row := np.empty(4))
            assert np.array_equal(row, rows[comm.rank])

    await run(main)


async def test_an_alltoall_transposes_from_rows_to_columns():
    async def main(comm):
        whole, rank = block((8, 12), 0), comm.rank
        for order in "CF":
            rows = np.array(whole[2 * rank : 2 * rank + 2], order=order)
            await comm.Alltoall(rows, columns := np.empty((8, 3), order=order))
            assert np.array_equal(columns, whole[:, 3 * rank : 3 * rank + 3])

    await run(main)


@each_algorithm
@pytest.mark.parametrize("v", ["", "v"])
async def test_a_root_in_place_takes_the_axis_from_the_other_ranks(algorithms, v):
    async def main(comm):
        rank, whole = comm.rank, fortran(block((8, 12), 0))
        for part in np.s_[2 * rank : 2 * rank + 2], np.s_[:, 3 * rank : 3 * rank + 3]:
            recvbuf = np.empty_like(whole[part])
            await getattr(comm, f"Scatter{v}")(whole, recvbuf if rank else MPI.IN_PLACE)
            assert not rank or np.array_equal(recvbuf, whole[part])
            gathered = np.zeros_like(whole)
            gathered[part] = whole[part]
            await getattr(comm, f"Gather{v}")(recvbuf if rank else MPI.IN_PLACE, gathered)
            assert rank or np.array_equal(gathered, whole)

    await run(main, algorithms)


@each_algorithm
@pytest.mark.parametrize("v", ["", "v"])
async def test_flat_buffers_and_datatypes_keep_memory_order(algorithms, v):
    async def main(comm):
        gather, scatter = getattr(comm, f"Gather{v}"), getattr(comm, f"Scatter{v}")
        own = fortran(block((2, 3), comm.rank))
        memory = np.concatenate([block((2, 3), rank).ravel("F") for rank in range(4)])
        whole = memory.reshape((4, 2, 3), order="F")
        await getattr(comm, f"Allgather{v}")(own, flat := np.zeros(24))
        assert np.array_equal(flat, memory)
        await getattr(comm, f"Allgather{v}")([own, MPI.DOUBLE], shaped := np.zeros_like(whole))
        assert np.array_equal(shaped, whole)
        await getattr(comm, f"Alltoall{v}")(whole, flat)
        assert np.array_equal(flat, np.tile(own.ravel("F"), 4))
        for in_place in False, comm.rank == 0:
            flat[:6] = own.ravel("F")
            await gather(MPI.IN_PLACE if in_place else own, flat)
            assert comm.rank or np.array_equal(flat, memory)
            for source, recvbuf in (memory, np.zeros_like(own)), (whole, np.zeros(6)):
                await scatter(source, MPI.IN_PLACE if in_place else recvbuf)
                assert in_place or np.array_equal(recvbuf.ravel("K"), own.ravel("F"))

    await run(main, algorithms)


@each_algorithm
async def test_blocks_between_groups_and_neighbours_keep_their_indices(algorithms):
    async def main(comm):
        side, rank = divmod(comm.rank, 2)
        inter = await (await comm.Split(side)).Create_intercomm(0, comm, 2 - 2 * side)
        ring = await comm.Create_cart([4], [True])
        own = fortran(block((3, 5), comm.rank))
        for order in "CF":
            theirs = np.array([block((3, 5), 2 - 2 * side + each) for each in (0, 1)], order=order)
            await inter.Allgather(own, recvbuf := np.zeros_like(theirs))
            assert np.array_equal(recvbuf, theirs)
            await inter.Alltoall(fortran([own, own]), recvbuf := np.zeros_like(theirs))
            assert np.array_equal(recvbuf, theirs)
            root = 0 if side else MPI.PROC_NULL if rank else MPI.ROOT
            await inter.Gather(own, recvbuf := np.zeros_like(theirs), root)
            assert root != MPI.ROOT or np.array_equal(recvbuf, theirs)
            await inter.Scatter(theirs, back := np.zeros((3, 5)), root)
            assert not side or np.array_equal(back, own)
            beside = [block((3, 5), (comm.rank + step) % 4) for step in (-1, 1)]
            await ring.Neighbor_allgather(own, recvbuf := np.zeros_like(theirs))
            assert np.array_equal(recvbuf, beside)
            await ring.Neighbor_alltoall(fortran([own, own]), recvbuf := np.zeros_like(theirs))
            assert np.array_equal(recvbuf, beside)

    await run(main, algorithms)


async def test_records_in_fortran_order_keep_their_indices():
    async def main(comm):
        blocks = np.zeros((4, 2, 3), np.dtype("i1,>f8", align=True))
        blocks["f1"] = block((4, 2, 3), 0)
        own = np.array(blocks[comm.rank], order="CF"[comm.rank % 2])
        await comm.Gather(own, recvbuf := np.zeros((4, 2, 3), "i1,f8", order="F"))
        assert comm.rank or recvbuf.tolist() == blocks.tolist()

    await run(main, "relayed")


async def outcomes(call, algorithms="direct"):
    async def main(comm):
        try:
            await call(comm)
        except MPI.MismatchError as error:
            return error

    return await run(main, algorithms)


@each_algorithm
async def test_blocks_whose_places_are_unclear_are_a_mismatch(algorithms):
    whole = fortran(block((4, 2, 3), 0))

    def allgather(comm):
        recvbuf = np.zeros(24) if comm.rank == 2 else np.zeros_like(whole)
        return comm.Allgather(fortran(whole[comm.rank]), recvbuf)

    def gather(comm):
        own = fortran(whole[comm.rank])
        return comm.Gather([own, MPI.DOUBLE] if comm.rank == 3 else own, np.zeros_like(whole))

    def scatter(comm):
        return comm.Scatter(whole, np.zeros(6) if comm.rank == 3 else np.zeros((2, 3)))

    assert all(await outcomes(allgather, algorithms))
    assert "differ in shape" in str((await outcomes(gather, algorithms))[0])
    assert "differ in shape" in str((await outcomes(scatter, algorithms))[3])


@pytest.mark.parametrize("odd_one", [0, 3])
@pytest.mark.parametrize("name", ["Allreduce", "Reduce", "Scan", "Reduce_scatter_block"])
async def test_a_reduction_of_bare_and_typed_fortran_arrays_is_a_mismatch(name, odd_one):
    def call(comm):
        data = fortran(block((4, 3), 0))
        recvbuf = np.zeros(3) if "scatter" in name else np.zeros_like(data)
        specs = [[each, MPI.DOUBLE] if comm.rank == odd_one else each for each in (data, recvbuf)]
        return getattr(comm, name)(*specs)

    errors = await outcomes(call)
    assert "different orders" in str(errors[0 if name == "Reduce" else 3])
    assert all(errors) or name in ("Reduce", "Scan")


async def test_a_reduction_of_fortran_arrays_that_all_have_a_datatype_keeps_indices():
    async def main(comm):
        data = fortran(block((4, 3), 0))
        await comm.Allreduce([data, MPI.DOUBLE], [total := np.zeros_like(data), MPI.DOUBLE])
        assert np.array_equal(total, 4 * data)

    await run(main)
