"""Element ``[i, j]`` arrives at ``[i, j]``, whatever either side's order, strides or byte order."""

import itertools

import numpy as np
import pytest

import aiompi as MPI

SLICED = {"AIOMPI_EAGER_LIMIT": "256", "AIOMPI_SLICE_SIZE": "1K"}
alone = pytest.mark.ranks(1, timeout=20)
pair = pytest.mark.ranks(2, transport=["shm", "tcp"], env=SLICED, timeout=30)

LAYOUTS = {
    "C": lambda shape: np.zeros(shape),
    "Fortran": lambda shape: np.zeros(shape, order="F"),
    "swapped": lambda shape: np.zeros(shape, np.dtype("d").newbyteorder()),
    "swapped Fortran": lambda shape: np.zeros(shape, np.dtype("d").newbyteorder(), order="F"),
    "strided": lambda shape: np.zeros((*shape, 2))[..., 0],
    "reversed": lambda shape: np.zeros(shape, order="F")[::-1],
    "swapped strided": lambda shape: np.zeros((*shape, 2), np.dtype("d").newbyteorder())[..., 1],
}
CASES = list(itertools.product([(5,), (2, 3), (1, 4), (7, 9, 11)], LAYOUTS, LAYOUTS))


def counting(shape, layout="C"):
    array = LAYOUTS[layout](shape)
    array[...] = np.arange(array.size).reshape(shape)
    return array


@pair
async def test_point_to_point_keeps_indices(comm):
    for shape, sent, expected in CASES:
        recvbuf = LAYOUTS[expected](shape)
        await comm.Sendrecv(counting(shape, sent), 1 - comm.rank, recvbuf=recvbuf)
        assert np.array_equal(recvbuf, counting(shape)), (shape, sent, expected)


@pair
async def test_broadcast_keeps_indices(comm):
    for shape, sent, expected in CASES:
        data = LAYOUTS[expected](shape) if comm.rank else counting(shape, sent)
        await comm.Bcast(data)
        assert np.array_equal(data, counting(shape)), (shape, sent, expected)


@pair
async def test_reduction_keeps_indices(comm):
    for shape, *layouts in CASES:
        data, total = counting(shape, layouts[comm.rank]), LAYOUTS[layouts[1 - comm.rank]](shape)
        await comm.Allreduce(data, total)
        assert np.array_equal(total, 2 * counting(shape)), (shape, layouts)
        await comm.Allreduce(MPI.IN_PLACE, data)
        assert np.array_equal(data, total), (shape, layouts)


@alone
async def test_other_shapes_are_read_in_memory_order_and_strided_views_in_index_order(comm):
    by_rows, by_columns = [0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]
    for layout, order in [("C", by_rows), ("Fortran", by_columns), ("reversed", by_rows)]:
        flat, typed = np.zeros(6), np.zeros((2, 3))
        await comm.Sendrecv(counting((2, 3), layout), 0, recvbuf=flat)
        await comm.Sendrecv([counting((2, 3), layout), MPI.DOUBLE], 0, recvbuf=typed)
        assert flat.tolist() == typed.ravel().tolist() == order
        await comm.Sendrecv(flat, 0, recvbuf=(recvbuf := LAYOUTS[layout]((2, 3))))
        assert np.array_equal(recvbuf, counting((2, 3)))


@alone
async def test_a_strided_receive_leaves_the_gaps_and_the_rest_alone(comm):
    grid = np.full((4, 3), -1.0)
    await comm.Sendrecv(np.arange(3.0), 0, recvbuf=grid[:, 1])
    assert grid.tolist() == [[-1, 0, -1], [-1, 1, -1], [-1, 2, -1], [-1, -1, -1]]
    with pytest.raises(MPI.TruncateError):
        await comm.Sendrecv(np.zeros(5), 0, recvbuf=grid[:, 0])
    assert (grid[:, 0] == -1).all()


@alone
async def test_records_keep_their_values_whatever_each_fields_byte_order(comm):
    for codes in itertools.product(["<i4,<f8", ">i4,<f8", ">i4,>f8"], repeat=2):
        recvbuf = np.zeros(2, codes[1])
        await comm.Sendrecv(np.array([(1, 2.5), (3, 4.5)], codes[0]), 0, recvbuf=recvbuf)
        assert recvbuf.tolist() == [(1, 2.5), (3, 4.5)], codes
