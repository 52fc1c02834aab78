"""Ordinary ways to write a collective's buffers and operands."""

import numpy as np
import pytest

import aiompi as MPI
from aiompi.testing import simulate


async def test_a_0d_array_is_every_count_or_the_stride_of_a_v_form():
    async def main(comm):
        spec = [recvbuf := np.zeros(6), np.array(2), np.array(3), MPI.DOUBLE]
        await comm.Allgatherv(np.full(2, comm.rank + 1.0), spec)
        assert recvbuf.tolist() == [1, 1, 0, 2, 2, 0]

    await simulate(main, ranks=2)


@pytest.mark.parametrize("rest", [[MPI.DOUBLE], [0, MPI.DOUBLE], [2, MPI.DATATYPE_NULL]], ids=str)
async def test_in_place_may_have_a_count_and_a_datatype(rest):
    async def main(comm):
        in_place, rank = [MPI.IN_PLACE, *rest], comm.rank
        for name, expected in [
            ("Allreduce", [2, 4]),
            ("Reduce", [1, 2] if rank else [2, 4]),
            ("Scan", [rank + 1, 2 * rank + 2]),
            ("Reduce_scatter_block", [2 * rank + 2, 2]),
            ("Allgather", [1, 2]),
            ("Allgatherv", [1, 2]),
            ("Alltoall", [rank + 1] * 2),
            ("Alltoallv", [rank + 1] * 2),
        ]:
            await getattr(comm, name)(in_place, data := np.array([1.0, 2.0]))
            assert data.tolist() == expected, name
        own, both = np.full(1, 5.0), np.ones(2)
        await comm.Gather(own if rank else tuple(in_place), both)
        await comm.Scatterv(both + 1, own if rank else in_place)
        assert (own == 6) if rank else (both.tolist() == [1, 5])

    await simulate(main, ranks=2)


@pytest.mark.parametrize("algorithm", ["ring", "bruck"])
async def test_an_empty_array_may_have_any_dtype(algorithm):
    async def main(comm):
        counts, rank = [1, 0, 2], comm.rank
        own = np.array([rank] * counts[rank])
        await comm.Allgatherv(own, [whole := np.zeros(3, "i8"), counts])
        assert whole.tolist() == [0, 2, 2]
        await comm.Gatherv(own, [whole, counts], 1)
        await comm.Scatterv([whole + 1, counts], own, 1)
        assert own.tolist() == [rank + 1] * counts[rank]
        await comm.Reduce_scatter(whole, own, counts)
        assert own.tolist() == [3 * rank] * counts[rank]
        await comm.Alltoallv([own, [len(own), 0, 0]], [whole, [0] * 3 if rank else counts])
        assert rank or whole.tolist() == [0, 6, 6]
        await comm.Allreduce(np.array([]), np.zeros(0, "i8"))

    await simulate(main, ranks=3, env={"AIOMPI_ALGORITHMS": f"allgatherv={algorithm}"})


async def test_a_datatype_from_a_dtype_needs_no_commit():
    async def main(comm):
        for dtype in "f8", "i4,f8", "(2,)i2":
            data = np.full(3, comm.rank, dtype)
            await comm.Bcast([data, MPI.Datatype.from_numpy_dtype(dtype)], 1)
            assert np.array_equal(data, np.ones(3, dtype))

    await simulate(main, ranks=2)


async def test_objects_that_are_arrays_are_combined_element_by_element():
    async def main(comm):
        values = np.array([[0, 5, 2, 0], [3, 1, 2, 0], [1, 0, 7, 0]])
        own = values[comm.rank]
        for op, expected in [
            (MPI.MAX, values.max(0)),
            (MPI.MIN, values.min(0)),
            (MPI.LAND, values.all(0)),
            (MPI.LOR, values.any(0)),
            (MPI.LXOR, np.logical_xor.reduce(values)),
        ]:
            assert np.array_equal(await comm.allreduce(own, op), expected)
        assert np.array_equal(await comm.scan(own, MPI.MAX), values[: comm.rank + 1].max(0))
        for op, best in (MPI.MAXLOC, np.argmax), (MPI.MINLOC, np.argmin):
            value, index = await comm.allreduce((own, comm.rank), op)
            assert np.array_equal(index, best(values, 0))
            assert np.array_equal(value, values[index, range(4)])
        assert (await comm.allreduce(own if comm.rank else 2, MPI.MAX)).tolist() == [3, 2, 7, 2]
        assert await comm.allreduce([comm.rank, -comm.rank], MPI.MAX) == [2, -2]

    await simulate(main, ranks=3)
