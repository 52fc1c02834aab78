"""Conjugate gradients solve A x = b, with the rows of A and of each vector shared among the ranks.

Only two things need other ranks: a product with A needs the whole vector, which `Allgatherv`
brings, and a dot product needs everyone's part of the sum, which `allreduce` brings. In the end
rank 0 checks the answer against numpy's direct solver.

Run it with: aiompirun -n 4 examples/conjugate_gradients.py
"""

import sys

import numpy as np
from numpy.typing import NDArray

import aiompi as MPI

Array = NDArray[np.float64]

UNKNOWNS = 200
TOLERANCE = 1e-10


def equations(rows: NDArray[np.int_]) -> tuple[Array, Array]:
    """These rows of a symmetric, positive definite A, and of b."""
    distance = abs(rows[:, None] - np.arange(UNKNOWNS))
    return 1 / (1 + distance), np.sin(rows**2)


async def dot(comm: MPI.Intracomm, left: Array, right: Array) -> float:
    return await comm.allreduce(float(left @ right))


async def solve(comm: MPI.Intracomm, a: Array, b: Array, counts: list[int]) -> tuple[Array, int]:
    """This rank's part of x, and the number of steps taken."""
    x, residual, direction = np.zeros_like(b), b.copy(), b.copy()
    whole_direction = np.empty(UNKNOWNS)
    error = await dot(comm, residual, residual)
    steps = 0
    # A reduction gives every rank the same bits, so all leave the loop at the same step.
    while error > TOLERANCE**2 and steps < UNKNOWNS:
        await comm.Allgatherv(direction, [whole_direction, counts])
        product = a @ whole_direction
        length = error / await dot(comm, direction, product)
        x += length * direction
        residual -= length * product
        previous, error = error, await dot(comm, residual, residual)
        direction = residual + error / previous * direction
        steps += 1
    return x, steps


async def main(comm: MPI.Intracomm) -> None:
    shares = np.array_split(np.arange(UNKNOWNS), comm.size)
    a, b = equations(shares[comm.rank])
    x, steps = await solve(comm, a, b, [len(share) for share in shares])
    parts = await comm.gather(x, root=0)
    if comm.rank != 0:
        return

    expected = np.linalg.solve(*equations(np.arange(UNKNOWNS)))
    difference = abs(np.concatenate(parts) - expected).max()
    if not difference < 1e-8:
        sys.exit(f"WRONG: off by up to {difference:g} from serial numpy.")
    print(f"Solved for {UNKNOWNS} unknowns in {steps} steps. Ranks: {comm.size}.")
    print(f"The answer matches serial numpy to {difference:.0e}.")


if __name__ == "__main__":
    MPI.run(main)
