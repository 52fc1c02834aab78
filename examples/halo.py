"""A 3-D halo exchange with subarray datatypes: diffusion in a periodic box, on a grid of ranks.

Each rank holds a brick with one layer of ghost cells around it. A subarray type describes each
face where it lies, so the program copies nothing. Every rank checks its brick against serial numpy.

Run it with: aiompirun -n 4 examples/halo.py
"""

import sys

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Box = NDArray[np.float64]

SHAPE = (24, 20, 16)
STEPS = 20
INSIDE = (slice(1, -1),) * 3


def face(brick: Box, axis: int, layer: int) -> MPI.Datatype:
    """One layer of the brick across ``axis``, without the ghosts along its edges."""
    subsizes, starts = [length - 2 for length in brick.shape], [1, 1, 1]
    subsizes[axis], starts[axis] = 1, layer % brick.shape[axis]
    return MPI.DOUBLE.Create_subarray(brick.shape, subsizes, starts).Commit()


def diffused(box: Box) -> Box:
    """Each cell averaged with its six neighbours, as if the box wrapped around."""
    total = box.copy()
    for axis in range(3):
        total += np.roll(box, 1, axis) + np.roll(box, -1, axis)
    return total / 7


async def main(comm: MPI.Intracomm) -> None:
    grid = await comm.Create_cart(MPI.Compute_dims(comm.size, 3), periods=[True] * 3)
    own = tuple(
        slice(length * place // ranks, length * (place + 1) // ranks)
        for length, place, ranks in zip(SHAPE, grid.coords, grid.dims, strict=True)
    )
    whole = np.random.default_rng(0).random(SHAPE)
    brick = np.pad(whole[own], 1)

    # Along each axis, in each direction: an outermost layer goes to the ghosts on the other side.
    routes = [
        (*grid.Shift(axis, direction), face(brick, axis, edge), face(brick, axis, ghosts))
        for axis in range(3)
        for direction, edge, ghosts in [(1, -2, 0), (-1, 1, -1)]
    ]
    for _ in range(STEPS):
        requests = []
        for tag, (source, dest, outgoing, incoming) in enumerate(routes):
            requests.append(await grid.Irecv([brick, 1, incoming], source, tag))
            requests.append(await grid.Isend([brick, 1, outgoing], dest, tag))
        await MPI.Request.Waitall(requests)
        brick[INSIDE] = diffused(brick)[INSIDE]

    for _ in range(STEPS):
        whole = diffused(whole)
    right = await grid.allreduce(np.array_equal(brick[INSIDE], whole[own]), op=MPI.LAND)
    if not right:
        sys.exit("WRONG: a brick differs from serial numpy.")
    if grid.rank == 0:
        print(f"Ranks: {comm.size}. Grid: {grid.dims}. The answer matches serial numpy exactly.")


if __name__ == "__main__":
    MPI.run(main)
