"""A program that starts its own workers, and needs no launcher: ``python examples/spawn.py``.

The parent spawns this same file. The workers each integrate a part of 4 / (1 + x^2) from 0 to 1,
and the parts are reduced across the intercommunicator.
"""

import math
import sys

import numpy as np

import aiompi as MPI

WORKERS = 3
INTERVALS = 300_000


async def manage(comm: MPI.Intracomm) -> None:
    workers = await comm.Spawn(sys.executable, [__file__], maxprocs=WORKERS)
    root = MPI.ROOT if comm.rank == 0 else MPI.PROC_NULL
    await workers.bcast(INTERVALS, root=root)
    pi = await workers.reduce(None, op=MPI.SUM, root=root)
    await workers.Disconnect()
    if comm.rank == 0:
        assert math.isclose(pi, math.pi, rel_tol=1e-10)
        print(f"{WORKERS} workers found pi = {pi:.10f}")


async def work(comm: MPI.Intracomm, parent: MPI.Intercomm) -> None:
    intervals = await parent.bcast(None, root=0)
    x = (np.arange(comm.rank, intervals, comm.size) + 0.5) / intervals
    await parent.reduce(float(np.sum(4 / (1 + x * x))) / intervals, op=MPI.SUM, root=0)
    await parent.Disconnect()


async def main(comm: MPI.Intracomm) -> None:
    parent = MPI.Comm.Get_parent()
    await (work(comm, parent) if parent else manage(comm))


if __name__ == "__main__":
    MPI.run(main)
