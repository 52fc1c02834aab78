"""Assembles the stiffness matrix and the load vector of -Δu = 1 on a mesh of triangles.

Each rank has some of the triangles. It gathers their corners, works out a 3 x 3 matrix for each,
and adds those into a matrix that lies on a two-dimensional grid of ranks. The nodes are numbered
row by row, so that matrix is stored as a band: entry (i, j) is at [i, j - i + REACH].

Run it with: aiompirun -n 4 examples/finite_elements.py
"""

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI
from aiompi.darray import Block, Cyclic, DistArray, Whole

SIDE = 24
NODES = SIDE * SIDE
REACH = SIDE + 1

Floats = NDArray[np.float64]


def make_mesh() -> tuple[Floats, NDArray[np.int64]]:
    """The points of a bent lattice, and its triangles in no order."""
    rng = np.random.default_rng(0)
    lattice = np.indices((SIDE, SIDE)).reshape(2, NODES).T
    points = (lattice + rng.uniform(-0.2, 0.2, (NODES, 2))) / (SIDE - 1)
    squares = np.arange(NODES).reshape(SIDE, SIDE)[:-1, :-1].reshape(-1, 1, 1)
    halves = np.array([[0, SIDE, SIDE + 1], [0, SIDE + 1, 1]])
    return points, rng.permutation((squares + halves).reshape(-1, 3))


def element_terms(corners: Floats) -> tuple[Floats, Floats]:
    """For triangles as (triangle, corner, xy): their matrices, and the load at each corner."""
    edges = np.roll(corners, 1, axis=1) - np.roll(corners, -1, axis=1)
    areas = np.abs(edges[:, 0, 0] * edges[:, 1, 1] - edges[:, 0, 1] * edges[:, 1, 0]) / 2
    return edges @ edges.transpose(0, 2, 1) / (4 * areas[:, None, None]), areas[:, None] / 3


def serial_system() -> tuple[Floats, Floats]:
    points, triangles = make_mesh()
    band, load = np.zeros((NODES, 2 * REACH + 1)), np.zeros(NODES)
    for nodes, matrix, share in zip(triangles, *element_terms(points[triangles]), strict=True):
        load[nodes] += share
        for node, row in zip(nodes, matrix, strict=True):
            band[node, nodes - node + REACH] += row
    return band, load


async def main(comm: MPI.Intracomm) -> None:
    mesh = make_mesh() if comm.rank == 0 else (None, None)
    points = await DistArray.distribute(comm, mesh[0], [Block(), Whole()])
    triangles = (await DistArray.distribute(comm, mesh[1], [Block(), Whole()])).local
    stiffness = await DistArray.zeros(comm, (NODES, 2 * REACH + 1), [Block(), Cyclic(4)])
    load = await DistArray.zeros(comm, NODES, [Block()])

    matrices, shares = element_terms(await points.gather(np.s_[triangles, :]))
    rows, columns = triangles[:, :, None], triangles[:, None, :]
    await stiffness.scatter((rows, columns - rows + REACH), matrices, MPI.SUM)
    await load.scatter(triangles, shares, MPI.SUM)

    system = await stiffness.collect(root=0), await load.collect(root=0)
    if comm.rank == 0:
        print(f"Ranks: {comm.size}. Grid: {stiffness.grid}. Nodes: {NODES}.")
        if not all(map(np.allclose, system, serial_system())):
            raise SystemExit("WRONG: the system differs from serial numpy's")
        print(f"The mesh has an area of {system[1].sum():.4f}, and the system matches serial numpy")


if __name__ == "__main__":
    MPI.run(main)
