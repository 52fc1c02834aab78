"""Every way of moving a buffer that the table by size compares, each in a job of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from aiompi.bench.rows import SHM, TCP
from aiompi.bench.runners import Aiompi, Peer, Runner, Setup

PING_PONG = ".point_to_point:PingPong"


class Kind(Enum):
    """What a contender is there to show."""

    OWN = auto()
    BLOCKING = auto()
    ASYNCIO = auto()
    LIMIT = auto()


@dataclass(frozen=True)
class Contender:
    """A column of the table. `workload` is named as its ranks import it."""

    name: str
    kind: Kind
    runner: Runner
    workload: str
    setup: Setup = SHM


def contenders(own: Aiompi, peers: Sequence[Peer]) -> list[Contender]:
    """Those on shared memory or a UNIX socket, and then those on TCP."""
    return [
        Contender(own.name, Kind.OWN, own, PING_PONG),
        *(Contender(peer.name, Kind.BLOCKING, peer, PING_PONG) for peer in peers),
        *(
            Contender(f"{peer.name} polled", Kind.ASYNCIO, peer, "peer_polling:PolledPingPong")
            for peer in peers
        ),
        Contender("pyzmq", Kind.ASYNCIO, own, "aiompi.bench.baselines:Zmq"),
        Contender("memcpy", Kind.LIMIT, own, "aiompi.bench.baselines:Memcpy"),
        Contender(f"{own.name} tcp", Kind.OWN, own, PING_PONG, TCP),
        Contender("bare tcp", Kind.LIMIT, own, "aiompi.bench.baselines:BareSocket"),
    ]
