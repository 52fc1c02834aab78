"""The program of the jobs that `Pool.spawn` starts: ``spawned CONCURRENCY RANKS PATH...``."""

import sys
from contextlib import suppress

import aiompi as MPI
from aiompi.pool.protocol import HELLO, MANAGER, Channel, Hello
from aiompi.pool.serve import run_until_drained
from aiompi.pool.worker import Worker


async def main(comm: MPI.Intracomm, concurrency: int, ranks: list[str]) -> None:
    if str(comm.rank) not in ranks:
        return
    parent = MPI.Comm.Get_parent()
    worker, channel = Worker(concurrency), Channel(parent, MANAGER, is_manager=False)
    channel.post((HELLO, *Hello.here(concurrency)))
    channel.flush()
    # A notebook may end without closing its pool. The caller reports a worker that died.
    with suppress(MPI.PeerLeftError, MPI.ProcFailedError):
        try:
            await run_until_drained(worker, worker.serve(channel), handle_signals=True)
        finally:
            channel.discard_unreceived()
        if not worker.draining:
            await channel.discard_until_disconnected()
            await parent.Disconnect()


if __name__ == "__main__":
    sys.path[:] = sys.argv[3:]
    MPI.run(main, int(sys.argv[1]), sys.argv[2].split(","))
