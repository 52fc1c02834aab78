"""A spawned rank. It runs the function of this file that its first argument names."""

import asyncio
import contextlib
import gc
import os
import signal
import sys

import numpy as np

import aiompi as MPI
from aiompi._util.introspection import entry_point


@entry_point  # or the progress thread could close a socket while this collects garbage
def resources():
    """This process's descriptors and shared mappings, and what its rank keeps of other jobs."""
    gc.collect()
    rank = MPI.COMM_WORLD._live().owner
    with open("/proc/self/maps") as maps:
        rings = maps.read().count("memfd:aiompi")
    kept = (
        rank.connections.peers,
        rank.contexts,
        rank.peer_table.queue_table.by_context,
        rank.waits,
        rank.connections.other_jobs.credentials,
    )
    return len(os.listdir("/proc/self/fd")), rings, *map(len, kept), rank.peer_table.budget.free


def open_vcs():
    rank = MPI.COMM_WORLD._live().owner
    return sum(peer.vc is not None and peer.vc.open for peer in rank.connections.peers.values())


async def both_sides(inter, high):
    """What parents and children both do. Returns the merged communicator."""
    for other in range(inter.remote_size):
        got = await inter.sendrecv(np.full(50_000, inter.rank), other, source=other)
        assert (got == other).all()
    assert await inter.allgather(inter.rank) == list(range(inter.remote_size))
    merged = await inter.Merge(high)
    assert merged.rank == inter.rank + high * inter.remote_size
    total = np.empty(40_000)
    await merged.Allreduce(np.full(40_000, merged.rank + 1.0), total)
    assert (total == merged.size * (merged.size + 1) / 2).all()
    odd = await merged.Split(merged.rank % 2)
    assert await odd.allgather(merged.rank) == list(range(merged.rank % 2, merged.size, 2))
    await odd.Disconnect()
    return merged


async def work(comm, parent):
    merged = await both_sides(parent, True)
    await parent.Disconnect()
    assert MPI.Comm.Get_parent() == MPI.COMM_NULL
    await merged.Disconnect()


async def report(comm, parent, *arguments):
    facts = comm.size, comm.Get_attr(MPI.APPNUM), arguments, os.getcwd(), os.environ.get("COLOUR")
    await parent.gather(facts, root=0)
    await parent.Disconnect()


async def obey(comm, parent):
    """Rank 0 passes on what the parent orders, so that the others have no connection to it."""
    while True:
        order, rank = await comm.bcast(await parent.recv(source=0) if comm.rank == 0 else None)
        if order == "pids":
            pids = await comm.gather(os.getpid())
            if comm.rank == 0:
                await parent.send([*pids, os.getppid()], 0)
            continue
        await comm.gather(None, root=rank)
        if rank == comm.rank and order == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        if rank == comm.rank:
            return
        with contextlib.suppress(MPI.PeerLeftError):
            await parent.recv()
        return


async def hang(comm, parent):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    await parent.gather(os.getpid(), root=0)
    await asyncio.Event().wait()


async def finish_late(comm, parent, path):
    await parent.Disconnect()
    await asyncio.sleep(0.3)
    with open(path, "w") as file:
        file.write("done")


async def first_born(comm, parent):
    merged = await parent.Merge(True)
    bridge = await merged.Create_intercomm(0, merged, 0, tag=5)
    await bridge.sendrecv("from the first", 0, source=0)
    assert await bridge.recv(source=0) == "bye"


async def second_born(comm, parent):
    merged = await parent.Merge(True)
    bridge = await comm.Create_intercomm(0, merged, 0, tag=5)
    assert await bridge.sendrecv(None, 1, source=1) == "from the first"
    await bridge.send("bye", 1)


async def main(comm):
    await globals()[sys.argv[1]](comm, MPI.Comm.Get_parent(), *sys.argv[2:])


if __name__ == "__main__":
    MPI.run(main)
