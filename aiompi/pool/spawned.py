"""The program of the workers that `Pool.spawn` starts: ``spawned CONCURRENCY PATH...``."""

import sys
from contextlib import suppress

import aiompi as MPI
from aiompi.pool.worker import Worker


async def main(comm: MPI.Intracomm, concurrency: int) -> None:
    parent = MPI.Comm.Get_parent()
    # A notebook may end without closing its pool. The caller reports a worker that died.
    with suppress(MPI.PeerLeftError, MPI.ProcFailedError):
        await Worker(parent, concurrency).serve()
        await parent.Disconnect()


if __name__ == "__main__":
    sys.path[:] = sys.argv[2:]
    MPI.run(main, int(sys.argv[1]))
