"""`Rank`: one member of a job. It holds the parts that own the rank's state, and connects them.

Nothing here is global, and the clock is an argument, so many ranks can share one process.
"""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from aiompi.config import Settings
from aiompi.core.connections import Connections, KnownFailures
from aiompi.core.context import Context, RankMap
from aiompi.core.context_table import ContextTable, RankExtension
from aiompi.core.operation import Operation
from aiompi.core.peer import Peer, PeerTable
from aiompi.core.progress import ProgressEngine
from aiompi.core.receive import Discard
from aiompi.core.wire import NOTICE
from aiompi.errors import ErrorClass, MPIError
from aiompi.serialization.codec import Codec
from aiompi.transports.table import POLL_CONTROL, POLL_IN, POLL_OUT, PeerId, stop_copies

log = logging.getLogger("aiompi")

ExtensionT = TypeVar("ExtensionT", bound=RankExtension)

WORLD_CONTEXT, SELF_CONTEXT = 0, 2
DRAIN_POLLS = 1000
"""The most polls spent on reading what a dead peer had sent."""


class RunningCheckpoint(Protocol):
    """A checkpoint that this rank has begun."""

    task: "asyncio.Task[Any] | None"
    """The task that is inside the ``checkpoint()`` block, if any."""

    async def finish(self, timeout: float | None) -> None:
        """End the block, and wait up to ``timeout`` seconds for the transports to restart."""


class NoticeSource(Protocol):
    """The launcher, as it reports ranks that are gone. `aiompi.bootstrap.Bootstrap` has details."""

    def watch(self, ranks: list[int]) -> None: ...
    def state_of(self, rank: int) -> str: ...
    def announce_leave(self) -> None: ...


def _is_caller(task: "asyncio.Task[Any]") -> bool:
    loop: Any = task.get_loop()
    if hasattr(loop, "is_private"):  # the task stands for the thread of a blocking call
        return bool(loop.thread == threading.get_ident())
    return loop is asyncio._get_running_loop() and task is asyncio.current_task(loop)


class Rank:
    """One MPI process. `aiompi.runtime.wiring` connects it to the layers above the core."""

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
        first = identity.job << 32
        self.identity = identity
        self.process = first | identity.rank
        self.size = size
        self.settings = settings
        self.engine = engine
        self.codec = Codec(allow_pickle)
        self._find_host = find_host
        self.find_appnum: Callable[[], int] = lambda: 0
        """MPI's ``APPNUM``: which of the job's commands this rank runs."""
        self.failures = KnownFailures(self._on_death)
        self.connections = Connections(identity, size, settings, engine, fetch_card, fetch_secret)
        self.peer_table: PeerTable = self.connections.peer_table
        self.extensions: dict[type, RankExtension] = {}
        self.contexts = ContextTable(identity.rank, self.peer_table, self.extensions)
        self.waits: dict[Operation, None] = {}
        """The pending operations that are in no receive queue and at no peer."""
        self.send_buffer: Any = None
        self.schedule_caches: dict[Any, Any] = {}
        """For `aiompi.collectives.schedule_cache`."""
        self.checkpoint: RunningCheckpoint | None = None
        self.failure: MPIError | None = None
        """Why this rank can no longer communicate."""
        self.closed = False
        self.notices: NoticeSource | None = None
        self.read_notices: Callable[[], None] = lambda: None
        """Passes the notices that have come to `on_rank_exit`."""
        self._naming_peer = False
        members = RankMap(self, range(first, first + size))
        self.world = Context(self, WORLD_CONTEXT, members, identity.rank)
        self.alone = Context(self, SELF_CONTEXT, RankMap(self, [self.process]), 0)
        self.connections.peer_table.gone_callback = self.on_peer_gone
        engine.on_error = self._on_internal_error

    @staticmethod
    def of(context: Context) -> "Rank":
        """The rank that owns ``context``."""
        assert isinstance(context.owner, Rank)
        return context.owner

    def extension(self, kind: type[ExtensionT]) -> ExtensionT | None:
        """This rank's extension of class ``kind``, if it has one."""
        found = self.extensions.get(kind)
        return found if isinstance(found, kind) else None

    def peer(self, process: int) -> Peer:
        """The peer with this process id."""
        return self.connections.peer(process)

    def host_of(self, process: int) -> int:
        """A number that is equal for the processes of one host."""
        return self._find_host(process & 0xFFFFFFFF)

    def add_context(self, context: Context) -> None:
        """Register a context that is being created."""
        self.contexts[context.id] = context
        if self.checkpoint is not None and self.checkpoint.task is not None:
            context.restricted = True

    def checkpoint_error(self, call: str) -> MPIError | None:
        """The error for ``call`` if the current task is inside ``checkpoint()``, else None."""
        task = None if self.checkpoint is None else self.checkpoint.task
        if task is None or not _is_caller(task):
            return None
        return MPIError(
            f"{call}: no transport is open inside checkpoint(); call it after the block"
        )

    def on_rank_exit(self, rank: int, state: str) -> None:
        """Handle the launcher's notice that ``rank`` is leaving, left or died, from a poll."""
        if rank == self.identity.rank or self.closed:
            return
        process = self.identity.job << 32 | rank
        if state == "leaving":
            peer = self.connections.peers.get(process)
            if peer is not None and peer.vc is None and peer.gone_error is None:
                peer.connect()  # it answers with CLOSE
        else:
            peer = self.connections.peer(process, watch=False)
            if state == "died" and peer.vc is not None:
                for _ in range(DRAIN_POLLS):  # what it sent before it died can still be received
                    if peer.ended or not peer.transport.poll(POLL_IN | POLL_CONTROL):
                        break
            peer.on_notice(state == "left")
        if state != "died" and self.connections.on_new_peer is None:
            self._watch_peers()

    def _watch_peers(self) -> None:
        """Ranks have begun to leave. From now on the launcher reports only those that we name."""
        self.peer_table.anyone_gone = True  # so each receive that waits names its source
        self.contexts.fail_unmatchable()
        self.connections.on_new_peer = self._watch_new_peer
        peers = [peer for peer in self.connections.peers.values() if self._needs_watch(peer)]
        if not peers or self.notices is None:
            return
        self.notices.watch([peer.identity.rank for peer in peers])
        for peer in peers:
            # Its connection was refused, so it may count as dead before that answer has come.
            if peer.ended and self.notices.state_of(peer.identity.rank) == "left":
                peer.on_notice(True)
        self.engine.call_later(0, self.read_notices)

    def _needs_watch(self, peer: Peer) -> bool:
        in_this_job = peer.identity.job == self.identity.job
        return in_this_job and peer.gone_error is None and peer.process != self.process

    def _watch_new_peer(self, peer: Peer) -> None:
        """Ask at once, so that the first call that names a rank that has left already fails."""
        if self.notices is None or self.closed or not self._needs_watch(peer):
            return
        if self.notices.state_of(peer.identity.rank) == "left":
            self._naming_peer = True
            peer.on_notice(True)
            self._naming_peer = False
        self.engine.call_later(0, self.read_notices)

    def on_peer_gone(self, peer: Peer) -> None:
        """A peer has left or died. Fail the receives that only it could have matched."""
        if self._naming_peer:
            return  # nothing waits for a new peer, and the code that named it checks it next
        for extension in self.extensions.values():
            extension.on_peer_gone()
        for callback in self.failures.callbacks:
            self.engine.call_later(0, callback)
        if peer.died and peer.process not in self.failures.dead:
            self.failures.add(peer.process)
        else:
            self.contexts.fail_unmatchable()

    def _on_death(self) -> None:
        self.peer_table.anyone_gone = True
        self.contexts.fail_unmatchable()

    def pending(self) -> Iterator[Operation]:
        """The operations that callers may be waiting for."""
        found = self._compound_operations()
        for queues in self.peer_table.queue_table.by_context.values():
            found += queues.waiting_receives()
        for peer in self.connections.peers.values():
            found += [send for send in peer.send_queue.active_sends() if not send.flags & NOTICE]
            found += [
                each.receiver
                for each in peer.rendezvous.messages.values()
                if each.receiver is not None
            ]
        for operation in found:
            if not (operation.done or operation.parent or isinstance(operation, Discard)):
                yield operation

    def _compound_operations(self) -> list[Operation]:
        """The pending operations that are not a single send or receive, such as collectives."""
        found = [*self.waits, *self.failures.waits]
        for queues in self.peer_table.queue_table.by_context.values():
            if queues.handler is not None:
                found += queues.handler.pending()
        return found

    def stop_receiving(self, why: str) -> None:
        """Fail every operation but the sends, and let no peer write to this process any more."""

        def error_for(operation: Operation) -> MPIError:
            return MPIError(f"{operation.describe()} did not complete: {why}", ErrorClass.PENDING)

        peers = self.connections.peers.values()
        self.peer_table.leaving = True
        self.peer_table.budget.starved.clear()
        stop_copies(
            [message.copy for peer in peers for message in peer.rendezvous.messages.values()]
        )
        for operation in self._compound_operations():
            operation.abandon(error_for(operation))
        for queues in list(self.peer_table.queue_table.by_context.values()):
            for receive in queues.waiting_receives():
                receive.abandon(error_for(receive))
        for peer in list(peers):
            peer.rendezvous.fail(error_for)

    def close(self, why: str) -> None:
        """Fail whatever is pending and release every resource, at once."""
        if self.closed:
            return
        self.closed = True
        self.stop_receiving(why)
        peers = self.connections.peers.values()
        stop_copies([send.copy for peer in peers for send in peer.send_queue.active_sends()])
        for peer in list(peers):
            peer.stop_sending(lambda send: MPIError(f"{send.describe()} did not complete: {why}"))
        while self.engine.jobs and self.engine.run_jobs():
            pass  # only local copies are left, and their callers wait for them
        for extension in self.extensions.values():
            extension.close()
        self.engine.detach()
        self.engine.transports = []
        self.engine.control_callbacks = []
        self.engine.alarms.clear()
        self.connections.finalize()
        for peer in peers:
            peer.vc = None  # frees the rings now, though a request may keep its peer alive

    def poll_thoroughly(self) -> bool:
        """Poll once, and also do the work that the event loop would start from a descriptor."""
        return self.engine.poll(POLL_IN | POLL_OUT | POLL_CONTROL)

    def _on_internal_error(self, error: Exception) -> None:
        log.error("rank %d can no longer communicate", self.identity.rank, exc_info=error)
        self.failure = MPIError(
            f"this rank can no longer communicate: {error!r}", ErrorClass.INTERN
        )
        self.close(str(self.failure))
