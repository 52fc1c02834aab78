"""A heat solver that stops, and restarts from its file on any number of ranks.

The plate is a `DistArray` in blocks along both axes. A run takes some Jacobi steps, and saves the
plate as one ordinary .npy file. A run that begins after step 0 loads that file. In the end rank 0
checks the file against serial numpy, which takes all the steps without a stop.

Run it with:
    aiompirun -n 4 examples/restart.py plate.npy 0 200
    aiompirun -n 3 examples/restart.py plate.npy 200 500
"""

import asyncio
import sys

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI
from aiompi.darray import Block, DistArray

Grid = NDArray[np.float64]

SHAPE = 50, 70
LAYOUT = [Block(), Block()]


def hot_spot(rows: NDArray[np.intp], columns: NDArray[np.intp]) -> Grid:
    """The first temperatures of the cells with these indices."""
    return np.where((rows - 20) ** 2 + (columns - 30) ** 2 < 150, 100.0, 0.0)


def relax(grid: Grid) -> None:
    """One Jacobi step: each inner cell becomes the mean of its four neighbours."""
    grid[1:-1, 1:-1] = (grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]) / 4


async def solve(plate: DistArray, steps: int) -> None:
    """Take some steps. Around its block each rank has a halo, which is 0 at the plate's edge."""
    cart = await plate.comm.Create_cart(plate.grid)
    block = np.pad(plate.local, 1)
    for _ in range(steps):
        for axis, grid in enumerate([block, block.T]):
            before, after = cart.Shift(axis, 1)
            await cart.Sendrecv(grid[1], before, recvbuf=grid[-1], source=after)
            await cart.Sendrecv(grid[-2], after, recvbuf=grid[0], source=before)
        relax(block)
    plate.local = block[1:-1, 1:-1]


def matches_serial_numpy(path: str, steps: int) -> bool:
    grid = np.pad(hot_spot(*np.ogrid[: SHAPE[0], : SHAPE[1]]), 1)
    for _ in range(steps):
        relax(grid)
    return np.array_equal(np.load(path), grid[1:-1, 1:-1])


async def main(comm: MPI.Intracomm) -> None:
    path, first, last = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    if first == 0:
        plate = await DistArray.zeros(comm, SHAPE, LAYOUT)
        plate.local = hot_spot(*plate.global_indices())
    else:
        plate = await DistArray.load(comm, path, LAYOUT)
    await solve(plate, last - first)
    await plate.save(path)

    if comm.rank == 0:
        print(f"Took steps {first} to {last} on a grid of {plate.grid} ranks, and saved {path}.")
        if not await asyncio.to_thread(matches_serial_numpy, path, last):
            sys.exit(f"WRONG: the file is not what serial numpy has after {last} steps.")
        print("The file matches serial numpy exactly.")


if __name__ == "__main__":
    MPI.run(main)
