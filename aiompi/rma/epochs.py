"""The synchronisation calls of `Win`.

=================  ====================================  ========================================
epoch              opened by, and allowed only while     closed by
=================  ====================================  ========================================
fence              `Fence`; no other epoch is open       ``MODE_NOSUCCEED``, or any other epoch
access to a group  `Start`; no lock, nothing unfenced    `Complete`
exposure           `Post`; no other exposure             `Wait`, or a `Test` that is true
lock of one rank   `Lock`; no `Start`, nothing unfenced  `Unlock`
locks of all       `Lock_all`; no lock, and as `Lock`    `Unlock_all`
=================  ====================================  ========================================
"""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, Literal, Self

from aiompi._util.arguments import integer
from aiompi._util.coroutine import multiphase
from aiompi.collectives.plans.basic import barrier
from aiompi.comm.base import CommBase
from aiompi.comm.constructors import new_handle
from aiompi.comm.group import Group, members_of, positions
from aiompi.core.constants import UNDEFINED
from aiompi.core.operation import Operation
from aiompi.core.receive import PostedReceive
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError, ProcFailedError
from aiompi.leaf.window import fence
from aiompi.rma.channel import with_call_name
from aiompi.rma.op_queue import OpQueue, RmaOp, Steps
from aiompi.rma.operations import WinOperations
from aiompi.rma.origin import OriginQueue
from aiompi.rma.protocol import COMPLETE, POST
from aiompi.rma.state import WindowState

# The values are MPICH's.
LOCK_EXCLUSIVE, LOCK_SHARED = 234, 235
MODE_NOCHECK, MODE_NOSTORE, MODE_NOPUT, MODE_NOPRECEDE, MODE_NOSUCCEED = (
    1024 << bit for bit in range(5)
)
ASSERTIONS = {
    "Fence": ("MODE_NOSTORE", "MODE_NOPUT", "MODE_NOPRECEDE", "MODE_NOSUCCEED"),
    "Post": ("MODE_NOCHECK", "MODE_NOSTORE", "MODE_NOPUT"),
    "Start": ("MODE_NOCHECK",),
    "Lock": ("MODE_NOCHECK",),
    "Lock_all": ("MODE_NOCHECK",),
}
ALLOWED = {name: sum(globals()[mode] for mode in modes) for name, modes in ASSERTIONS.items()}


def check_assertion(window: WindowState, name: str, assertion: Any) -> int:
    """Return ``assertion`` as an int, or raise if the call ``name`` does not accept it."""
    number = integer(assertion, f"{window.call(name)}: assertion", ErrorClass.ASSERT)
    if number & ~ALLOWED[name]:
        raise ArgumentValueError(
            f"{window.call(name)}: assertion is {number}; give 0, or any of "
            f"{', '.join(ASSERTIONS[name])}",
            ErrorClass.ASSERT,
        )
    return number


def check_closed(window: WindowState, name: str, *epochs: str) -> None:
    """Raise if one of these kinds of epoch is open."""
    why = None
    if "fence" in epochs and window.unfenced:
        why = "operations have been started since the last Fence; call Fence first"
    elif "start" in epochs and window.started is not None:
        why = f"Start has opened an epoch on ranks {window.started}; call Complete first"
    elif "post" in epochs and window.posted is not None:
        why = f"Post has exposed the window to ranks {window.posted}; call Wait first"
    elif ("lock" in epochs or "lock_all" in epochs) and window.locked_all:
        why = "all ranks are locked; call Unlock_all first"
    elif "lock" in epochs and window.locks:
        ranks = [queue.rank for queue in window.queues if queue.lock is not None]
        why = f"ranks {ranks} are locked; call Unlock first"
    if why is not None:
        raise window.sync_error(name, why)


def ranks_of(window: WindowState, name: str, group: Any) -> list[int]:
    """Return the window ranks of a group's members, or raise if one is not in the window."""
    what = f"{window.call(name)}: group"
    ranks = positions(members_of(group, what), window.context.rank_map.members)
    if UNDEFINED in ranks:
        raise ArgumentValueError(
            f"{what} has a rank {ranks.index(UNDEFINED)}, which is not in the window's group",
            ErrorClass.GROUP,
        )
    return ranks


class NoticeWait(RmaOp):
    """Waits until each of some ranks has sent a POST or COMPLETE notice that no call has used."""

    def arguments(self) -> str:
        return ""

    def describe_wait(self) -> str:
        ranks = ", ".join(str(child.peer_rank) for child in self.children)
        call = "Post" if self.name == "Start" else "Complete"
        return f"{self.describe()}; rank {ranks} has not called {call}"


def wait_for_notices(window: WindowState, name: str, kind: int, ranks: list[int]) -> Operation:
    """Start to wait for a notice of ``kind`` from each of ``ranks``. It does not consume them."""
    context = window.context

    def post_receives(rma_op: RmaOp) -> Steps:
        for rank in ranks:
            if not window.handler.notices[rank, kind]:
                if rank in window.handler.departed:
                    raise with_call_name(rma_op.describe(), window.handler.freed_by(rank))
                window.handler.watch(rank)
                receive = context.new_probe(PostedReceive, name, rank, kind)
                rma_op.add_child(receive)
                if not receive.done:
                    context.post(context.queues, receive)
        yield from ()

    wait = NoticeWait(OpQueue(context.engine), name, context.rank, 0)
    window.waits[wait] = None
    wait.watch(partial(window.waits.pop, wait))
    wait.op_queue.add(wait.execute(post_receives))
    return wait


async def wait_and_check(operation: Operation) -> None:
    """Wait for an operation and raise its error. Cancelling the wait cancels the operation."""
    if operation.engine.clock is not None or not operation.ready():
        await operation.wait()
    operation.check(None)


async def take_locks(
    window: WindowState, name: str, queues: list[OriginQueue], exclusive: bool, assertion: int
) -> None:
    """Lock all of ``queues`` or none. They are locked in order, so two callers cannot deadlock."""
    fenced, window.fenced = window.fenced, False
    taken = []
    try:
        for queue in queues:
            queue.check_present(name)
            queue.lock = not assertion & MODE_NOCHECK
            window.locks += 1
            taken.append(queue)
            if queue.lock:
                await wait_and_check(queue.start(name, partial(queue.acquire, exclusive)))
    except BaseException:
        for queue in taken:
            if queue.lock is not None and window.context.engine.thread:
                window.release_lock("Unlock", queue)
        window.fenced = fenced and not window.locks
        raise
    fence()
    for queue in queues:
        queue.accessible = True


class WinEpochs(WinOperations):
    """The synchronisation calls of `Win`."""

    def Fence(self, assertion: int = 0) -> Coroutine[Any, Any, None]:
        """Complete all operations of all ranks, and open an epoch on every rank. It is collective.

        Args:
            assertion: 0, or ``MODE_*`` flags. With ``MODE_NOSUCCEED`` no new epoch is opened.
                ``MODE_NOSTORE``, ``MODE_NOPUT`` and ``MODE_NOPRECEDE`` are accepted and change
                nothing.

        Raises:
            MPIError: If a lock, `Start` or `Post` is open, or another rank has left the window.
                Also, on this rank only, the first error of its operations that no request has
                raised.
            ProcFailedError: If a rank of the window has died.

        If cancelled, the operations continue, and each other rank completes or gets an `MPIError`.
        """
        window = self._live("Fence")
        modes = check_assertion(window, "Fence", assertion)
        check_closed(window, "Fence", "start", "post", "lock")
        collective = _next_fence(window)

        async def body() -> None:
            failure = None
            window = self._live("Fence")  # which also keeps this handle from being dropped
            try:
                await window.flush_queues("Fence", list(window.queues), True)
            except MPIError as error:
                failure = error  # only this rank's operation failed, so the others need not fail
            window.unfenced = False
            window.check_no_rank_died("Fence")
            try:
                await collective
            except ProcFailedError:
                _next_fence(window).close()  # ranks that passed this fence may wait in the next
                raise
            fence()
            window.fenced = not modes & MODE_NOSUCCEED
            if failure is not None:
                raise failure

        return multiphase(body, collective)

    async def Post(self, group: Group, assertion: int = 0) -> None:
        """Open an exposure epoch, so that the ranks of ``group`` can `Start` on this rank.

        It does not wait for them. `Wait` or `Test` ends the epoch.

        Args:
            group: The origins, which must be ranks of the window.
            assertion: 0, or ``MODE_*`` flags. ``MODE_NOCHECK`` skips the handshake, and must also
                be given to `Start`. ``MODE_NOSTORE`` and ``MODE_NOPUT`` change nothing.

        Raises:
            MPIError: If an exposure epoch is already open, or an argument is invalid.

        If cancelled, the epoch is still open.
        """
        window = self._live("Post")
        modes, ranks = check_assertion(window, "Post", assertion), ranks_of(window, "Post", group)
        check_closed(window, "Post", "post")
        window.posted = ranks
        fence()
        for rank in [] if modes & MODE_NOCHECK else ranks:
            window.handler.notify("Post", rank, POST)
        await window.yield_if_due()

    async def Start(self, group: Group, assertion: int = 0) -> None:
        """Wait until the ranks of ``group`` have called `Post`, and open an access epoch on them.

        Args:
            group: The targets, which must be ranks of the window.
            assertion: 0, or ``MODE_NOCHECK`` to skip the handshake if `Post` was given it too.

        Raises:
            MPIError: If a lock or another `Start` is open, operations since the last `Fence` are
                unfinished, or a target has left the window.
            ProcFailedError: If a target has died.

        If cancelled, nothing has changed, and it can be called again.
        """
        window = self._live("Start")
        modes, ranks = check_assertion(window, "Start", assertion), ranks_of(window, "Start", group)
        check_closed(window, "Start", "fence", "start", "lock")
        fenced, window.fenced, window.started = window.fenced, False, ranks
        if not modes & MODE_NOCHECK:
            try:
                await wait_and_check(wait_for_notices(window, "Start", POST, ranks))
            except BaseException:
                window.fenced, window.started = fenced, None
                raise
            window.handler.notices.subtract((rank, POST) for rank in ranks)
        fence()
        for rank in ranks:
            window.queue(rank).accessible = True

    async def Complete(self) -> None:
        """Complete this rank's operations, and end the epoch that `Start` opened.

        Raises:
            MPIError: If `Start` has opened no epoch. Otherwise, the first error of those operations
                that no request has raised.

        If cancelled, the operations continue and still use their buffers. The epoch still ends.
        """
        window = self._live("Complete")
        queues = [window.queue(rank) for rank in window.started or []]
        if window.started is None or not all(queue.accessible for queue in queues):
            raise window.sync_error("Complete", "Start has opened no epoch")
        window.started = None
        ends: list[Operation] = []
        for queue in queues:
            queue.accessible = False
            ends.append(queue.start("Complete", queue.complete))
        await window.wait_and_raise("Complete", ends, [queue for queue in queues if not queue.idle])

    async def Wait(self) -> Literal[True]:
        """Wait until the ranks given to `Post` have called `Complete`, and end the exposure epoch.

        Returns:
            True, as in mpi4py.

        Raises:
            MPIError: If `Post` has opened no epoch, or an origin has died or left. In the second
                case the epoch stays open for the origins that have yet to complete.

        If cancelled, nothing has changed, and it can be called again.
        """
        window = self._live("Wait")
        ranks = _exposed_to(window, "Wait")
        try:
            await wait_and_check(wait_for_notices(window, "Wait", COMPLETE, ranks))
        except MPIError:
            _drop_lost_origins(window, ranks)
            raise
        _end_exposure(window, ranks)
        return True

    def Test(self) -> bool:
        """Poll once, and end the exposure epoch if all of its origins have called `Complete`.

        Returns:
            Whether the epoch has ended.

        Raises:
            MPIError: As for `Wait`.
        """
        window = self._live("Test")
        ranks = _exposed_to(window, "Test")
        window.context.engine.poll_now()
        missing = [rank for rank in ranks if not window.handler.notices[rank, COMPLETE]]
        for rank in missing:
            window.handler.watch(rank)
            if _is_lost(window, rank):
                _drop_lost_origins(window, ranks)
                window.queue(rank).check_present("Test")
                raise with_call_name(window.call("Test"), window.handler.freed_by(rank))
        if not missing:
            _end_exposure(window, ranks)
        return not missing

    async def Lock(self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0) -> None:
        """Wait for the lock of a rank's window, and open an epoch on that rank.

        It returns with the lock held. Ranks get the lock in the order in which they asked, so
        readers do not starve a writer. A waiting rank sleeps, and one that dies while it waits
        blocks nobody. The lock belongs to the rank; tasks that share a window should use `locked`.

        Args:
            rank: The target, or ``PROC_NULL`` to do nothing.
            lock_type: ``LOCK_EXCLUSIVE`` or ``LOCK_SHARED``.
            assertion: 0, or ``MODE_NOCHECK`` to open the epoch without taking the lock.

        Raises:
            MPIError: If this rank has already locked ``rank``, `Start` is open, operations since
                the last `Fence` are unfinished, or the target has left the window.
            ProcFailedError: If the target has died. Also if a rank died while holding a conflicting
                lock, since the data may be half written; ``MODE_NOCHECK`` still lets you read them.

        If cancelled, no lock is held or requested.
        """
        window = self._live("Lock")
        modes = check_assertion(window, "Lock", assertion)
        kind = integer(lock_type, f"{window.call('Lock')}: lock_type", ErrorClass.LOCKTYPE)
        if kind not in (LOCK_EXCLUSIVE, LOCK_SHARED):
            raise ArgumentValueError(
                f"{window.call('Lock')}: lock_type is {kind}; give LOCK_EXCLUSIVE or LOCK_SHARED",
                ErrorClass.LOCKTYPE,
            )
        queue = window.queue_of("Lock", "rank", rank)
        check_closed(window, "Lock", "fence", "start", "lock_all")
        if queue is None:
            await window.yield_if_due()
            return
        if queue.lock is not None:
            raise _locked_twice(window, queue)
        await take_locks(window, "Lock", [queue], kind == LOCK_EXCLUSIVE, modes)

    async def Unlock(self, rank: int) -> None:
        """Complete the operations on ``rank`` and release its lock, even if one of them failed.

        Args:
            rank: A rank that was given to `Lock`.

        Raises:
            MPIError: If `Lock` has not locked ``rank``. Otherwise, the first error of those
                operations that no request has raised.
            ProcFailedError: If ``rank`` has died.

        If cancelled, the operations continue and still use their buffers. The lock is released once
        they are complete.
        """
        window = self._live("Unlock")
        queue = window.queue_of("Unlock", "rank", rank)
        check_closed(window, "Unlock", "lock_all")
        if queue is None:
            await window.yield_if_due()
            return
        if queue.lock is None or not queue.accessible:
            raise window.sync_error("Unlock", f"rank {queue.rank} is not locked")
        await window.wait_and_raise("Unlock", [window.release_lock("Unlock", queue)], [queue])

    @asynccontextmanager
    async def locked(
        self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0
    ) -> AsyncIterator[Self]:
        """Hold a rank's lock during an ``async with`` block, and release it however the block ends.

        The tasks of this rank enter their blocks for one target one at a time. The arguments and
        errors are those of `Lock` and `Unlock`.

        If cancelled, the operations that the block started continue, and the lock is released once
        they are complete.
        """
        window = self._live("locked")
        queue = window.queue_of("locked", "rank", rank)
        if queue is None:
            await window.yield_if_due()
            yield self
            return
        if queue.locking_task is asyncio.current_task():
            raise _locked_twice(window, queue)
        if queue.task_lock is None:
            queue.task_lock = asyncio.Lock()
        async with queue.task_lock:
            await self.Lock(rank, lock_type, assertion)
            queue.locking_task = asyncio.current_task()
            try:
                yield self
            except Exception:
                with suppress(MPIError):  # the block's own error is more useful
                    await self.Unlock(rank)
                raise
            except BaseException:
                if queue.lock is not None and window.context.engine.thread:
                    window.release_lock("Unlock", queue)
                raise
            else:
                await self.Unlock(rank)
            finally:
                queue.locking_task = None

    async def Lock_all(self, assertion: int = 0) -> None:
        """Take the shared lock of every rank, and open an epoch on all. It is not collective.

        Args:
            assertion: 0, or ``MODE_NOCHECK`` to open the epoch without taking the locks.

        Raises:
            MPIError: As for `Lock`, or if this rank holds any lock. No lock has then been taken.

        If cancelled, no lock is held or requested.
        """
        window = self._live("Lock_all")
        modes = check_assertion(window, "Lock_all", assertion)
        check_closed(window, "Lock_all", "fence", "start", "lock")
        queues = [window.queue(rank) for rank in range(window.context.size)]
        window.locked_all = True
        try:
            await take_locks(window, "Lock_all", queues, False, modes)
        except BaseException:
            window.locked_all = False
            raise

    async def Unlock_all(self) -> None:
        """Complete all operations, and release the locks that `Lock_all` took.

        Raises:
            MPIError: If `Lock_all` has opened no epoch. Otherwise, the first error of those
                operations that no request has raised.

        If cancelled, the operations continue and still use their buffers. The locks are released
        once they are complete.
        """
        window = self._live("Unlock_all")
        if not (window.locked_all and window.queue(0).accessible):
            raise window.sync_error("Unlock_all", "Lock_all has opened no epoch")
        window.locked_all = False
        ends = [window.release_lock("Unlock_all", queue) for queue in window.queues]
        await window.wait_and_raise("Unlock_all", ends, list(window.queues))

    async def Flush_all(self) -> None:
        """`Flush` every rank that this one has an open epoch on, with the same errors.

        If cancelled, the operations continue and still use their buffers.
        """
        await _flush_all(self._live("Flush_all"), "Flush_all", True)

    async def Flush_local_all(self) -> None:
        """`Flush_local` every rank that this one has an open epoch on, with the same errors.

        If cancelled, the operations continue and still use their buffers.
        """
        await _flush_all(self._live("Flush_local_all"), "Flush_local_all", False)

    async def Sync(self) -> None:
        """Order this rank's own loads and stores to its window, and serve other ranks' requests.

        So a loop that calls it while it waits for a value in the window will see that value.

        If cancelled, it has still taken effect.
        """
        window = self._live("Sync")
        fence()
        window.context.engine.poll_now()
        await window.yield_if_due()


def _next_fence(window: WindowState) -> Coroutine[Any, Any, Any]:
    return new_handle(window.context, CommBase)._collective("Fence", 0, False, barrier, ())


def _locked_twice(window: WindowState, queue: OriginQueue) -> MPIError:
    return window.sync_error(
        "Lock",
        f"this rank has locked rank {queue.rank} already; tasks that share a window can take turns "
        "with `async with win.locked(rank)`",
    )


def _exposed_to(window: WindowState, name: str) -> list[int]:
    if window.posted is None:
        raise window.sync_error(name, "Post has opened no epoch")
    return window.posted


def _end_exposure(window: WindowState, ranks: list[int]) -> None:
    if window.posted is ranks:
        window.posted = None
        window.handler.notices.subtract((rank, COMPLETE) for rank in ranks)
    fence()


def _is_lost(window: WindowState, rank: int) -> bool:
    return rank in window.handler.departed or not window.handler.is_present(rank)


def _drop_lost_origins(window: WindowState, ranks: list[int]) -> None:
    """Keep the exposure epoch open only for the origins that may still call `Complete`.

    Otherwise a later epoch would count their notices.
    """
    if window.posted is ranks and not window.freed:
        notices = window.handler.notices
        left = [rank for rank in ranks if not (notices[rank, COMPLETE] or _is_lost(window, rank))]
        notices.subtract([(rank, COMPLETE) for rank in ranks if notices[rank, COMPLETE]])
        window.posted = left or None


async def _flush_all(window: WindowState, name: str, remote: bool) -> None:
    if not (window.locks or window.fenced or window.started is not None):
        raise window.sync_error(name, "no rank is locked")
    # Skip targets whose lock another task still waits for: its holder may be waiting for ours.
    queues = [queue for queue in window.queues if queue.lock is None or queue.accessible]
    busy = [queue for queue in queues if not queue.idle or queue.unconfirmed]
    await window.flush_queues(name, busy, remote)
