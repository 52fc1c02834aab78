"""Each pair of ranks uses the best transport that both have, a third party's included."""

import numpy as np
import pytest

import aiompi
from aiompi.transports import selection

from .rig import PLUGIN, needs_leaf

EACH_ITS_OWN = """
    import aiompi
    os.environ["AIOMPI_TRANSPORTS"] = {!r}[rank]

    async def main(comm):
        found = []
        for peer in range(size):
            try:
                assert await comm.sendrecv(rank, peer, source=peer) == peer
                found.append(comm.transport(peer))
            except aiompi.MPIError as error:
                print(error, file=sys.stderr)
                found.append("none")
        print(rank, *found)
        for peer in range(size):  # nobody leaves while another is still trying
            if found[peer] != "none":
                await comm.sendrecv(None, peer, source=peer)

    aiompi.run(main)
"""


@needs_leaf
@pytest.mark.ranks(2)
async def test_neighbours_use_shared_memory_by_default(comm):
    assert (comm.transport(comm.rank), comm.transport(1 - comm.rank)) == ("self", "shm")


@pytest.mark.ranks(2, transport="tcp,shm")
async def test_the_first_transport_named_is_preferred(comm):
    assert await comm.sendrecv(comm.rank, 1 - comm.rank) == 1 - comm.rank
    assert (comm.transport(comm.rank), comm.transport(1 - comm.rank)) == ("self", "tcp")
    assert (aiompi.stats()["tcp.p2p.sends"], aiompi.stats()["shm.p2p.sends"]) == (1, 0)


@needs_leaf
def test_ranks_with_different_lists_agree_pair_by_pair(launcher):
    job = launcher.run("-n", 3, source=EACH_ITS_OWN.format(["shm,tcp", "tcp,shm", "tcp"]))
    assert (job.returncode, job.err) == (0, "")
    assert job.lines == ["0 self shm tcp", "1 shm self tcp", "2 tcp tcp self"]


@needs_leaf
def test_a_pair_with_nothing_in_common_is_told_so_and_the_others_work(launcher):
    job = launcher.run("-n", 3, source=EACH_ITS_OWN.format(["shm", "tcp", "shm,tcp"]))
    assert job.lines == ["0 self none shm", "1 none self tcp", "2 shm tcp self"]
    assert "no transport reaches rank 1: it has self, tcp, and this rank has self, shm" in job.err
    assert job.returncode == 0


@pytest.mark.parametrize("name", [pytest.param("shm", marks=needs_leaf)])
def test_shared_memory_does_not_reach_another_host(rig):
    end = rig.end()
    assert not end.transport.reaches(end.card | {"place": "elsewhere"})


@pytest.mark.parametrize("name", [pytest.param("shm", marks=needs_leaf)])
@pytest.mark.parametrize("sizes", [(4096, 1 << 18), (1 << 18, 4096)])
def test_neighbours_may_differ_in_ring_size(rig, sizes):
    links = rig.connect(*[rig.end(ring_size=size) for size in sizes])
    taken = [link.fill()[0] for link in links]
    rig.settle()
    assert [link.frames for link in links] == taken[::-1]


def test_an_unknown_transport_is_refused_with_the_choices(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    with pytest.raises(ValueError, match=r"'pigeon'; choose from self, shm, tcp, .*unix"):
        selection.create("pigeon")


async def work_over_the_plugin(comm):
    right, left = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    received = np.empty(300_000)
    await comm.Sendrecv(np.full(300_000, float(comm.rank)), right, recvbuf=received, source=left)
    assert (received == left).all()
    return comm.transport(right), await comm.allreduce(comm.rank), aiompi.stats()["unix.p2p.bytes"]


async def test_a_job_runs_over_a_transport_from_the_entry_point(monkeypatch):
    monkeypatch.syspath_prepend(PLUGIN)
    results = await aiompi.run_ranks(
        work_over_the_plugin, 3, transport="unix", env={"PYTHONPATH": PLUGIN}
    )
    assert results == [("unix", 3, 2_400_000)] * 3


@pytest.mark.parametrize("name", ["unix"])
def test_a_plugin_may_use_the_released_name_of_the_connection_manager(rig):
    transport = rig.two_ends()[0].transport
    assert transport.switchboard is transport.connection_manager
