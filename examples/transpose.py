"""A distributed transpose: each rank holds some rows of a matrix, and gets rows of its transpose.

One ``Alltoallw`` does it all. A rank sends each peer a tile of its rows, and receives with a type
that lays each incoming row down as a column. The shares need not be equal.

Run it with: aiompirun -n 4 examples/transpose.py
"""

import sys

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Matrix = NDArray[np.float64]

ROWS, COLUMNS = 301, 200


def shares(length: int, ranks: int) -> list[range]:
    return [range(length * rank // ranks, length * (rank + 1) // ranks) for rank in range(ranks)]


async def transpose(comm: MPI.Intracomm, strip: Matrix) -> Matrix:
    """This rank's rows of the transpose, given its rows of the matrix."""
    rows, columns = shares(ROWS, comm.size), shares(COLUMNS, comm.size)
    result = np.empty((len(columns[comm.rank]), ROWS))
    tiles = [
        MPI.DOUBLE.Create_subarray(strip.shape, [len(strip), len(part)], [0, part.start]).Commit()
        for part in columns
    ]
    # With the extent of one number, each column begins just beside the one before.
    column = MPI.DOUBLE.Create_vector(len(result), 1, ROWS).Create_resized(0, result.itemsize)
    counts, offsets = [len(part) for part in rows], [part.start * result.itemsize for part in rows]
    await comm.Alltoallw([strip, tiles], [result, counts, offsets, [column.Commit()] * comm.size])
    return result


async def main(comm: MPI.Intracomm) -> None:
    matrix = np.random.default_rng(0).random((ROWS, COLUMNS))
    result = await transpose(comm, matrix[shares(ROWS, comm.size)[comm.rank]])
    expected = matrix.T[shares(COLUMNS, comm.size)[comm.rank]]
    if not await comm.allreduce(np.array_equal(result, expected), op=MPI.LAND):
        sys.exit("WRONG: the transpose differs from serial numpy.")
    if comm.rank == 0:
        print(f"Ranks: {comm.size}. The transpose of {ROWS} x {COLUMNS} matches serial numpy.")


if __name__ == "__main__":
    MPI.run(main)
