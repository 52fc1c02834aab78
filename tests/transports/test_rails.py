"""Which NICs a rank uses, and how it divides a message. tests/cluster has them on real links."""

import ctypes
import ipaddress
import os
import resource
from collections import Counter

import pytest

from aiompi.leaf.memory import Span
from aiompi.transports import interfaces, rails, selection
from aiompi.transports.ofi import abi, discovery
from aiompi.transports.rails import Nic, Rail

from .fabrics import FABRICS, needs_libfabric
from .rig import STRIPED, frame


def nic(name, speed=25_000, node=-1, network="", named=False, address=""):
    return Nic(name, address, network, speed, node, named)


def names(nics):
    return " ".join(each.name for each in nics)


@pytest.mark.parametrize(
    ("wanted", "speeds", "used"),
    [
        ("all", {"eno1": 1000, "eno2": 1000, "ib0": 100_000, "ib1": 100_000}, "ib0 ib1"),
        ("all", {"eno1": 1000, "eno2": 1000, "ib0": 100_000}, "ib0"),
        ("all", {"eno1": 1000, "docker0": 10_000, "flannel.1": 1000}, "eno1"),
        ("all", {"eth0": 0, "eth1": 0}, "eth0"),
        ("all", {"ens5": 0, "idrac": 425}, "ens5"),
        ("all", {"ens5": 0, "ib0": 100_000}, "ib0"),
        ("eth*", {"eth0": 0, "eth1": 0, "ib0": 100_000}, "eth0 eth1"),
        ("ib0 eno1", {"eno1": 1000, "ib0": 100_000, "ib1": 100_000}, "ib0 eno1"),
        ("eno1 all", {"eno1": 1000, "ib0": 100_000, "ib1": 100_000}, "eno1"),
    ],
)
def test_cards_are_used_if_named_or_else_if_they_are_the_fastest(cards, wanted, speeds, used):
    assert cards(wanted, speeds) == used


@pytest.mark.parametrize(
    ("speeds", "lower", "used"),
    [
        ({"ens5": 0, "weave": 10_000}, {"weave": "veth1"}, "ens5"),
        ({"eno1": 1000, "eno2": 1000, "tap0": 10_000}, {"tap0": ""}, "eno1 eno2"),
        ({"eth0": 10_000, "vlan7": 10_000, "eth1": 10_000}, {"vlan7": "eth0"}, "eth0 eth1"),
        ({"eth0": 10_000, "eth0:1": 10_000}, {}, "eth0"),
        ({"vmbr0": 10_000, "eth0": 10_000}, {"vmbr0": "slow0 veth1"}, "eth0"),
        ({"eno1": 1000, "br0": 10_000}, {"br0": "fast0 veth1"}, "br0"),
        ({"eth0": 10_000, "vlan7": 20_000}, {"vlan7": "bond0", "bond0": "fast0 fast1"}, "vlan7"),
    ],
)
def test_a_virtual_interface_counts_only_for_the_hardware_under_it(cards, speeds, lower, used):
    assert cards("all", speeds, **lower) == used


@pytest.fixture
def cards(tmp_path, monkeypatch):
    """The cards of a host whose interfaces claim ``speeds``. Those in ``lower`` are virtual."""

    def cards(wanted, speeds, **lower):
        every = speeds | {"slow0": 1000, "fast0": 10_000, "fast1": 10_000, "veth1": 10_000}
        lower["veth1"] = ""
        for name in every | lower:
            inside = [f"lower_{x}" for x in lower[name].split()] if name in lower else ["device"]
            for entry in ["queues", *inside]:
                (tmp_path / "class/net" / name / entry).mkdir(parents=True)

        def ethtool(name, command, layout):
            return divmod(every[name] or 0xFFFFFFFF, 1 << 16)[::-1] if command == 1 else (b"",)

        monkeypatch.setattr(rails, "SYSFS", tmp_path)
        monkeypatch.setattr(rails, "_ethtool", ethtool)
        own = [
            interfaces.Address(x, ipaddress.ip_interface(f"10.{n}.0.1/{32 if '.' in x else 16}"))
            for n, x in enumerate(speeds)
        ]
        return names(rails.ip_nics(wanted.split(), interfaces.choose(wanted.split(), own)))

    return cards


@pytest.fixture
def place(tmp_path, monkeypatch):
    """On a host with NUMA nodes of 4 CPUs, be the given rank. Nodes 0 and 1 share a socket."""
    distances = ["10 12 32 32", "12 10 32 32", "32 32 10 12", "32 32 12 10"]
    for node, row in enumerate(distances):
        folder = tmp_path / f"devices/system/node/node{node}"
        for cpu in range(4 * node, 4 * node + 4):
            (folder / f"cpu{cpu}").mkdir(parents=True)
        (folder / "distance").write_text(row + "\n")
    monkeypatch.setattr(rails, "SYSFS", tmp_path)

    def place(local_rank, cpus):
        monkeypatch.setenv("MPI_LOCALRANKID", str(local_rank))
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(cpus))

    return place


FOUR = [nic("a", node=0), nic("b", node=0), nic("c", node=2), nic("d", node=2)]


@pytest.mark.parametrize("cpu_of", [lambda rank: rank, lambda rank: rank % 4 * 4 + rank // 4])
def test_bound_ranks_share_the_nearest_cards_evenly(place, cpu_of):
    own = Counter()
    for rank in range(16):
        place(rank, [cpu := cpu_of(rank)])
        order = rails.nearest_first(FOUR, 0)
        assert {*order[:2]} == {*(FOUR[:2] if cpu < 8 else FOUR[2:])}
        own[cpu // 4, order[0]] += 1
    assert list(own.values()) == [2] * 8


def test_unbound_ranks_take_turns_but_none_takes_a_slower_card(place):
    own = []
    for rank in range(5):
        place(rank, range(16))
        own.append(rails.nearest_first([*FOUR, nic("admin", speed=1000)], 0)[0])
    assert names(own) == "a b c d a"


def test_cards_are_paired_by_network_and_named_ones_also_through_a_router():
    ours = [nic("a", network="x"), nic("b", network="y"), nic("c", network="y")]
    theirs = [nic("d", network="y"), nic("e", network="z"), nic("f", network="x")]
    assert rails.pair(ours, theirs) == [(0, 2), (1, 0)]
    ours, theirs = ([each._replace(named=True) for each in side] for side in (ours, theirs))
    assert rails.pair(ours, theirs) == [(0, 2), (1, 0), (2, 1)]
    here = [nic("a", address="10.0.0.1")]
    assert rails.pair(here, here) == []


@pytest.mark.parametrize("slow", [1, 0.3, 0.01])
@pytest.mark.parametrize("nbytes", [300_000, 2 << 20])
def test_a_slow_rail_never_delays_a_message(slow, nbytes):
    rates = {Rail(nic("a"), nic("b")): rate for rate in (slow * 1e8, 1e8)}
    for rail, rate in rates.items():
        for _ in range(20):
            rail.measure(1 << 20, (1 << 20) / rate)
    remaining = nbytes
    while remaining:
        rail, length = rails.next_stripe(list(rates), remaining)
        rail.queued += length
        remaining -= length
    time = max(rail.queued / rate for rail, rate in rates.items())
    assert time <= min(nbytes, nbytes / (1 + slow) + 1.5 * rails.SHORTEST_STRIPE) / 1e8


def test_a_pause_of_the_peer_does_not_make_a_rail_look_slow():
    rail = Rail(nic("a"), nic("b"))
    for seconds in [0.01] * 50 + [5]:
        rail.measure(1_000_000, seconds)
    assert 0.75e8 < rail.rate < 1e8


def test_a_providers_devices_are_listed_once_with_their_speed_and_node(place, tmp_path):
    (folder := tmp_path / "bus/pci/devices/0000:3b:00.1").mkdir(parents=True)
    (folder / "numa_node").write_text("2\n")
    fabric = ctypes.create_string_buffer(b"IB-0xfe80")

    def info(name, function, state):
        bus = abi.fi_bus_attr(abi.FI_BUS_PCI, abi.fi_pci_attr(0, 0x3B, 0, function))
        link = abi.fi_link_attr(speed=200 * 10**9, state=state)
        device = abi.fid_nic(bus_attr=ctypes.pointer(bus), link_attr=ctypes.pointer(link))
        return abi.fi_info(
            domain_attr=ctypes.pointer(abi.fi_domain_attr(name=name)),
            fabric_attr=ctypes.pointer(abi.fi_fabric_attr(name=ctypes.addressof(fabric))),
            nic=ctypes.pointer(device),
        )

    infos = [info(b"mlx5_0", 0, abi.FI_LINK_DOWN), info(b"mlx5_1", 1, 2), info(b"mlx5_1-xrc", 1, 2)]
    assert discovery.list_nics(infos) == [Nic("mlx5_1", "", "IB-0xfe80", 200_000, 2, False)]


@needs_libfabric
@pytest.mark.parametrize("name", FABRICS[:1])
def test_domains_that_match_nothing_are_an_error_that_lists_them(rig):
    with pytest.raises(OSError, match=r"AIOMPI_OFI_DOMAINS=mlx9 matches none .*: .*lo\b"):
        rig.end(ofi_domains=("mlx9",))


@pytest.mark.parametrize("name", [STRIPED[0], FABRICS[0]])
def test_a_rank_with_several_cards_reaches_one_with_a_single_card(rig):
    ends = rig.end(interface=("lo",)), rig.end(interface=("lo",), rails=1)
    name = ends[0].transport.name
    assert ["rails" in end.card for end in ends] == [True, False]
    for ours, theirs in ends, ends[::-1]:
        assert selection.choose_transport({name: ours.transport}, {name: theirs.card}, True)
    links = ends[0].call(ends[1]), ends[1].to(ends[0])
    rig.until(lambda: all(link.calls for link in links))
    for link, back in links, links[::-1]:
        link.send(frame(1, 60_000))
        rig.until(lambda back=back: back.frames == [frame(1, 60_000)])


@pytest.mark.parametrize("name", STRIPED)
def test_a_long_frame_uses_every_rail_and_a_short_one_none(rig):
    there, back = rig.connect(rig.end(), rig.end())
    outgoing = there.vc.stripes.outgoing
    for nbytes, used in (60_000, False), (300_000, True):
        before = [rail.stop for rail in outgoing]
        there.send(frame(1, nbytes))
        assert [rail.stop != stop for rail, stop in zip(outgoing, before, strict=True)] == [
            used
        ] * 3
    rig.until(lambda: len(back.frames) == 2)
    assert back.frames == [frame(1, 60_000), frame(1, 300_000)]


@pytest.mark.parametrize("name", STRIPED[:1])
def test_a_stripe_that_will_not_come_ends_the_vc_after_the_frames_before_it(rig):
    there, back = rig.pair()
    there.send(frame(1, 300_000))
    for rail in there.vc.stripes.outgoing:
        rail.close()
    assert there.end.transport.announce_stripe(there.vc, Span(frame(2, 100_000)[0]), 1, 100_000)
    there.send(frame(3, 10))
    rig.until(lambda: "closed" in back.calls)
    assert back.frames == [frame(1, 300_000)]
    assert back.reason.startswith("its connection to lo")


@pytest.mark.parametrize("name", STRIPED[:1])
@pytest.mark.parametrize("outgoing", [True, False])
def test_rails_leave_most_descriptors_to_the_vcs_and_the_program(rig, monkeypatch, outgoing):
    """With 4 ranks, this limit has room for two connections on each of three cards."""
    monkeypatch.setattr(resource, "getrlimit", lambda which: (32, 32))
    busy = rig.end()
    first, _ = rig.connect(busy, rig.end())
    ends = [busy, rig.end()][:: 1 if outgoing else -1]
    there, back = ends[0].call(ends[1]), ends[1].to(ends[0])
    rig.until(lambda: there.calls and back.calls)
    there.send(frame(1, 300_000))
    rig.until(lambda: back.frames and not any(x.manager.connectors for x in listeners(there)))
    there.send(frame(2, 300_000))
    rig.until(lambda: len(back.frames) == 2)
    assert back.frames == [frame(1, 300_000), frame(2, 300_000)]
    assert not any(rail.open for rail in there.vc.stripes.outgoing)
    kept = listeners(first)
    busy.transport.vc_destroy(first.vc)
    assert [each.has_room() for each in kept] == [True] * 3


def listeners(link):
    return link.vc.stripes.listeners
