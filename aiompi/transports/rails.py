"""Multi-rail: which network cards (NICs) a rank uses, and how it divides a message among them.

A *rail* is the way between one of our NICs and one of a peer's. A *stripe* is the part of a long
message that is given to one rail. Only jobs on several hosts load this module.
"""

import contextlib
import ctypes
import fcntl
import logging
import math
import os
import socket
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from aiompi.transports import interfaces

SYSFS = Path("/sys")
LOCAL_RANKS = (
    *("MPI_LOCALRANKID", "OMPI_COMM_WORLD_LOCAL_RANK", "LOCAL_RANK"),
    *("PALS_LOCAL_RANKID", "FLUX_TASK_LOCAL_ID", "SLURM_LOCALID"),
)
"""Where launchers put a rank's number on its host. A launcher comes before its batch system."""
LOCAL_DISTANCE = 10
"""The kernel's distance from a NUMA node to itself."""
SIOCETHTOOL, ETHTOOL_GSET, ETHTOOL_GDRVINFO = 0x8946, 1, 3
ETHTOOL_SPEED, ETHTOOL_BUS = struct.Struct("12xH14xH14x"), struct.Struct("100x32s64x")
SPEED_UNKNOWN = 0xFFFFFFFF

SHORTEST_STRIPE, LONGEST_STRIPE = 64 << 10, 1 << 20
STRIPE_TIME = 1e-3
"""Within those limits, a stripe is what its rail moves in this many seconds."""
SHORTEST_TIME = 200e-6
"""If one rail moves a message faster than this, striping costs more than it gains."""
ASSUMED_SPEED = 10_000
CLOCK_ERROR = 0.01
"""The kernel counts in ticks. So much of the measured time says nothing against a rail."""
DECAY = 0.98
"""What each measurement leaves of those before it."""

log = logging.getLogger("aiompi")


class Nic(NamedTuple):
    """A network card. A business card holds it as a list."""

    name: str
    address: str
    """Its IP address. A libfabric domain may have none."""
    network: str
    """What it shares with the NICs that it reaches directly: an IP network, or a fabric's name."""
    speed: int
    """In Mbit/s, or 0 if that is not known."""
    node: int
    """Its NUMA node, or -1."""
    named: bool
    """True if a setting picked it."""

    def __str__(self) -> str:
        return f"{self.name} ({self.address})" if self.address else self.name


def read_nics(entries: Any, contact: type) -> list[Nic]:
    """The NICs in a peer's business card. Raises `ValueError` or `TypeError` if it is malformed.

    Each entry ends with a ``contact``: the port or the endpoint's name.
    """
    for entry in entries:
        if [*map(type, entry)] != [str, str, str, int, int, bool, contact] or entry[3] < 0:
            raise ValueError(f"{entry!r} does not describe a network card")
    return [Nic(*entry[:-1]) for entry in entries]


def ip_nics(wanted: Sequence[str], chosen: list[interfaces.Address]) -> list[Nic]:
    """The NICs to use, of the addresses that ``AIOMPI_INTERFACE=wanted`` has ``chosen``."""
    words = [word for word in wanted if word != interfaces.EVERY_INTERFACE]
    named = [each for each in chosen if any(interfaces.matches(word, each) for word in words)]
    addresses = named or interfaces.on_local_networks(chosen)
    ports = {name: _ports(name) for name, _ in addresses}
    # A virtual interface claims any speed, and its traffic leaves through a real one, if at all.
    skip_virtual = not named and any(ports.values())
    found: dict[str, Nic] = {}
    taken: set[str] = set()
    for name, value in addresses:
        own = ports[name] or [name.partition(":")[0]]
        is_repeated = name in found if named else taken.issuperset(own)
        if is_repeated or (skip_virtual and not ports[name]):
            continue
        taken.update(own)
        # A bridge claims the speed of its fastest member, which may be a container's.
        speed = min(_speed(name), sum(map(_speed, own)))
        (bus,) = _ethtool(own[0], ETHTOOL_GDRVINFO, ETHTOOL_BUS)
        node = numa_node(os.fsdecode(bus.partition(b"\0")[0]))
        found[name] = Nic(name, str(value.ip), str(value.network), speed, node, bool(named))
    return select(list(found.values()))


def _ports(interface: str) -> list[str]:
    """The hardware that an interface is, or that lies under a bond, bridge, VLAN or alias."""
    name = interface.partition(":")[0]
    folder = SYSFS / "class/net" / name
    if (folder / "device").exists() or not folder.exists():  # sysfs may be another namespace's
        return [name]
    lower = sorted(path.name.removeprefix("lower_") for path in folder.glob("lower_*"))
    return [port for each in lower for port in _ports(each)]


def _speed(interface: str) -> int:
    low, high = _ethtool(interface, ETHTOOL_GSET, ETHTOOL_SPEED)
    return int(high << 16 | low) % SPEED_UNKNOWN


def _ethtool(interface: str, command: int, layout: struct.Struct) -> tuple[Any, ...]:
    """The driver's answer, or zeros. ``/sys/class/net`` may be another network namespace's."""
    answer = ctypes.create_string_buffer(struct.pack("I", command), layout.size)
    request = struct.pack("16sP16x", os.fsencode(interface), ctypes.addressof(answer))
    with contextlib.suppress(OSError), socket.socket() as sock:
        fcntl.ioctl(sock, SIOCETHTOOL, request)
    return layout.unpack(answer.raw)


def numa_node(pci_address: str) -> int:
    """The NUMA node of a device such as ``0000:3b:00.0``, or -1."""
    try:
        return int((SYSFS / "bus/pci/devices" / pci_address / "numa_node").read_text())
    except (OSError, ValueError):
        return -1


def select(nics: list[Nic]) -> list[Nic]:
    """Those that are named, or else the fastest. A management link is slower than the others."""
    if named := [nic for nic in nics if nic.named]:
        return named
    fastest = max((nic.speed for nic in nics), default=0)
    if nics and not nics[0].speed and fastest < ASSUMED_SPEED:
        return nics[:1]  # such as a cloud's card, which is faster than it can say
    return [nic for nic in nics if nic.speed == fastest]


def nearest_first(nics: list[Nic], rank: int) -> list[Nic]:
    """``nics`` in this rank's order. The first is its own NIC, which its short messages use.

    The ranks of a host take turns among the nearest of those that are as fast as the first.
    """
    if len(nics) < 2:
        return nics
    distances = _distances(os.sched_getaffinity(0))

    def cost(nic: Nic) -> tuple[bool, int]:
        return nic.speed != nics[0].speed, distances.get(nic.node, LOCAL_DISTANCE)

    ordered = sorted(nics, key=cost)
    count = sum(cost(nic) == cost(ordered[0]) for nic in nics)
    texts = (os.environ.get(name, "") for name in LOCAL_RANKS)
    turn = next((int(text) for text in texts if text.isdecimal()), rank)
    if len(set(distances.values())) > 1:
        # The rank is bound. Its node's ranks are consecutive, or were dealt out node by node.
        turn += turn // math.lcm(count, len(distances))
    turn %= count
    return ordered[turn:count] + ordered[:turn] + ordered[count:]


def _distances(cpus: set[int]) -> dict[int, int]:
    """The distance of each NUMA node from the nearest of ``cpus``."""
    paths = (SYSFS / "devices/system/node").glob("node[0-9]*")
    folders = dict(sorted((int(path.name.removeprefix("node")), path) for path in paths))
    rows = [
        map(int, (folder / "distance").read_text().split())
        for folder in folders.values()
        if any(os.path.lexists(folder / f"cpu{cpu}") for cpu in cpus)
    ]
    return dict(zip(folders, map(min, zip(*rows, strict=False)), strict=False))


def pair(ours: Sequence[Nic], theirs: Sequence[Nic]) -> list[tuple[int, int]]:
    """The rails to another host, as indexes into the two lists. No NIC is in two of them.

    NICs on the same network are paired first. Named ones that are left may have a router between
    them, and are paired in order.
    """
    if {nic.address for nic in ours if nic.address} & {nic.address for nic in theirs}:
        return []  # the peer is on this host
    pairs: dict[int, int] = {}
    for fits in (lambda a, b: a.network == b.network, _may_be_routed):
        for here, nic in enumerate(ours):
            for there, other in enumerate(theirs):
                if here not in pairs and there not in pairs.values() and fits(nic, other):
                    pairs[here] = there
    return sorted(pairs.items())


def _may_be_routed(ours: Nic, theirs: Nic) -> bool:
    return ours.named and theirs.named and (":" in ours.address) == (":" in theirs.address)


class Rail:
    """The speed and the load of one rail, in one direction."""

    def __init__(self, ours: Nic, theirs: Nic) -> None:
        self.ours, self.theirs = ours, theirs
        self.queued = 0
        """The bytes that it has been given, and that have not arrived."""
        self.rate = self._nominal = 125_000.0 * (min(ours.speed, theirs.speed) or ASSUMED_SPEED)
        """In bytes a second."""
        self._nbytes = self._seconds = 0.0

    def __str__(self) -> str:
        return f"the link between {self.ours} and the peer's {self.theirs}"

    def measure(self, nbytes: int, seconds: float) -> None:
        """It has been busy for ``seconds`` more. Without news, it tends to its nominal speed."""
        # One long wait says little: either process may have been computing.
        most = max(2 * CLOCK_ERROR, self._seconds / 4)
        weight = most / max(most, seconds)
        self._nbytes = DECAY * self._nbytes + weight * nbytes
        self._seconds = DECAY * self._seconds + weight * seconds
        moved = self._nbytes + SHORTEST_STRIPE
        self.rate = moved / max(self._seconds - CLOCK_ERROR, moved / self._nominal)

    def report_unused(self, reason: str, has_worked: bool) -> None:
        """Log that messages do without it. A NIC that nobody named need not lead anywhere."""
        level = logging.WARNING if has_worked or self.ours.named else logging.INFO
        if (level, self.ours) not in _reported:
            _reported.add((level, self.ours))
            log.log(level, "long messages no longer use %s: %s", self, reason)


_reported: set[tuple[int, Nic]] = set()
R = TypeVar("R", bound=Rail)


def next_stripe(rails: Sequence[R], remaining: int) -> tuple[R, int]:
    """The rail and the length of the next stripe of the ``remaining`` bytes.

    It is the one that would arrive first, so a slow rail gets only what does not delay the message.
    """
    # When all would be done, if they ended together.
    end = (remaining + sum(rail.queued for rail in rails)) / sum(rail.rate for rail in rails)

    def length(rail: R) -> int:
        share = min(end * rail.rate - rail.queued, STRIPE_TIME * rail.rate, LONGEST_STRIPE)
        nbytes = max(SHORTEST_STRIPE, round(share))
        return nbytes if remaining - nbytes >= SHORTEST_STRIPE // 2 else remaining

    best = min(rails, key=lambda rail: (rail.queued + length(rail)) / rail.rate)
    return best, length(best)
