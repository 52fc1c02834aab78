"""`WindowState`: the state behind a `Win` on one rank."""

import weakref
from collections.abc import Coroutine
from functools import partial
from typing import Any

import numpy as np

from aiompi.comm.base import CommBase
from aiompi.comm.constructors import new_handle
from aiompi.core.constants import PROC_NULL
from aiompi.core.context import Context
from aiompi.core.operation import Operation, WaitSet
from aiompi.core.rank import Rank
from aiompi.core.requests import Request, request_for
from aiompi.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    ErrorClass,
    MPIError,
    ProcFailedError,
)
from aiompi.leaf import blocking, ints, objects
from aiompi.leaf.memory import Span
from aiompi.leaf.window import ATOMIC, fence
from aiompi.rma.accumulate import AccumulateOp
from aiompi.rma.arguments import RmaAccess
from aiompi.rma.memory import (
    PAGE,
    ControlBlock,
    ControlPool,
    FileAddress,
    SharedFile,
    map_shared_file,
    subspan,
)
from aiompi.rma.op_queue import RmaOp
from aiompi.rma.origin import OriginQueue
from aiompi.rma.protocol import (
    DESCRIPTOR,
    DTYPE,
    DTYPE_LENGTH,
    FILE_ID,
    FILE_SIZE,
    OFFSET,
    PROCESS,
    ROW,
    SIZE,
    UNIT,
    control_size,
)
from aiompi.rma.target import Notices, TargetHandler

# The values are MPICH's, except for the keyvals.
WIN_BASE, WIN_SIZE, WIN_DISP_UNIT, WIN_CREATE_FLAVOR, WIN_MODEL = range(20, 25)
WIN_FLAVOR = WIN_CREATE_FLAVOR
WIN_FLAVOR_CREATE, WIN_FLAVOR_ALLOCATE, WIN_FLAVOR_DYNAMIC, WIN_FLAVOR_SHARED = range(1, 5)
WIN_SEPARATE, WIN_UNIFIED = 1, 2

RequestOrCoroutine = Request | Coroutine[Any, Any, Request]
"""The request of a started operation, or a coroutine that the caller must await to get it."""
Rest = Coroutine[Any, Any, None] | None
"""What a synchronisation call must still await, if anything."""
SHARED_MEMORY_TRANSPORTS = ("shm", "sim")
"""A peer on this host that uses one of these transports can map our memory."""
STARTS_PER_POLL = 64
BACKLOG_LIMIT = 4 << 20
"""The bytes that a window's incomplete operations may hold, shared among its targets."""
LONG_ACCESS = 16 << 10
"""After an access of this many bytes, the engine must read its clock."""
NO_MEMORY = Span()


def header_size(ranks: int) -> int:
    """The bytes in front of the memory of an allocated window, in whole pages."""
    return -(-control_size(ranks) // PAGE) * PAGE


def freed_error(name: str) -> MPIError:
    """The error of a call on a null handle."""
    return ArgumentValueError(f"{name}: the window is WIN_NULL, or was freed", ErrorClass.WIN)


class WindowState:
    """One window on one rank. ``started`` and ``posted`` are the ranks of an open epoch."""

    def __init__(self, context: Context, flavor: int, hints: dict[str, str]) -> None:
        self.context = context
        self.engine = context.engine
        self.comm = new_handle(context, CommBase)
        self.flavor = flavor
        self.hints = hints
        self.name = ""
        self.errhandler: Any = None
        self.handler = TargetHandler(context)
        self.handler.rma_ops = self._rma_ops
        self.handler.on_unused_by_all = self._retire
        self.notices = Notices(self.handler)
        self.memory = NO_MEMORY
        self.file: SharedFile | None = None
        self.pooled: tuple[ControlPool, ControlBlock] | None = None
        self.rows = NO_MEMORY
        """What each rank gave in the constructor; see protocol.py."""
        self.mapped: dict[int, tuple[Span | None, Span] | None] = {}
        """By rank: its memory if that can be mapped, and its control words; or None."""
        self.targets: list[OriginQueue | None] = [None] * context.size
        self.queues: list[OriginQueue] = []
        self.ranks: dict[int, int] | None = None
        """By process id."""
        self.waits: dict[Operation, None] = {}
        self.finished: Operation = context.peer_table.completed
        self.access = RmaAccess()
        """A clear one, for the next call."""
        self.last_request: Request | None = None
        self.native_elements: list[str] | None = None
        self.native_atomics = False
        self.starts = self.syncs = self.locks = 0
        self.freed = self.fenced = self.locked_all = False
        self.unfenced = False
        """Whether an operation has been started since the last fence, in its epoch."""
        self.started: list[int] | None = None
        self.posted: list[int] | None = None

    def size_of(self, rank: int) -> int:
        """The bytes of a rank's memory."""
        return self.rows.word(rank * ROW + SIZE)

    def unit_of(self, rank: int) -> int:
        """A rank's ``disp_unit``."""
        return self.rows.word(rank * ROW + UNIT)

    def file_of(self, rank: int) -> FileAddress | None:
        """The file that holds a rank's control words, if they are shared."""
        rows, at = self.rows, rank * ROW
        if not (process := rows.word(at + PROCESS)):
            return None
        return (
            process,
            rows.word(at + DESCRIPTOR),
            rows.word(at + FILE_ID),
            rows.word(at + FILE_SIZE),
        )

    def open(self, memory: Span | None, control: Span) -> None:
        """Begin to serve ``memory``. None means a dynamic window."""
        self.handler.open(memory, control, self.pooled is not None)
        self.mapped[self.context.rank] = memory, control
        if memory is not None:
            self.memory = memory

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
            for rma_op in self._rma_ops() if self.waits or self.queues else ():
                if not rma_op.name.startswith("Unlock"):
                    why = f"{rma_op.describe()} did not complete: the window was freed"
                    rma_op.stop(MPIError(why, ErrorClass.WIN))
            for queue in self.queues:
                queue.send_batch()
                if queue.lock is not None:
                    self.release_lock("Unlock", queue)
            for ticket_lock in self.handler.ticket_locks.values():
                ticket_lock.release(context.rank)
            self.handler.close(orderly)
        if self.file is not None:
            self.file.close()
        self.memory, self.file, self.mapped, self.targets = NO_MEMORY, None, {}, []
        if orderly:
            self.queues = []
            self._retire()
        elif context.collectives is None or context.collectives.is_idle():
            context.peer_table.queue_table.close(context.id + 1, context.rank)

    def abandon(self) -> None:
        """Make no more calls on the window, but serve it until every rank has abandoned it."""
        context = self.context
        if not self.freed:
            # No Fence waits for us.
            context.peer_table.queue_table.close(context.id + 1, context.rank)
            for queue in self.queues:
                if queue.lock is not None:
                    self.release_lock("Unlock", queue)
                else:
                    queue.flush("Free", True)
        report = partial(self.handler.note_unused, context.rank)
        if rma_ops := self._rma_ops():
            WaitSet(rma_ops, len(rma_ops), False).watch(report)
        else:
            report()

    def _retire(self) -> None:
        """No rank uses the window any more."""
        if not self.freed:
            self.close(True)
            return
        owner: Any = self.context.owner
        owner.contexts.free(self.context)
        self.handler.rma_ops = self.handler.on_unused_by_all = list
        if self.context.id not in owner.contexts:
            _break_cycles(self.context)
        if self.pooled is not None and self.handler.exposed is None:
            self.pooled[0].give_back(self.pooled[1])
            self.pooled = None

    def _rma_ops(self) -> list[Any]:
        return [*self.waits, *[rma_op for queue in self.queues for rma_op in queue.active]]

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

    def map(self, rank: int) -> tuple[Span | None, Span] | None:
        """Map what can be mapped of a rank's memory and control words."""
        if rank not in self.mapped:
            self.mapped[rank] = None
            context, address = self.context, self.file_of(rank)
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
                memory = None
                if self.flavor == WIN_FLAVOR_ALLOCATE:
                    memory = subspan(whole, header_size(context.size), self.size_of(rank))
                offset = self.rows.word(rank * ROW + OFFSET)
                self.mapped[rank] = memory, subspan(whole, offset, control_size(context.size))
        return self.mapped[rank]

    def queue(self, rank: int) -> OriginQueue:
        """Return the queue for a target rank, and create it on first use."""
        queue = self.targets[rank]
        return self._new_queue(rank) if queue is None else queue

    def _new_queue(self, rank: int) -> OriginQueue:
        context, dtype = (
            self.context,
            self.rows.read(rank * ROW + DTYPE, DTYPE_LENGTH).rstrip(b"\0"),
        )
        size = -1 if self.flavor == WIN_FLAVOR_DYNAMIC else self.size_of(rank)
        queue = self.targets[rank] = OriginQueue(self.handler, rank, size, self.unit_of(rank))
        queue.native_atomics = self.native_atomics
        queue.dtype = np.dtype(dtype.decode()) if dtype else None
        self.queues.append(queue)
        mapped = self.map(rank) if ATOMIC or rank == context.rank else None
        if mapped and self.handler.is_present(rank):
            Rank.of(context).connections.route(queue.peer)
            address = self.file_of(rank)
            copies = address is not None and context.peer_table.settings.single_copy
            queue.connect(mapped[1], mapped[0], address[0] if address and copies else 0)
        return queue

    def queue_of(self, name: str, role: str, rank: Any) -> OriginQueue | None:
        """Check a rank argument, and return its queue, or None for ``PROC_NULL``."""
        number = ints.small_int(rank, -1)
        if 0 <= number < len(self.targets) and (queue := self.targets[number]) is not None:
            return queue
        number = self.context.check_rank(name, role, rank, False)
        return None if number == PROC_NULL else self.queue(number)

    def target_of(self, name: str, rank: Any) -> OriginQueue | None:
        """As `queue_of`, for the target of an operation, which needs an open epoch."""
        queue = self.queue_of(name, "target_rank", rank)
        if queue is not None and not (queue.accessible or self.fenced):
            raise self.sync_error(
                name, f"no epoch is open on rank {queue.rank}; begin one with Lock, Fence or Start"
            )
        return queue

    def check_target(self, queue: OriginQueue, access: RmaAccess) -> None:
        """Raise if a decoded access does not fit its target's window."""
        access.locate(queue.rank, queue.unit, queue.size)
        if access.update is not None:
            self._check_update(queue, access, access.update)

    def _check_update(self, queue: OriginQueue, access: RmaAccess, update: AccumulateOp) -> None:
        checked = queue.dtype is not None and access.size != 0 and not blocking.in_call()
        if checked and update.has_wrong_type(queue.dtype):
            raise ArgumentTypeError(
                f"{update.name} would read rank {queue.rank}'s window of {queue.dtype} as "
                f"{access.datatype._label()}, which gives wrong values; give elements of the "
                "window's type, or use a window of bytes",
                ErrorClass.TYPE,
            )
        if self.native_elements:
            self._check_native_atomics(access, queue)

    def start(self, name: str, queue: OriginQueue, access: RmaAccess) -> RequestOrCoroutine:
        """Start a checked access."""
        queue.check_present(name)
        self.unfenced = self.fenced
        if access.size >= LONG_ACCESS:
            self.engine.untimed_calls = 0
        if access.size and not queue.move_now(name, access):
            self.access = RmaAccess()
            return self._pending(queue, queue.move(name, access), access.size)
        access.clear()
        return self.completed()

    def completed(self) -> RequestOrCoroutine:
        """The result of a call that has finished."""
        request = self.last_request
        if request is None or objects.references(request) != 2:  # the program still has it
            request = self.last_request = request_for(self.finished)
        request._active = True
        return self._after([], request) if self.engine.must_yield() else request

    def _pending(self, queue: OriginQueue, rma_op: RmaOp, nbytes: int) -> RequestOrCoroutine:
        request = request_for(rma_op)
        rma_op.request = weakref.ref(request)
        request._observed = True  # if the request is dropped, the next flush raises its error
        self.starts += 1
        # Otherwise operations would pile up until the epoch ends.
        if self.starts % STARTS_PER_POLL == 0:
            self.engine.poll_now()
        oldest = queue.add_to_backlog(rma_op, nbytes, BACKLOG_LIMIT // len(self.queues))
        if oldest or self.engine.must_yield():
            return self._after(oldest, request)
        return request

    async def _after(self, rma_ops: list[Operation], request: Request) -> Request:
        """Return ``request`` once ``rma_ops`` are done. Cancelling this does not cancel them."""
        waiting = self.poll_for(rma_ops)
        if waiting is not None:
            await waiting.wait()
        return request

    def must_yield(self) -> bool:
        """Whether a synchronisation call that has finished must still wait for ``finished``.

        It always must in the simulator, whose clock stands still until the loop runs.
        """
        return self.engine.clock is not None or self.engine.must_yield()

    def yield_if_due(self) -> Rest:
        """The end of a synchronisation call that has finished: a coroutine if it must yield."""
        return self.engine.yield_now() if self.must_yield() else None

    def poll_for(self, rma_ops: list[Operation]) -> Operation | None:
        """Poll inline. Return what the task must still wait for, without cancelling ``rma_ops``."""
        polled = False
        for rma_op in rma_ops:
            if not rma_op.done:
                if not rma_op.ready():
                    return WaitSet(rma_ops, len(rma_ops), False)
                polled = True
        return self.finished if not polled and self.must_yield() else None

    def _check_native_atomics(self, access: RmaAccess, queue: OriginQueue) -> None:
        assert self.native_elements is not None
        dtype = access.datatype._dtype
        if queue.rank == self.context.rank:
            reason = "the target is the caller itself"
        elif dtype.name not in self.native_elements:
            reason = f"the elements are {dtype.name}"
        elif access.dataloop is not None or access.low % dtype.itemsize:
            reason = "the elements are not contiguous and aligned"
        else:
            return
        raise ArgumentValueError(
            f"the hint native_atomics promised updates of contiguous, aligned "
            f"{', '.join(self.native_elements)} on other ranks, but {reason}",
            ErrorClass.RMA_CONFLICT,
        )

    def release_lock(self, name: str, queue: OriginQueue) -> Operation | None:
        """Close the epoch now, and release the lock once its operations are complete."""
        requested, queue.lock, queue.accessible = queue.lock is True, None, False
        self.locks -= 1
        return queue.unlock(name, requested)

    def flush(self, name: str, queues: list[OriginQueue], remote: bool) -> Rest:
        """Flush ``queues``; see `finish`."""
        flushes: list[Operation] = []
        for queue in queues:
            if not flushes:  # otherwise start the rest first
                queue.poll_operations(remote)
            flush = queue.flush(name, remote)
            if flush is not None:
                flushes.append(flush)
        return self.finish(name, flushes, queues)

    def finish(self, name: str, rma_ops: list[Operation], queues: list[OriginQueue]) -> Rest:
        """Wait for ``rma_ops``, never cancelling them, and raise any error of ``queues``."""
        waiting = self.poll_for(rma_ops)
        if waiting is not None:
            return _finish_later(name, waiting, list(queues))
        _end_flush(name, queues)
        return None


def _break_cycles(context: Context) -> None:
    """Let a forgotten context be deleted at once. The garbage collector is much slower."""
    table: Any = context.collectives
    context.queues.handler = context.collectives = None
    if table is not None:
        table.spare_call = table.older_call = table.spare_coroutine = None
        if table.queues.handler is table:
            table.queues.handler = None


async def _finish_later(name: str, waiting: Operation, queues: list[OriginQueue]) -> None:
    await waiting.wait()
    _end_flush(name, queues)


def _end_flush(name: str, queues: list[OriginQueue]) -> None:
    fence()  # direct writes must be visible before any later load
    first = None
    for queue in queues:
        error = queue.take_error()
        first = error if first is None else first
    if first is not None:
        raise first
    for queue in queues:
        queue.check_present(name)
