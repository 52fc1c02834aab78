"""`Rank`: one member of a job, with its engine, transports, peers and contexts.

Nothing here is global, and the clock is an argument, so many ranks can share one process.
"""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from aiompi.config import Settings
from aiompi.core.business_card import reaches, read_card, write_card
from aiompi.core.context import Context, RankMap
from aiompi.core.credits import Budget
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer, PeerTable
from aiompi.core.progress import ProgressEngine
from aiompi.core.receive import Discard
from aiompi.core.wire import NOTICE
from aiompi.counters import Counters, new_counters
from aiompi.errors import ErrorClass, MPIError
from aiompi.recovery.state import Recovery  # now: a letter may come when no file can be opened
from aiompi.serialization.codec import Codec
from aiompi.transports.descriptors import RETRY_INTERVAL, shortage
from aiompi.transports.table import (
    POLL_CONTROL,
    POLL_IN,
    POLL_OUT,
    Host,
    Link,
    PeerId,
    Transport,
)

if TYPE_CHECKING:
    from aiompi.dynamic.remote_processes import RemoteProcesses

log = logging.getLogger("aiompi")

WORLD_CONTEXT, SELF_CONTEXT = 0, 2
DRAIN_POLLS = 1000
SLICE_WAIT = 1.0
"""How long a rank that drops out waits for a peer's slice to leave its memory."""


class RankPeerTable(PeerTable):
    """Passes the peers' calls up to their rank."""

    rank: "Rank"
    stranded: set[Peer]
    """The peers that can't be dialled for want of descriptors."""

    def route(self, peer: Peer) -> None:
        self.rank.route(peer)

    def dial(self, peer: Peer) -> None:
        descriptor = peer.transport.fileno()
        if descriptor is not None and (reason := shortage(descriptor)):
            if peer not in self.stranded:
                self.stranded.add(peer)
                self.engine.call_later(RETRY_INTERVAL, partial(self._dial_again, peer, reason))
        elif peer.identity.job == self.rank.identity.job:
            peer.transport.vc_init(peer)
        else:
            peer.transport.connect_to_root(peer)

    def _dial_again(self, peer: Peer, reason: str) -> None:
        """If there are still no descriptors, fail the sends. The peer is not to blame."""
        self.stranded.remove(peer)
        peer.connect_if_needed()
        if peer in self.stranded:
            for send in peer.live_sends():
                promised = send.buffered and not self.leaving  # its caller can't try again
                if not (send.left or send.flags & NOTICE or promised):
                    peer.recall(send, MPIError(f"{send.describe()} can't connect: {reason}"))

    def peer_gone(self, peer: Peer) -> None:
        self.rank.on_peer_gone(peer)

    def on_control_message(self, peer: Any, part: bytes, more: bool) -> None:
        self.rank.recovery().on_part(peer, part, more)


class Rank(Host):
    """A process id is ``job << 32 | rank``, so that a whole job's ids are one `range`."""

    def __init__(
        self,
        identity: PeerId,
        size: int,
        settings: Settings,
        engine: ProgressEngine,
        *,
        allow_pickle: bool,
        fetch_card: Callable[[int], bytes],
        fetch_secret: Callable[[], bytes],
        find_host: Callable[[int], int] = lambda rank: 0,
    ) -> None:
        self.identity = identity
        self.size = size
        self.settings = settings
        self.engine = engine
        self.fetch_card = fetch_card
        self.fetch_secret = fetch_secret
        self.find_host = find_host
        self.codec = Codec(allow_pickle)
        self.office = self.peer_table = RankPeerTable(
            engine, settings, Budget(settings.budget, size)
        )
        self.peer_table.rank, self.peer_table.stranded = self, set()
        self.transports: dict[str, Transport] = {}
        self.counters: dict[str, list[Counters]] = {}
        self.peers: dict[int, Peer] = {}
        self.contexts: dict[int, Context] = {}
        self.retiring: list[Context] = []
        self.sweep_at = 0
        self.dropped: deque[Callable[[], None]] = deque()
        """What frees each object whose last handle is gone. Any thread may add to it."""
        self.on_any_peer_gone: dict[Callable[[], None], None] = {}
        """What is called soon after each peer's end."""
        self.dead: list[int] = []
        self.waits: dict[Operation, None] = {}
        """The pending operations that no queues or peer knows of."""
        self.death_watches: dict[Operation, None] = {}
        self.send_buffer: Any = None
        self.guests: RemoteProcesses | None = None
        self.appnum = 0
        self.cores = 0
        """This host's cores, if known: one figure for all its ranks, however they are bound."""
        self.move_to_core: Callable[[int, int], None] | None = None
        self.failure: MPIError | None = None
        self.closed = False
        self.desk: Recovery | None = None
        self.pauser: asyncio.Task[Any] | None = None
        """The task that is inside a checkpoint."""
        self.checkpoint: Any = None
        self.shut: set[str] = set()
        """The transports that a checkpoint has shut."""
        self.suspended = False
        """From then until all ranks' new cards are known."""
        first = identity.job << 32
        self.process = first | identity.rank
        self.world = Context(
            self, WORLD_CONTEXT, RankMap(self, range(first, first + size)), identity.rank
        )
        self.alone = Context(self, SELF_CONTEXT, RankMap(self, [self.process]), 0)
        engine.on_error = self._on_internal_error

    def add_transport(self, transport: Transport) -> None:
        """Start a transport, less preferred than those before it. Raises what its `init` does."""
        transport.init(self, False)
        self.transports[transport.name] = transport
        self.counters[transport.name] = new_counters(transport.copies_directly)
        self.engine.transports.append(transport)

    def shut_transports(self) -> None:
        """For a checkpoint, once every vc has come to rest."""
        self.suspended = True
        for name, transport in self.transports.items():
            self.shut.add(name)
            transport.ckpt_shutdown()

    def restart_transports(self) -> None:
        """Undo `shut_transports`. They are not polled yet. Raises what their `init` does."""
        for name, transport in self.transports.items():
            transport.init(self, True)
            self.shut.remove(name)

    def resume(self) -> None:
        """Use the restarted transports."""
        self.suspended = False
        self.engine.transports = list(self.transports.values())
        for peer in self.peers.values():
            peer.start_afresh()

    def card(self) -> bytes:
        """This rank's business card."""
        if self.shut:
            raise MPIError("this rank has no address inside checkpoint(); wait for the block's end")
        return write_card(self.peer_table.budget.window, self.transports)

    def secret(self) -> bytes:
        return self.fetch_secret()

    def secret_with(self, peer: PeerId) -> bytes:
        return (self.guests and self.guests.secret_with(peer)) or self.secret()

    def call_later(self, delay: float, callback: Callable[[], None]) -> None:
        self.engine.call_later(delay, callback)

    def peer(self, process: int) -> Peer:
        """The peer with this process id."""
        if process not in self.peers:
            self.peers[process] = Peer(self.peer_table, PeerId(process >> 32, process & 0xFFFFFFFF))
        return self.peers[process]

    def recovery(self) -> Recovery:
        """What runs this rank's revocations and agreements."""
        if self.desk is None:
            self.desk = Recovery(self)
        return self.desk

    def obstacle(self, call: str) -> MPIError | None:
        """The error for a call that would wait for the end of its own task's checkpoint."""
        if self.pauser is None or self.pauser is not asyncio.current_task(self.pauser.get_loop()):
            return None
        return MPIError(
            f"{call}: no transport is open inside checkpoint(); call it after the block"
        )

    def host_of(self, process: int) -> int:
        """A number that the processes of one host share."""
        return self.find_host(process & 0xFFFFFFFF)

    def free_dropped(self) -> None:
        """Free what the program has dropped. Not from a finalizer, which may interrupt anything."""
        while self.dropped:
            self.dropped.popleft()()

    def retire(self, context: Context) -> None:
        """Free a context. Its pending operations go on, and a later call forgets it."""
        context.freed = True
        if self.desk is not None:
            self.desk.on_free(context)
        self.retiring += [context] if context.both is None else [context, context.both]
        if len(self.retiring) < self.sweep_at:
            return
        contexts, self.retiring = self.retiring, []
        for each in contexts:
            if not each.is_idle():
                self.retiring.append(each)
                continue
            del self.contexts[each.id]
            if self.guests is not None:
                self.guests.users.pop(each, None)
            self.peer_table.queue_table.close(each.id + 1, each.rank)
            if lost := self.peer_table.queue_table.close(each.id, each.rank):
                log.warning(
                    "rank %d freed a communicator, and never received %d of its messages",
                    *(self.identity.rank, len(lost)),
                )
        self.sweep_at = 2 * len(self.retiring)

    def link(self, peer: PeerId, transport: Transport) -> Link | None:
        is_mate = peer.job == self.identity.job and 0 <= peer.rank < self.size
        if not (is_mate or (self.guests and self.guests.secret_with(peer))):
            return None
        link = self.peer(peer.job << 32 | peer.rank)
        try:
            self.route(link)
        except MPIError:
            return None
        return link if link.transport is transport and not link.ended else None

    def route(self, peer: Peer) -> None:
        """Read the peer's card and choose its transport, once. Raises `MPIError` if none serves."""
        if peer.routed:
            return
        rank = peer.identity.rank
        if self.suspended:
            raise MPIError(f"no transport reaches rank {rank} inside checkpoint()")
        if self.guests is not None and peer.identity.job != self.identity.job:
            card = self.guests.card_of(peer.identity)
        else:
            card = self.card() if peer.identity == self.identity else self.fetch_card(rank)
        window, cards = read_card(rank, card)
        if not peer.credited:
            peer.credit, peer.credited = window, True
        # Both ends must agree, so both follow the preference of the lower one.
        for name in self.transports if self.identity <= peer.identity else cards:
            transport = self.transports.get(name)
            if transport is not None and name in cards and reaches(rank, transport, cards[name]):
                peer.transport, peer.card = transport, cards[name]
                peer.counters = self.counters[name]
                peer.routed = True
                return
        raise MPIError(
            f"no transport reaches rank {rank}: it has {', '.join(cards)}, and this rank has "
            f"{', '.join(self.transports)}; allow one that both can use, such as tcp"
        )

    def on_notice(self, rank: int, left: bool) -> None:
        """Take the launcher's word that a rank of this job is gone. Call it from a poll."""
        if rank == self.identity.rank or self.closed:
            return
        peer = self.peer(self.identity.job << 32 | rank)
        if not left and peer.vc is not None:
            for _ in range(DRAIN_POLLS):  # what it sent before it died can still be received
                if peer.ended or not peer.transport.poll(POLL_IN | POLL_CONTROL):
                    break
        peer.on_notice(left)

    def on_peer_gone(self, peer: Peer) -> None:
        """Fail the receives that a peer's end leaves without hope."""
        if self.desk is not None:
            self.desk.on_peer_gone()
        for callback in self.on_any_peer_gone:
            self.engine.call_later(0, callback)
        if peer.died and peer.process not in self.dead:
            self.note_death(peer.process)
        else:
            self._fail_hopeless()

    def note_death(self, process: int) -> None:
        """Count a process as dead. What it had sent may still be arriving."""
        if process not in self.dead:
            self.dead.append(process)
            self.peer_table.anyone_gone = True
            self._fail_hopeless()
            for watch in list(self.death_watches):
                if not watch.done:
                    watch.finish(None)

    def _fail_hopeless(self) -> None:
        closing = () if self.guests is None else self.guests.closing
        for identifier, queues in list(self.peer_table.queue_table.by_context.items()):
            if (queues.posted.count or queues.probes.count) and identifier not in closing:
                for posting in queues.waiting_receives():
                    self.contexts[identifier & ~1].fail_if_unmatchable(posting)

    def pending(self) -> Iterator[Operation]:
        """The operations that callers may be waiting for."""
        found = self._larger_operations()
        for queues in self.peer_table.queue_table.by_context.values():
            found += queues.waiting_receives()
        for peer in self.peers.values():
            found += [send for send in peer.live_sends() if not send.flags & NOTICE]
            found += [each.receiver for each in peer.arriving.values() if each.receiver is not None]
        for operation in found:
            if not (operation.done or operation.parent or isinstance(operation, Discard)):
                yield operation

    def unmatched(self) -> Counter[str]:
        """The point-to-point messages that wait for a receive, by source and tag."""
        return Counter(
            f"from rank {message.source} with tag {message.tag}"
            for identifier, queues in self.peer_table.queue_table.by_context.items()
            if identifier % 2 == 0
            for message in queues.unexpected.entries()
        )

    def _larger_operations(self) -> list[Operation]:
        found = [*self.waits, *self.death_watches]
        for queues in self.peer_table.queue_table.by_context.values():
            if queues.handler is not None:
                found += queues.handler.pending()
        return found

    def stop_receiving(self, why: str) -> None:
        """Fail everything but sends, and let no peer write to this process any more."""

        def refusal(operation: Operation) -> MPIError:
            return MPIError(f"{operation.describe()} did not complete: {why}", ErrorClass.PENDING)

        self.peer_table.leaving = True
        self.peer_table.budget.starved.clear()
        self.halt_copies(
            [message.copy for peer in self.peers.values() for message in peer.arriving.values()]
        )
        for operation in self._larger_operations():
            operation.abandon(refusal(operation))
        for queues in list(self.peer_table.queue_table.by_context.values()):
            for posting in queues.waiting_receives():
                posting.abandon(refusal(posting))
        for peer in list(self.peers.values()):
            peer.lose_arriving(refusal)

    def halt_copies(self, copies: list[Any]) -> None:
        """Stop direct copies, and wait for the slices that a peer has begun. Nones are skipped."""
        deadline = time.monotonic() + SLICE_WAIT
        for copy in filter(None, copies):
            copy.pause()
            while copy.in_flight() and time.monotonic() < deadline:
                time.sleep(0)

    def close(self, why: str) -> None:
        """Fail whatever is pending and give back every resource, at once."""
        if self.closed:
            return
        self.closed = True
        self.stop_receiving(why)
        self.halt_copies([send.copy for peer in self.peers.values() for send in peer.live_sends()])
        for peer in list(self.peers.values()):
            peer.blocked = True
            peer.refuse(lambda send: MPIError(f"{send.describe()} did not complete: {why}"))
        while self.engine.jobs and self.engine.run_jobs():
            pass  # only local copies are left, and their callers wait for them
        if self.guests is not None:
            self.guests.close()
        self.engine.detach()
        self.engine.transports = []
        self.engine.chores = []
        self.engine.alarms.clear()
        for name, transport in self.transports.items():
            if name not in self.shut:
                transport.finalize()
        for peer in self.peers.values():
            peer.vc = None  # the rings go now, though a request may keep its peer alive

    def poll_thoroughly(self) -> bool:
        """One poll that also does the work of the event loop's descriptors."""
        return self.engine.poll(POLL_IN | POLL_OUT | POLL_CONTROL)

    def _on_internal_error(self, error: Exception) -> None:
        log.error("rank %d can no longer communicate", self.identity.rank, exc_info=error)
        self.failure = MPIError(
            f"this rank can no longer communicate: {error!r}", ErrorClass.INTERN
        )
        self.close(str(self.failure))
