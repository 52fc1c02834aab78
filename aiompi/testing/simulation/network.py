"""Which host each simulated rank is on, and how long its frames take."""

from collections.abc import Sequence
from random import Random

from aiompi.testing.simulation.scheduler import Scheduler
from aiompi.testing.simulation.transport import (
    ACCEPT,
    CONNECT,
    END,
    MemoryConnection,
    MemoryNetwork,
    Packet,
)
from aiompi.transports.table import Host

LOCAL_LATENCY, REMOTE_LATENCY = 1e-6, 20e-6
"""The typical latency in seconds within a host, and between two hosts."""
BYTES_PER_DELAY = 16384
SLOW_FRACTION, SLOW_FACTOR = 0.02, 30
"""The fraction of frames that are slow, and by what factor."""


def place(size: int, count: int | None, random: Random) -> tuple[int, ...]:
    """A host for each rank: in blocks, round-robin or uneven, on ``count`` hosts if given."""
    if count is None:
        count = random.choice([1, 2, 3, 4, round(size**0.5), random.randint(1, size), size])
    count = min(count, size)
    style = random.choice(["blocks", "round-robin", "uneven", "scattered"])
    if style == "blocks":
        return tuple(rank * count // size for rank in range(size))
    if style == "round-robin":
        return tuple(rank % count for rank in range(size))
    hosts = sorted([*range(count), *random.choices(range(count), k=size - count)])
    if style == "scattered":
        random.shuffle(hosts)
    return renumber(hosts)


def renumber(hosts: Sequence[int]) -> tuple[int, ...]:
    """The same placement, with hosts numbered from 0 in the order of their first ranks."""
    numbers: dict[int, int] = {}
    return tuple(numbers.setdefault(host, len(numbers)) for host in hosts)


class SeededNetwork(MemoryNetwork):
    """Each direction of a vc has its own typical delay, around which its frames vary."""

    def __init__(self, scheduler: Scheduler, hosts: Sequence[int]) -> None:
        super().__init__()
        self.scheduler = scheduler
        self.hosts = hosts
        self.uniform = scheduler.random.random

    def transmit(self, vc: MemoryConnection, packet: Packet, nbytes: int) -> None:
        # END arrives together with the last frame, which saves its receiver a turn.
        when = self.scheduler.now + (0 if packet[0] == END else self.delay(vc, packet[0], nbytes))
        if when > vc.last_arrival:
            vc.last_arrival = when
        self.scheduler.at(vc.last_arrival, vc.remote.arrive, packet)

    def delay(self, vc: MemoryConnection, kind: int, nbytes: int) -> float:
        """How long a packet takes, if none is ahead of it."""
        if not vc.delay:
            here, there = vc.owner.host.identity.rank, vc.remote.host.identity.rank
            typical = LOCAL_LATENCY if self.hosts[here] == self.hosts[there] else REMOTE_LATENCY
            vc.delay = typical * (0.5 + self.uniform())
        draw = self.uniform()
        factor = SLOW_FACTOR if draw < SLOW_FRACTION else 0.25 + 1.5 * draw
        return vc.delay * (factor + nbytes / BYTES_PER_DELAY)

    def local_delay(self) -> float:
        """How long a rank takes to start, or a call in a thread to end."""
        return 5 * REMOTE_LATENCY * self.uniform()


class FixedNetwork(SeededNetwork):
    """Every frame takes the same time and nothing else takes any, so the time counts rounds."""

    def __init__(self, scheduler: Scheduler, hosts: Sequence[int], latency: float) -> None:
        super().__init__(scheduler, hosts)
        self.latency = latency

    def capacity(self, host: Host) -> float:
        return float("inf")

    def delay(self, vc: MemoryConnection, kind: int, nbytes: int) -> float:
        return 0.0 if kind in (CONNECT, ACCEPT) else self.latency

    def local_delay(self) -> float:
        return 0.0
