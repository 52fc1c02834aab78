"""Two hosts that two links join. ``dead0`` is as fast as those, and leads nowhere."""

import re
import shlex

import pytest

from ..transports.fabrics import LIBRARY, RXM, WHEEL
from .conftest import lack
from .test_hosts import start_pair  # noqa: F401

NAMED = {"INTERFACE": "eth0,eth1"}
OFI = NAMED | {"TRANSPORTS": "ofi", "OFI_PROVIDER": RXM}
CASES = {
    "tls": {"TRANSPORTS": "tcp"},
    "plain": NAMED | {"TRANSPORTS": "tcp", "TLS": "off"},
    "ofi-reads": OFI | {"OFI_DOMAINS": "eth*,dead0"},
    "ofi-tagged": OFI | {"OFI_PROVIDER": "tcp", "LIBFABRIC": WHEEL, "OFI_REGISTRATION": "local"},
}
COMMON = """
    import aiompi, asyncio, numpy as np
    def data(count, seed=0):
        return np.random.default_rng(seed).integers(0, 1 << 62, count)
    async def transfer(comm, count):
        if rank == 0:
            await comm.Ssend(data(count), 1)
        else:
            await comm.Recv(got := np.zeros(count, int), 0)
            assert (got == data(count)).all()
        await comm.barrier()
"""
TRAFFIC = (
    COMMON
    + """
    async def main(comm):
        peer = 1 - rank
        await transfer(comm, 300_000)  # the rails open meanwhile
        counts = [300_000, 1, 8_193, 0, 16_385, 700_001, 100, 40_000, 131_072]
        got = [np.zeros(max(counts), int) for _ in counts]
        sends = [await comm.Isend(data(count, seed), peer) for seed, count in enumerate(counts)]
        await aiompi.Request.Waitall(sends + [await comm.Irecv(each, peer) for each in got])
        for seed, count in enumerate(counts):
            assert (got[seed][:count] == data(count, seed)).all() and not got[seed][count:].any()

        column = np.zeros((200_000, 2), int)
        await comm.Sendrecv(data(400_000)[::2], peer, recvbuf=column[:, 1], source=peer)
        assert (column[:, 1] == data(400_000)[::2]).all() and not column[:, 0].any()
        parts = await comm.sendrecv({"a": data(200_000), "b": "x" * 300_000}, peer, source=peer)
        assert (parts["a"] == data(200_000)).all() and parts["b"] == "x" * 300_000
        await comm.Allreduce(aiompi.IN_PLACE, total := data(300_000))
        assert (total == 2 * data(300_000)).all()

        # Each end gives up its buffer in the middle of the message, which still arrives.
        buffer = data(1_500_000) if rank == 0 else np.zeros(1_500_000, int)
        call = asyncio.ensure_future(comm.Send(buffer, 1) if rank == 0 else comm.Recv(buffer, 0))
        while rank == 1 and not buffer[200_000]:
            await asyncio.sleep(0)
        await (comm.recv(source=1, tag=1) if rank == 0 else comm.send(None, 0, tag=1))
        call.cancel()
        await asyncio.wait([call])
        if rank == 0 or call.cancelled():
            buffer[:] = -1
        if rank == 1:
            got = buffer
            if call.cancelled():
                await comm.Recv(got := np.zeros_like(buffer), 0)
                assert (buffer == -1).all()
            assert (got == data(1_500_000)).all()

        async with aiompi.checkpoint():
            pass
        await transfer(comm, 300_000)
    aiompi.run(main)
"""
)


@pytest.fixture
def start(network, start_pair):  # noqa: F811
    for host, number in ("a", 1), ("b", 2):
        network.ip(host, f"address add 10.78.0.{number}/24 dev eth1")
    for link in "eth0", "eth1":
        network.limit(link, "400mbit")

    def start(source, **settings):
        if settings.get("TRANSPORTS") == "ofi" and not (LIBRARY.exists() and WHEEL.exists()):
            lack("libfabric")
        return start_pair(source, **settings)

    return start


def assert_succeed(jobs):
    results = [(job.finish().returncode, job.err) for job in jobs]
    assert results == [(0, "")] * 2, "".join(job.err for job in jobs)


@pytest.mark.parametrize("case", CASES)
def test_long_messages_use_both_links_and_keep_their_order(network, start, case):
    assert_succeed(start(TRAFFIC, **CASES[case]))
    for sent in map(network.sent, "ab"):
        assert min(sent["eth0"], sent["eth1"]) > 1_000_000, sent  # the benchmark shows the balance


def test_a_link_of_another_speed_is_used_only_if_it_is_named(network, start):
    for host, here, there in ("a", 1, 2), ("b", 2, 1):
        network.ip(
            host,
            "link set dead0 down",
            f"link add admin0 type vxlan id 1 remote 10.77.0.{there} dstport 4789",
            f"address add 10.66.0.{here}/24 dev admin0",
            "link set admin0 up",
        )
    source = COMMON + "    aiompi.run(transfer, 1_000_000)"
    assert_succeed(start(source))
    sent = network.sent("a")
    assert sent["admin0"] < 10_000 < 1_000_000 < sent["eth1"]
    assert_succeed(start(source, INTERFACE="eth1,admin0"))
    assert network.sent("a")["admin0"] > 200_000


@pytest.mark.parametrize(
    ("transport", "size"), [("tcp", 50_000), ("ofi", 50_000), ("ofi", 100_000)]
)
def test_the_ranks_of_a_host_take_different_cards(launcher, network, start, transport, size):
    """Ranks 0 and 2 are on ``a``, so the job's ranks would choose the same card."""
    if (transport, size) == ("ofi", 50_000):  # one network: the source address picks the card
        for host, number in ("a", 1), ("b", 2):
            network.ip(
                host,
                "address flush dev eth1",
                f"address add 10.77.0.1{number}/24 dev eth1 metric 1",
                f"rule add from 10.77.0.1{number} table 1",
                "route add 10.77.0.0/24 dev eth1 table 1",
            )
    source = f"""
        import aiompi
        async def main(comm):
            buffer = bytearray({size})
            for _ in range(100 * (1 + rank // 2)):
                await (comm.Recv(buffer) if rank % 2 else comm.Ssend(buffer, rank + 1))
        aiompi.run(main)
    """
    rsh = shlex.join(map(str, [*network.on("b"), "sh", "-c", 'exec sh -c "$1"']))
    flags = [
        "--hosts",
        "localhost:2,b:2",
        "--map-by",
        "node",
        "--rsh",
        rsh,
        "--transport",
        transport,
    ]
    job = launcher.run(
        *flags, source=source, within=network.on("a"), env={"AIOMPI_INTERFACE": "eth0,eth1"}
    )
    assert (job.returncode, job.err) == (0, "")
    sent = network.sent("a")
    assert [round(sent[link] / (105 * size)) for link in ("eth0", "eth1")] == [1, 2], sent


LOSS = (
    COMMON
    + """
    async def main(comm):
        await transfer(comm, 1_000_000)
        print("striped")
        await asyncio.to_thread(sys.stdin.readline)
        try:
            await transfer(comm, 1_000_000)
        except aiompi.ProcFailedError as error:
            print(error)
            await asyncio.to_thread(sys.stdin.readline)  # or the peer may hear of the leave first
    aiompi.run(main)
"""
)


@pytest.mark.parametrize("case", ["plain", "ofi-reads"])
def test_a_link_that_loses_a_stripe_is_named_at_both_ends(network, start, case):
    jobs = start(LOSS, **CASES[case] | {"HOST_TIMEOUT": 2})
    jobs[0].read_until("striped")
    network.ip("a", "route add blackhole 10.78.0.2")
    for job in jobs:
        job.stdin.write(b"\n")
        job.stdin.flush()
    errors = [job.read_until("TIMEOUT)") for job in jobs]
    assert all(re.search(r"eth1 \(10.78.0.2\).* stopped answering", each) for each in errors), (
        errors
    )
    assert [job.finish().returncode for job in reversed(jobs)] == [0, 0]


def test_a_link_that_is_lost_between_messages_is_done_without(network, start):
    sender, receiver = start(LOSS, **NAMED, HOST_TIMEOUT=2)
    sender.read_until("striped")
    network.cut("eth1")
    warning = sender.read_until("\n", fd=sender.stderr.fileno())
    assert "long messages no longer use the link between eth1 (10.78.0.1) and" in warning
    sender.stdin.write(b"\n")
    sender.stdin.flush()
    assert (receiver.finish().returncode, receiver.out) == (0, "striped\n")
    assert (sender.finish().returncode, sender.out.strip()) == (0, "")
