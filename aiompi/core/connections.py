"""`Connections`: a rank's transports and peers. It is the `Host` that the transports serve.

A process id is ``job << 32 | rank``, so the ids of a whole job are one `range`. The rule that
picks a transport for a peer is in `aiompi.transports.selection`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from aiompi._util.sockets import SHORTAGE_RETRY_DELAY, descriptor_shortage
from aiompi.config import Settings
from aiompi.core.business_card import MALFORMED, malformed, read_card, write_card
from aiompi.core.credits import Budget
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer, PeerTable
from aiompi.core.progress import ProgressEngine
from aiompi.core.wire import NOTICE
from aiompi.counters import Counters, new_counters
from aiompi.errors import MPIError
from aiompi.transports.selection import choose_transport
from aiompi.transports.table import Host, Link, PeerId, Transport


class OtherJobs(Protocol):
    """What a rank has been told about the processes of other jobs."""

    def card_of(self, peer: PeerId) -> bytes:
        """The business card of ``peer``. Raises `MPIError` if it is unknown."""

    def secret_with(self, peer: PeerId) -> bytes | None:
        """The secret that this rank shares with ``peer``, or None if it is unknown."""

    def disconnect_unused(self) -> bool:
        """Forget the processes that nothing needs. True if no other job can connect after that."""


class KnownFailures:
    """The processes that have died, and the code that wants to know when a peer is gone."""

    def __init__(self, on_death: Callable[[], None]) -> None:
        self._on_death = on_death
        self.dead: list[int] = []
        """Process ids, in the order in which this rank learned of their deaths."""
        self.waits: dict[Operation, None] = {}
        """The operations that complete at the next death."""
        self.callbacks: dict[Callable[[], None], None] = {}
        """Each is called soon after any peer has left or died."""

    def add(self, process: int) -> None:
        """Record a death. Messages that the process sent before may still arrive."""
        if process not in self.dead:
            self.dead.append(process)
            self._on_death()
            for wait in list(self.waits):
                if not wait.done:
                    wait.finish(None)


class RankPeerTable(PeerTable):
    """Connects to peers, and passes their events to the callbacks that the rank has set."""

    connections: "Connections"
    gone_callback: Callable[[Peer], None]
    control_callback: Callable[[Peer, bytes, bool], None]

    def route(self, peer: Peer) -> None:
        self.connections.route(peer)

    def open_vc(self, peer: Peer) -> None:
        self.connections.connect(peer)

    def peer_gone(self, peer: Peer) -> None:
        self.gone_callback(peer)

    def on_control_message(self, peer: Any, part: bytes, more: bool) -> None:
        self.control_callback(peer, part, more)


class Connections(Host):
    """A rank's transports and peers. ``fetch_card`` looks up a business card by rank number."""

    def __init__(
        self,
        identity: PeerId,
        size: int,
        settings: Settings,
        engine: ProgressEngine,
        fetch_card: Callable[[int], bytes],
        fetch_secret: Callable[[], bytes],
    ) -> None:
        self.identity = identity
        self.size = size
        self.settings = settings
        self.engine = engine
        self.fetch_card = fetch_card
        self.fetch_secret = fetch_secret
        self.other_jobs: OtherJobs | None = None
        self.transports: dict[str, Transport] = {}
        """By name, the most preferred first."""
        self.counters: dict[str, list[Counters]] = {}
        self.peer_table = RankPeerTable(engine, settings, Budget(settings.budget, size))
        self.peer_table.connections = self
        self.peers: dict[int, Peer] = {}
        """By process id. A peer is added when it is first named."""
        self.on_new_peer: Callable[[Peer], None] | None = None
        self.postponed: set[Peer] = set()
        """The peers to which this rank can't connect yet, because it is out of descriptors."""
        self._shut_down: set[str] = set()
        """The transports that a checkpoint has shut down."""
        self._suspended = False
        """True from `suspend` to `resume`."""

    def add_transport(self, transport: Transport) -> None:
        """Start a transport, less preferred than those before it. Raises what its `init` does."""
        transport.init(self, False)
        self.transports[transport.name] = transport
        self.counters[transport.name] = new_counters(transport.copies_directly)
        self.engine.transports.append(transport)

    def card(self) -> bytes:
        """This rank's business card."""
        if self._shut_down:
            raise MPIError("this rank has no address inside checkpoint(); wait for the block's end")
        return write_card(self.peer_table.budget.window, self.transports)

    def secret(self) -> bytes:
        return self.fetch_secret()

    def secret_with(self, peer: PeerId) -> bytes:
        return (self.other_jobs and self.other_jobs.secret_with(peer)) or self.secret()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.engine.call_later(delay, callback)

    def peer(self, process: int, watch: bool = True) -> Peer:
        """The peer with this process id. With ``watch``, a new one is passed to ``on_new_peer``."""
        if process not in self.peers:
            identity = PeerId(process >> 32, process & 0xFFFFFFFF)
            self.peers[process] = Peer(self.peer_table, identity)
            if watch and self.on_new_peer is not None:
                self.on_new_peer(self.peers[process])
        return self.peers[process]

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        in_this_job = peer.job == self.identity.job and 0 <= peer.rank < self.size
        if not (in_this_job or (self.other_jobs and self.other_jobs.secret_with(peer))):
            return None
        link = self.peer(peer.job << 32 | peer.rank)
        try:
            self.route(link)
        except MPIError:
            return None
        return link if link.transport is transport and not link.ended else None

    def route(self, peer: Peer) -> None:
        """Read the peer's card and choose its transport, once. Raises `MPIError` if none fits."""
        if peer.routed:
            return
        rank = peer.identity.rank
        if self._suspended:
            raise MPIError(f"no transport reaches rank {rank} inside checkpoint()")
        if self.other_jobs is not None and peer.identity.job != self.identity.job:
            card = self.other_jobs.card_of(peer.identity)
        else:
            card = self.card() if peer.identity == self.identity else self.fetch_card(rank)
        window, cards = read_card(rank, card)
        try:
            transport = choose_transport(self.transports, cards, self.identity <= peer.identity)
        except MALFORMED as error:
            raise malformed(rank, repr(error)) from None
        if transport is None:
            raise MPIError(
                f"no transport reaches rank {rank}: it has {', '.join(cards)}, and this rank has "
                f"{', '.join(self.transports)}; allow one that both can use, such as tcp"
            )
        peer.use_transport(transport, cards[transport.name], self.counters[transport.name], window)

    def connect(self, peer: Peer) -> None:
        """Start to connect to a routed peer. Without free descriptors, try again shortly."""
        descriptor = peer.transport.fileno()
        if descriptor is not None and (reason := descriptor_shortage(descriptor)):
            if peer not in self.postponed:
                self.postponed.add(peer)
                self.engine.call_later(
                    SHORTAGE_RETRY_DELAY, partial(self._connect_again, peer, reason)
                )
        elif peer.identity.job == self.identity.job:
            peer.transport.vc_init(peer)
        else:
            peer.transport.connect_to_root(peer)

    def _connect_again(self, peer: Peer, reason: str) -> None:
        """If there are still no descriptors, fail the sends. The peer does not count as dead."""
        self.postponed.remove(peer)
        peer.connect_if_needed()
        if peer in self.postponed:
            for send in peer.send_queue.active_sends():
                # The caller of a buffered send was told that it is complete, and can't repeat it.
                promised = send.buffered and not self.peer_table.leaving
                if not (send.is_envelope_sent() or send.flags & NOTICE or promised):
                    send.abort(MPIError(f"{send.describe()} can't connect: {reason}"))

    def suspend(self) -> None:
        """Shut the transports down for a checkpoint. Every connection must be paused already."""
        self._suspended = True
        for name, transport in self.transports.items():
            self._shut_down.add(name)
            transport.ckpt_shutdown()

    def restart(self) -> None:
        """Start the transports again, without polling them. Raises what their `init` does."""
        for name, transport in self.transports.items():
            transport.init(self, True)
            self._shut_down.remove(name)

    def resume(self) -> None:
        """Use the restarted transports. The new cards of all ranks must be known."""
        self._suspended = False
        self.engine.transports = list(self.transports.values())
        for peer in self.peers.values():
            peer.restart()

    def finalize(self) -> None:
        """Close the transports that are running."""
        for name, transport in self.transports.items():
            if name not in self._shut_down:
                transport.finalize()
