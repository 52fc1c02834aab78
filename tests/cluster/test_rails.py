"""Two hosts that two links join. ``dead0`` is as fast as those, and leads nowhere."""

import re
import shlex

import pytest

from ..transports.fabrics import LIBRARY, RXM, WHEEL
from .conftest import lack
from .network import run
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
    async def begin_exchange(comm):
        await transfer(comm, 1_000_000)
        ours, got, peer = np.ones(10_000_000, int), np.zeros(10_000_000, int), 1 - rank
        call = asyncio.ensure_future(comm.Sendrecv(ours, peer, recvbuf=got, source=peer))
        while not got[500_000]:
            await asyncio.sleep(0.001)
        print("begun")
        return call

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
    source = """
    async def main(comm):
        await transfer(comm, 1_000_000)  # the rails open meanwhile
        await transfer(comm, 1_000_000)
    aiompi.run(main)
"""
    source = COMMON + source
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


@pytest.mark.parametrize("case", ["tls", "ofi-reads"])
def test_ranks_end_in_order_after_a_link_is_cut_in_the_middle_of_an_exchange(network, start, case):
    source = """
    async def main(comm):
        call = await begin_exchange(comm)
        try:
            await call
        except aiompi.ProcFailedError as error:
            print(error)
            await asyncio.to_thread(sys.stdin.readline)
    aiompi.run(main)
"""
    jobs = start(COMMON + source, **CASES[case], HOST_TIMEOUT=3)
    jobs[0].read_until("begun")
    network.cut("eth1")
    for job in jobs:
        assert "eth1 (10.78.0." in job.read_until("TIMEOUT)")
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


@pytest.mark.parametrize("case", ["plain", "tls"])
def test_a_link_that_loses_long_packets_gets_no_stripe(network, start, case):
    """As a switch does whose MTU is smaller than the cards'."""
    for host in "ab":
        network.ip(host, "link set eth1 mtu 9000")
    words = "qdisc replace dev eth1 root tbf rate 400mbit burst 4000 latency 20ms"
    run("tc", "-n", network.namespaces["a"], *words.split())
    source = """
    async def main(comm):
        for _ in range(3):
            await transfer(comm, 1_000_000)
        print("arrived")
        await asyncio.to_thread(sys.stdin.readline)
    aiompi.run(main)
"""
    sender, receiver = start(COMMON + source, **CASES[case] | NAMED, HOST_TIMEOUT=3)
    receiver.read_until("arrived")
    warning = sender.read_until("\n", fd=sender.stderr.fileno())
    assert re.search(r"eth1 \(10.78.0.1\).* loses long packets; check its MTU", warning)
    sender.stdin.write(b"\n")
    sender.stdin.flush()
    assert [job.finish().returncode for job in (receiver, sender)] == [0, 0]


@pytest.mark.parametrize("tls", ["off", "auto"])
def test_a_pairs_own_link_that_loses_long_packets_is_an_error_at_both_ends(network, start, tls):
    """``b`` drops the long packets that it has asked for. Its own short ones go on arriving."""
    network.ip("a", "link set eth1 mtu 9000 gso_max_segs 1")
    network.ip("b", "link set eth1 mtu 4000", "route replace 10.78.0.0/24 dev eth1 advmss 8960")
    source = """
    async def chatter(comm):
        while True:
            await comm.send(None, 0, tag=1)
            await asyncio.sleep(0.2)
    async def main(comm):
        await comm.barrier()
        try:
            await asyncio.gather(transfer(comm, 1_000_000), *([chatter(comm)] if rank else []))
        except aiompi.ProcFailedError as error:
            print(error)
    aiompi.run(main)
"""
    sender, receiver = start(COMMON + source, INTERFACE="10.78.0.0/24", TLS=tls, HOST_TIMEOUT=2)
    assert re.search(r"eth1 \(10.78.0.1\).* check the MTU", sender.read_until("\n"))
    assert "rank 0 died" in receiver.read_until("\n")
    assert [job.finish().returncode for job in (sender, receiver)] == [0, 0]


@pytest.mark.parametrize("interface", ["eth0,eth1", "10.78.0.0/24"])
def test_a_cut_link_is_named_by_the_rank_that_first_hears_its_peer_leave(network, start, interface):
    source = """
    os.environ["AIOMPI_HOST_TIMEOUT"] = "4" if rank else "2"
    async def main(comm):
        call = await begin_exchange(comm)
        try:
            await call
        except aiompi.MPIError as error:
            print(repr(error))
    aiompi.run(main)
"""
    jobs = start(COMMON + source, INTERFACE=interface)
    for job in jobs:
        job.read_until("begun")
    network.cut("eth1")
    for job in jobs:
        assert re.search(r"ProcFailedError.* eth1 \(10.78.0.* stopped answering", job.finish().out)


def test_the_loss_of_a_ranks_own_card_is_noticed_beside_another_on_its_network(network, start):
    """The peer has one card, so only the source address says that ``a`` uses its second."""
    network.ip("b", "address flush dev eth0", "address flush dev eth1", "link set dead0 down")
    network.ip(
        "b",
        "link add br0 type bridge",
        *(f"link set {link} master br0" for link in ("eth0", "eth1")),
        "address add 10.77.0.2/24 dev br0",
        "link set br0 up",
    )
    network.ip(
        "a",
        "address flush dev eth1",
        "address add 10.77.0.11/24 dev eth1 metric 1",
        "rule add from 10.77.0.11 table 1",
        "route add 10.77.0.0/24 dev eth1 table 1",
    )
    source = """
    os.environ["MPI_LOCALRANKID"] = "1"
    async def send(comm):
        await comm.ssend(0, 1)
        print("connected")
        await asyncio.to_thread(sys.stdin.readline)
        try:
            await comm.ssend(0, 1)
        except aiompi.ProcFailedError as error:
            print(error)
    async def receive(comm):
        await comm.recv()
        await asyncio.to_thread(sys.stdin.readline)
    aiompi.run(receive if rank else send)
"""
    sender, receiver = start(COMMON + source, INTERFACE="10.77.0.0/24", HOST_TIMEOUT=2)
    sender.read_until("connected")
    network.ip("a", "route replace blackhole 10.77.0.0/24 table 1")
    sender.stdin.write(b"\n")
    sender.stdin.flush()
    assert "10.77.0.2 stopped answering" in sender.read_until("TIMEOUT)")
    assert [job.finish().returncode for job in (receiver, sender)] == [0, 0]
