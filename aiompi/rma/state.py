"""`WindowState`: the state behind a `Win` on one rank, and the general path of its operations."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, NamedTuple

from aiompi.comm.attributes import Properties
from aiompi.core.constants import PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.rank import Rank
from aiompi.core.requests import Request
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    ProcFailedError,
)
from aiompi.leaf.memory import Span
from aiompi.leaf.window import ATOMIC, Control, fence
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.channel import with_call_name
from aiompi.rma.direct import DirectAccess
from aiompi.rma.locks import TicketLock, control_size
from aiompi.rma.memory import PAGE, FileAddress, SharedFile, map_shared_file, subspan
from aiompi.rma.origin import OriginQueue
from aiompi.rma.target import TargetHandler

# The values are MPICH's, except for the keyvals.
WIN_BASE, WIN_SIZE, WIN_DISP_UNIT, WIN_CREATE_FLAVOR, WIN_MODEL = range(20, 25)
WIN_FLAVOR = WIN_CREATE_FLAVOR
WIN_FLAVOR_CREATE, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED = range(1, 5)
WIN_SEPARATE, WIN_UNIFIED = 1, 2

RequestOrCoroutine = Request | Coroutine[Any, Any, Request]
"""The request of a started operation, or a coroutine that the caller must await to get it."""
SHARED_MEMORY_TRANSPORTS = ("shm", "sim")
"""A peer on this host that uses one of these transports can map our memory."""
STARTS_PER_POLL = 64
BACKLOG_LIMIT = 4 << 20
"""The bytes that a window's incomplete operations may hold, shared among its targets."""


class RankMemory(NamedTuple):
    """The size, displacement unit and shared file of one rank's part of a window."""

    size: int
    unit: int
    address: FileAddress | None


def header_size(ranks: int) -> int:
    """The bytes in front of the memory of an allocated window, in whole pages."""
    return -(-control_size(ranks) // PAGE) * PAGE


class WindowState(DirectAccess):
    """One window on one rank. ``started`` and ``posted`` are the ranks of an open epoch."""

    def __init__(self, context: Context, flavor: int, hints: dict[str, str]) -> None:
        super().__init__(context)
        self.flavor = flavor
        self.handler = TargetHandler(context)
        self.handler.rma_ops = self._rma_ops
        self.handler.on_departure = self._stop_direct_access
        self.handler.on_unused_by_all = self._retire
        self.properties = Properties()
        self.properties.hints = hints
        self.memory = Span()
        self.file: SharedFile | None = None
        self.rank_memory: Sequence[RankMemory] = ()
        self.mapped: dict[int, tuple[Span, Span] | None] = {}
        """By rank: its memory and its control words, or None if they cannot be mapped."""
        self.queues: list[OriginQueue] = []
        self.waits: dict[Operation, None] = {}
        self.native_elements: frozenset[str] = frozenset()
        self.native_atomics = False
        self.starts = 0
        self.locks = 0
        self.locked_all = False
        self.started: list[int] | None = None
        self.posted: list[int] | None = None

    def open(self, memory: Span | None, control: Span | None = None) -> None:
        """Begin to serve ``memory``. None means a dynamic window."""
        if control is None:
            control = Span(bytearray(control_size(self.context.size)))
        self.handler.open(memory, control)
        if memory is not None:
            self.memory = memory
            self.mapped[self.context.rank] = memory, control

    def close(self, orderly: bool) -> None:
        """Free the window on this rank.

        ``orderly`` means that all ranks are done with it. Otherwise, later requests get error
        replies.
        """
        if self.freed:
            return
        self.freed = True
        context = self.context
        if context.engine.thread:
            for rma_op in self._rma_ops():
                if not rma_op.name.startswith("Unlock"):
                    why = f"{rma_op.describe()} did not complete: the window was freed"
                    rma_op.stop(MPIError(why, ErrorClass.WIN))
            for queue in self.queues:
                if queue.lock is not None:
                    self.release_lock("Unlock", queue)
            for ticket_lock in self.handler.ticket_locks.values():
                ticket_lock.release(context.rank)
            self.handler.close(orderly)
        if self.file is not None:
            self.file.close()
        self.memory, self.file, self.mapped, self.targets = Span(), None, {}, []
        if orderly:
            self.queues = []
            Rank.of(context).contexts.free(context)
        elif context.collectives is None or context.collectives.is_idle():
            context.peer_table.queue_table.close(context.id + 1, context.rank)

    def abandon(self) -> None:
        """Make no more calls on the window, but serve it until every rank has abandoned it."""
        context = self.context
        if not self.freed:
            context.peer_table.queue_table.close(
                context.id + 1, context.rank
            )  # no Fence waits for us
            for queue in self.queues:
                if queue.lock is not None:
                    self.release_lock("Unlock", queue)
                elif queue.active or queue.unconfirmed:
                    queue.start("Free", partial(queue.flush, True))
        report = partial(self.handler.note_unused, context.rank)
        if rma_ops := self._rma_ops():
            WaitSet(rma_ops, len(rma_ops), False).watch(report)
        else:
            report()

    def _retire(self) -> None:
        if self.freed:
            Rank.of(self.context).contexts.free(self.context)
        else:
            self.close(True)

    def _rma_ops(self) -> list[Any]:
        return [*self.waits, *(rma_op for queue in self.queues for rma_op in queue.active)]

    def _stop_direct_access(self, rank: int) -> None:
        """Send requests to a rank that has freed the window, so that it replies with errors."""
        if self.targets[rank] is not None:
            self.targets[rank].memory = None

    def call(self, name: str) -> str:
        """The call and the rank, for the start of an error message."""
        return f"{name} on rank {self.context.rank}"

    def check_no_rank_died(self, name: str) -> None:
        """Raise if a member has died, since a collective could then wait for ranks that gave up."""
        if self.context.peer_table.anyone_gone and (dead := self.context.rank_map.dead_ranks()):
            raise ProcFailedError(f"{self.call(name)}: rank {', '.join(map(str, dead))} died", dead)

    def sync_error(self, name: str, why: str) -> MPIError:
        """The error for a call that the state of the epochs does not allow."""
        return MPIError(f"{self.call(name)}: {why}", ErrorClass.RMA_SYNC)

    def map(self, rank: int) -> tuple[Span, Span] | None:
        """Return a rank's memory and control words, or None if this rank cannot map them."""
        if rank not in self.mapped:
            self.mapped[rank] = None
            context, (size, _, address) = self.context, self.rank_memory[rank]
            hosts, peer = context.rank_map.hosts(), context.rank_map.peer(rank)
            if (
                address is not None
                and hosts[rank] == hosts[context.rank]
                and self.handler.is_present(rank)
                and peer.routed  # false during a checkpoint
                and peer.transport.name in SHARED_MEMORY_TRANSPORTS
            ):
                try:
                    whole = map_shared_file(address)
                except OSError:
                    return None  # such as from another container; requests still work
                start = header_size(context.size)
                self.mapped[rank] = subspan(whole, start, size), subspan(whole, 0, start)
        return self.mapped[rank]

    def queue(self, rank: int) -> OriginQueue:
        """Return the queue for a target rank, and create it on first use."""
        queue: OriginQueue | None = self.targets[rank]
        if queue is None:
            memory, dynamic = self.rank_memory[rank], self.flavor == WIN_FLAVOR_DYNAMIC
            queue = self.targets[rank] = OriginQueue(
                self.handler, rank, memory.size, memory.unit, dynamic
            )
            queue.native_atomics = self.native_atomics
            self.queues.append(queue)
            mapped = self.map(rank) if ATOMIC or rank == self.context.rank else None
            if mapped and rank not in self.handler.departed and self.handler.is_present(rank):
                Rank.of(self.context).connections.route(queue.peer)
                queue.counters = queue.peer.counters[2]
                queue.memory, queue.control = mapped[0], Control(mapped[1])
                if rank != self.context.rank:
                    self.handler.ticket_locks[rank] = TicketLock(self.handler, rank, queue.control)
                    self.handler.watch(rank)
        return queue

    def queue_of(self, name: str, role: str, rank: Any) -> OriginQueue | None:
        """Check a rank argument, and return its queue, or None for ``PROC_NULL``."""
        number = self.context.check_rank(name, role, rank, False)
        return None if number == PROC_NULL else self.queue(number)

    def start(self, name: str, rank: Any, check: Callable[[], RmaAccess]) -> RequestOrCoroutine:
        """Start an operation on the general path. ``check`` validates its arguments."""
        queue = self.queue_of(name, "target_rank", rank)
        if queue is None:
            return self._after([], self.completed_request())
        if not (queue.accessible or self.fenced):
            raise self.sync_error(
                name, f"no epoch is open on rank {queue.rank}; begin one with Lock, Fence or Start"
            )
        try:
            access = check()
            offset = access.offset(queue.rank, queue.unit, None if queue.dynamic else queue.size)
            if access.size and access.update and self.has_wrong_type(access.update, queue.rank):
                raise ArgumentTypeError(
                    f"{access.update.name} would read rank {queue.rank}'s window of "
                    f"{self.dtypes[queue.rank]} as {access.spec.datatype._label()}, which gives "
                    "wrong values; give elements of the window's type, or use a window of bytes",
                    ErrorClass.TYPE,
                )
            if self.native_elements and access.update is not None:
                self._check_native_atomics(access, offset, queue)
        except MPIError as error:
            raise with_call_name(self.call(name), error) from None
        queue.check_present(name)
        self.unfenced = self.fenced
        if not access.size:
            return self._after([], self.completed_request())
        rma_op = queue.start(name, partial(queue.move, access, offset))
        request = Request(rma_op)
        rma_op.request = weakref.ref(request)
        request._observed = True  # if the request is dropped, the next flush raises its error
        self.starts += 1
        # Otherwise operations would pile up until the epoch ends.
        if self.starts % STARTS_PER_POLL == 0:
            self.context.engine.poll_now()
        oldest = queue.add_to_backlog(rma_op, access.size, BACKLOG_LIMIT // len(self.queues))
        if oldest or self.context.engine.must_yield():
            return self._after(oldest, request)
        return request

    async def _after(self, rma_ops: list[Operation], request: Request) -> Request:
        """Return ``request`` once ``rma_ops`` are done. Cancelling this does not cancel them."""
        await self._wait_for(rma_ops)
        return request

    async def _wait_for(self, rma_ops: list[Operation]) -> None:
        if all(rma_op.done for rma_op in rma_ops):
            await self.yield_if_due()
        elif not (wait_set := WaitSet(rma_ops, len(rma_ops), False)).ready():
            await wait_set.wait()

    def _check_native_atomics(self, access: RmaAccess, offset: int, queue: OriginQueue) -> None:
        dtype, dataloop = access.spec.datatype._dtype, access.spec.dataloop
        if queue.rank == self.context.rank:
            reason = "the target is the caller itself"
        elif dtype.name not in self.native_elements:
            reason = f"the elements are {dtype.name}"
        elif not dataloop.contiguous or (offset + dataloop.low) % dtype.itemsize:
            reason = "the elements are not contiguous and aligned"
        else:
            return
        raise ArgumentValueError(
            f"the hint native_atomics promised updates of contiguous, aligned "
            f"{', '.join(sorted(self.native_elements))} on other ranks, but {reason}",
            ErrorClass.RMA_CONFLICT,
        )

    def release_lock(self, name: str, queue: OriginQueue) -> Operation:
        """Close the epoch now, and release the lock once its operations are complete."""
        requested, queue.lock, queue.accessible = bool(queue.lock), None, False
        self.locks -= 1
        return queue.start(name, partial(queue.unlock, requested))

    async def flush_one(self, name: str, rank: Any, remote: bool) -> None:
        """Flush one rank."""
        queue = self.queue_of(name, "rank", rank)
        if queue is not None and not (queue.accessible or self.fenced):
            raise self.sync_error(name, f"rank {queue.rank} is not locked")
        await self.flush_queues(name, [] if queue is None else [queue], remote)

    async def flush_queues(self, name: str, queues: list[OriginQueue], remote: bool) -> None:
        """Wait for the operations started on ``queues``, and raise their first error."""
        flushes: list[Operation] = [
            queue.start(name, partial(queue.flush, remote))
            for queue in queues
            if queue.active or (remote and queue.unconfirmed)
        ]
        await self.wait_and_raise(name, flushes, queues)

    async def wait_and_raise(
        self, name: str, rma_ops: list[Operation], queues: list[OriginQueue]
    ) -> None:
        """Wait for ``rma_ops``, never cancelling them, and raise any error of ``queues``."""
        await self._wait_for(rma_ops)
        fence()
        for error in [queue.take_error() for queue in queues]:
            if error is not None:
                raise error
        for queue in queues:
            queue.check_present(name)
