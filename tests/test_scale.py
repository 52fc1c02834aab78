"""To start, run a barrier and leave takes O(log n) work a rank. `cluster` has larger jobs."""

import asyncio
import json
from collections import Counter

import pytest

import aiompi as MPI
from aiompi._util.framing import MessageDecoder
from aiompi.core.connections import Connections
from aiompi.core.rank import Rank
from aiompi.launch.agent_channel import GREETING
from aiompi.launch.notices import ExitNotices
from aiompi.runtime.session import default_ring_size
from aiompi.testing import simulate
from aiompi.testing.simulation.job import Simulation


@pytest.mark.slow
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

    async def only_join(comm):
        return list(requests), len(os.listdir("/proc/self/fd"))

    # No rank can connect to this one before it has joined again.
    joining, before = MPI.run(only_join)

    async def main(comm):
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


@pytest.mark.slow
def test_each_of_64_real_ranks_joins_with_the_exchanges_and_descriptors_of_2(launcher):
    # The progress thread could accept a neighbour's connection before the descriptors are counted.
    reports, env = {}, {"OMP_NUM_THREADS": "1", "AIOMPI_PROGRESS": "off"}
    for size in (2, 64):
        job = launcher.run("-n", size, source=COUNTING, python=("-c", PRELOADED), env=env)
        assert (job.returncode, job.err) == (0, "")
        reports[size] = sorted(map(json.loads, job.lines))
    root, other = reports[2]
    assert other[1] == ["put", "barrier_in", "get"]
    assert [each[1:3] for each in reports[64]] == [root[1:3]] + [other[1:3]] * 63
    # The barrier's 11 partners, and those that have gone on to the reduction's 6.
    assert all(11 <= each[3] <= 17 for each in reports[64])


async def check_simulated_job(size, per_host, monkeypatch):
    """The ranks leave one after another, and half of them have a long flush."""
    counts = {name: Counter() for name in ("cards", "connects", "notices", "watched")}
    everyone = []

    def count(owner, method, name, rank_of, amount=lambda *arguments: 1):
        original = getattr(owner, method)

        def counted(*arguments):
            counts[name][rank_of(*arguments)] += amount(*arguments)
            return original(*arguments)

        monkeypatch.setattr(owner, method, counted)

    count(Simulation, "card", "cards", lambda _, owner: owner)
    count(Connections, "connect", "connects", lambda self, _: self.identity.rank)
    count(Rank, "on_rank_exit", "notices", lambda self, *_: self.identity.rank)
    count(ExitNotices, "watch", "watched", lambda _, rank, __: rank, lambda *each: len(each[2]))

    async def main(comm):
        everyone.append(comm._live().owner.connections.peers)
        await comm.Barrier()
        await asyncio.sleep(comm.rank * 0.002)
        if comm.rank % 2:
            await asyncio.sleep(1)
            await comm.recv(source=comm.rank - 1)
        else:
            await comm.issend(None, comm.rank + 1)

    hosts = [rank // per_host for rank in range(size)]
    await simulate(main, ranks=size, hosts=hosts, timeout=300)
    partners = 2 * (size.bit_length() - 1) - 1
    assert 0 < max(counts["cards"].values()) <= partners
    assert max(counts["connects"].values()) <= partners
    assert 0 < max(counts["watched"].values()) <= partners
    # Each partner may be leaving, and then leaves. All ranks hear of the first of each.
    assert 0 < max(counts["notices"].values()) <= 2 * partners + 2
    assert max(map(len, everyone)) <= partners + 1


async def test_a_simulated_rank_hears_only_of_its_partners(monkeypatch):
    await check_simulated_job(64, 1, monkeypatch)


RECORDING_RSH = """#!/bin/sh
host=$1; shift
echo "${HOST:-launcher} $host" >> logins
tee "to.$host" | HOST=$host sh -c "$*" | tee "from.$host"
"""
COUNTING_NOTICES = """
    import aiompi as MPI
    from aiompi.core.rank import Rank

    notices, on_rank_exit = [], Rank.on_rank_exit
    Rank.on_rank_exit = lambda *notice: (notices.append(notice), on_rank_exit(*notice))

    async def main(comm):
        await comm.Barrier()
        if rank:
            try:
                await comm.recv(source=rank - 1)
            except MPI.PeerLeftError:
                pass
    MPI.run(main)
    print(len(notices))
"""


def check_tree_of_agents(launcher, size, fanout):
    """One rank on each of ``size`` hosts. They leave in order. Each connection is recorded."""
    rsh = launcher.directory / "rsh"
    rsh.write_text(RECORDING_RSH)
    rsh.chmod(0o755)
    flags = ["--hosts", ",".join(f"h{n}" for n in range(size)), "--rsh", rsh, "--fanout", fanout]
    env = {"AIOMPI_INTERFACE": "lo", "AIOMPI_TRANSPORTS": "tcp", "OMP_NUM_THREADS": "1"}
    env["AIOMPI_HOST_TIMEOUT"] = "300"
    job = launcher.start(*flags, source=COUNTING_NOTICES, env=env).finish(limit=300)
    assert (job.returncode, job.err, len(job.lines)) == (0, "", size)
    partners = 2 * (size.bit_length() - 1) - 1
    assert max(map(int, job.lines)) <= 2 * partners + 2

    lines = (launcher.directory / "logins").read_text().splitlines()
    parents = {host: parent for parent, host in map(str.split, lines)}
    assert len(lines) == len(parents) == size
    assert max(Counter(parents.values()).values()) == fanout

    def ranks_behind(host):
        return 1 + sum(ranks_behind(each) for each, parent in parents.items() if parent == host)

    def messages(name, start):
        data = (launcher.directory / name).read_bytes()
        return MessageDecoder().feed(data[data.index(b"\n", data.index(start)) + 1 :])

    for host in parents:
        down, up = messages(f"to.{host}", b"{"), messages(f"from.{host}", GREETING)
        ranks = ranks_behind(host)
        # A key crosses a connection at most once, and only if a rank behind it needs them.
        keys = [key for message in down if message[0] == "keys" for key in message[2]]
        assert len(keys) == len(set(keys)) <= ranks * partners + 2
        # Only the end of the barrier is sent to each rank. Notices are made on its own host.
        data = [each[3] for each in down if each[0] == "data" and each[2] != "stdin"]
        assert data == [b"cmd=barrier_out rc=0\n"] * ranks
        assert sum(len(each[1]) for each in down if each[0] == "exits") <= 2 * size
        assert sum(each[0] == "get" for each in up) <= ranks * (partners + 2)
        assert sum(each[0] not in ("get", "ping") for each in up) <= 12 * ranks


def test_agents_start_as_a_tree_and_cache_cards(launcher):
    check_tree_of_agents(launcher, 4, 2)


def test_rings_shrink_only_on_a_host_with_many_ranks():
    sizes = [default_ring_size(ranks) >> 10 for ranks in (1, 2, 8, 16, 32, 64, 128, 1000)]
    assert sizes == [256, 256, 256, 128, 64, 32, 16, 16]
