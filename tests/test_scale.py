"""Start-up costs a rank the same at any size, and connections open only as they are used."""

import asyncio
import json

import aiompi as MPI
from aiompi.testing import simulate
from aiompi.testing.simulation.job import Simulation


async def test_1024_simulated_ranks_fetch_cards_and_connect_only_for_their_partners(monkeypatch):
    fetched = [0] * 1024
    card = Simulation.card

    def count(run, rank):
        fetched[MPI.COMM_WORLD.rank] += 1
        return card(run, rank)

    monkeypatch.setattr(Simulation, "card", count)

    async def main(comm):
        peers, costs = comm._live().owner.connections.peers, []

        async def note_costs():
            await asyncio.sleep(10)  # virtual time: every rank has finished the step
            vcs = sum(peer.vc is not None for peer in peers.values())
            costs.append((fetched[comm.rank], vcs, len(peers)))
            await asyncio.sleep(10)

        await note_costs()
        for _ in range(2):
            await comm.sendrecv(None, (comm.rank + 1) % 1024, source=(comm.rank - 1) % 1024)
            await note_costs()
        await comm.Barrier()
        await note_costs()
        return costs

    # A barrier's partners are 1, 2, 4, ... 512 ranks away on each side, and the last two are one.
    expected = [(0, 0, 0), (2, 2, 2), (2, 2, 2), (19, 19, 19)]
    assert await simulate(main, ranks=1024, timeout=200) == [expected] * 1024


COUNTING = """
    import json, aiompi as MPI
    from aiompi.bootstrap.pmi import PmiClient

    requests, tell = [], PmiClient.tell
    def count(client, command, **fields):
        requests.append(command)
        tell(client, command, **fields)
    PmiClient.tell = count

    def descriptors():
        return len(os.listdir("/proc/self/fd"))

    async def main(comm):
        joining, before = list(requests), descriptors()
        assert await comm.sendrecv(rank, (rank + 1) % size) == (rank - 1) % size
        await comm.Barrier()
        peers = comm._live().owner.connections.peers.values()
        vcs = sum(peer.vc is not None for peer in peers)
        assert await comm.allreduce(rank) == size * (size - 1) // 2
        print(json.dumps([rank, joining, before, vcs]))
    MPI.run(main)
"""
# Importing once, before the ranks are forked, takes a tenth of the time.
PRELOADED = """
import sys, aiompi._api, aiompi.transports.shm.transport, aiompi.transports.tcp.transport
from aiompi.launch.__main__ import main
main(sys.argv[3:])
"""


def test_each_of_64_real_ranks_joins_with_the_exchanges_and_descriptors_of_2(launcher):
    reports = {}
    for size in (2, 64):
        job = launcher.run(
            "-n", size, source=COUNTING, python=("-c", PRELOADED), env={"OMP_NUM_THREADS": "1"}
        )
        assert (job.returncode, job.err) == (0, "")
        reports[size] = sorted(map(json.loads, job.lines))
    root, other = reports[2]
    assert other[1] == ["put", "barrier_in", "get"]
    assert [each[1:3] for each in reports[64]] == [root[1:3]] + [other[1:3]] * 63
    # The barrier's 11 partners, and those that have gone on to the reduction's 6.
    assert all(11 <= each[3] <= 17 for each in reports[64])
