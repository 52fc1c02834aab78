# cython: binding=True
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
import threading
from collections import deque
from collections.abc import Coroutine
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from typing import Any, Literal, Self

from aiompi._util.arguments import integer
from aiompi._util.coroutine import CallCoroutine, locked
from aiompi.collectives.fingerprint import KIND
from aiompi.comm.group import Group, members_of
from aiompi.core.operation import Operation
from aiompi.core.receive import PostedReceive
from aiompi.errors import ArgumentValueError, ErrorClass, MPIError, ProcFailedError
from aiompi.leaf import ints, objects
from aiompi.leaf.window import fence
from aiompi.rma.channel import with_call_name
from aiompi.rma.op_queue import OpQueue, RmaOp, Steps
from aiompi.rma.operations import Step, WinCall, WinOperations
from aiompi.rma.origin import OriginQueue
from aiompi.rma.protocol import COMPLETE, POST
from aiompi.rma.state import (
    SHARED_MEMORY_TRANSPORTS,
    WIN_FLAVOR_DYNAMIC,
    Rest,
    WindowState,
    freed_error,
)
from aiompi.transports.table import Transport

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
EXCLUSIVE, SHARED, NOCHECK, NOSUCCEED = LOCK_EXCLUSIVE, LOCK_SHARED, MODE_NOCHECK, MODE_NOSUCCEED
"""C ints when compiled; other modules could not import those."""
FENCE, START, EXPOSURE, LOCK, LOCK_ALL = 1, 2, 4, 8, 16
"""The kinds of epoch, as bits."""
DYNAMIC = WIN_FLAVOR_DYNAMIC
BARRIER = KIND["Barrier"]
SYNCS_PER_POLL = 16


def check_assertion(window: WindowState, name: str, assertion: Any) -> int:
    """Return ``assertion`` as an int, or raise if the call ``name`` does not accept it."""
    if ints.small_int(assertion, -1) == 0:
        return 0
    number: Any = assertion
    if type(number) is not int:
        number = integer(assertion, f"{window.call(name)}: assertion", ErrorClass.ASSERT)
    if number & ~ALLOWED[name]:
        raise ArgumentValueError(
            f"{window.call(name)}: assertion is {number}; give 0, or any of "
            f"{', '.join(ASSERTIONS[name])}",
            ErrorClass.ASSERT,
        )
    return int(number)


def check_freeable(window: WindowState) -> None:
    """Raise if an epoch is open that `Win.Free` cannot end."""
    check_closed(window, "Free", START | EXPOSURE | LOCK)


def check_closed(window: WindowState, name: str, epochs: int) -> None:
    """Raise if one of these kinds of epoch is open."""
    if epochs & FENCE and window.unfenced:
        why = "operations have been started since the last Fence; call Fence first"
        raise window.sync_error(name, why)
    if epochs & START and window.started is not None:
        why = f"Start has opened an epoch on ranks {window.started}; call Complete first"
        raise window.sync_error(name, why)
    if epochs & EXPOSURE and window.posted is not None:
        raise window.sync_error(
            name, f"Post has exposed the window to ranks {window.posted}; call Wait first"
        )
    if epochs & (LOCK | LOCK_ALL) and window.locked_all:
        raise window.sync_error(name, "all ranks are locked; call Unlock_all first")
    if epochs & LOCK and window.locks:
        ranks = [queue.rank for queue in window.queues if queue.lock is not None]
        raise window.sync_error(name, f"ranks {ranks} are locked; call Unlock first")


def ranks_of(window: WindowState, name: str, group: Any) -> list[int]:
    """Return the window ranks of a group's members, or raise if one is not in the window."""
    members = group._members if isinstance(group, Group) else None
    if members is None:
        members = members_of(group, f"{window.call(name)}: group")
    if window.ranks is None:
        window.ranks = {each: rank for rank, each in enumerate(window.context.rank_map.members)}
    ranks: list[int] = []
    for process in members:
        found = window.ranks.get(process)
        if found is None:
            raise ArgumentValueError(
                f"{window.call(name)}: group has a rank {len(ranks)}, which is not in the "
                "window's group",
                ErrorClass.GROUP,
            )
        ranks.append(found)
    return ranks


class NoticeWait(RmaOp):
    """Sleeps until `Notices` hold."""

    def arguments(self) -> str:
        return ""

    def describe_wait(self) -> str:
        ranks = ", ".join([str(child.peer_rank) for child in self.children])
        call = "Post" if self.name == "Start" else "Complete"
        return f"{self.describe()}; rank {ranks} has not called {call}"


def wait_for_notices(
    window: WindowState, name: str, kind: int, ranks: list[int]
) -> Operation | None:
    """Wait for a notice of ``kind`` from each of ``ranks``, without consuming them.

    Return what the task must still wait for, or None.
    """
    if window.engine.tracer is None and window.notices.poll_for(kind, ranks):
        return window.finished if window.must_yield() else None
    wait = NoticeWait(OpQueue(window.engine), name, window.context.rank, 0)
    window.waits[wait] = None
    wait.watch(partial(window.waits.pop, wait))
    wait.start(_post_receives(window, wait, kind, ranks))
    return wait


def _post_receives(window: WindowState, wait: NoticeWait, kind: int, ranks: list[int]) -> Steps:
    context, handler = window.context, window.handler
    for rank in ranks:
        if not handler.has_notice(rank, kind):
            handler.ask_for_message(rank, kind, True)
        if not handler.has_notice(rank, kind):
            if rank in handler.departed:
                raise with_call_name(wait.describe(), handler.freed_by(rank))
            handler.watch(rank)
            receive = context.new_probe(PostedReceive, wait.name, rank, kind)
            wait.add_child(receive)
            if not receive.done:
                context.post(context.queues, receive)
    yield from ()


async def wait_and_check(operation: Operation) -> None:
    """Wait for an operation and raise its error. Cancelling the wait cancels the operation."""
    if operation.engine.clock is not None or not operation.ready():
        await operation.wait()
    operation.check(None)


def request_lock(
    window: WindowState, name: str, rank: int, exclusive: bool, modes: int
) -> Operation | None:
    """Ask for a lock. Return what the task must still wait for, or None."""
    _check_not_freed(window, name)
    queue = window.queue(rank)
    queue.check_present(name)
    checked = not modes & NOCHECK
    queue.lock = checked
    window.fenced = False
    window.locks += 1
    waiting = queue.acquire(name, exclusive) if checked else None
    return window.finished if waiting is None and window.must_yield() else waiting


def take_locks(
    window: WindowState, name: str, first: int, stop: int, exclusive: bool, modes: int
) -> Any:
    """Lock the ranks from ``first`` to ``stop``, or none. In order, so no two callers deadlock."""
    fenced = window.fenced
    try:
        for rank in range(first, stop):
            waiting = request_lock(window, name, rank, exclusive, modes)
            if waiting is not None:
                ranks = range(first, stop)
                return _wait_for_locks(window, name, waiting, ranks, rank, modes, fenced)
    except BaseException:
        _give_up_locks(window, first, stop, fenced)
        raise
    _open_epochs(window, name, first, stop)
    return None


async def _wait_for_locks(
    window: WindowState,
    name: str,
    waiting: Operation | None,
    ranks: range,
    awaited: int,
    modes: int,
    fenced: bool,
) -> None:
    try:
        for rank in range(awaited, ranks.stop):
            if rank != awaited:
                waiting = request_lock(window, name, rank, False, modes)
            if waiting is not None:
                await wait_and_check(waiting)
    except BaseException:
        _give_up_locks(window, ranks.start, ranks.stop, fenced)
        raise
    _open_epochs(window, name, ranks.start, ranks.stop)


def _give_up_locks(window: WindowState, first: int, stop: int, fenced: bool) -> None:
    for queue in window.targets[first:stop]:
        if queue is not None and queue.lock is not None and window.engine.thread:
            window.release_lock("Unlock", queue)
    window.fenced, window.locked_all = fenced and not window.locks, False


def _open_epochs(window: WindowState, name: str, first: int, stop: int) -> None:
    _check_not_freed(window, name)
    for rank in range(first, stop):
        window.queue(rank).accessible = True


def _check_not_freed(window: WindowState, name: str) -> None:
    """Another task may have freed the window while this one yielded."""
    if window.freed:
        raise freed_error(name)


class FenceCoroutine(CallCoroutine):
    """A `Win.Fence`: it completes this rank's operations, and then waits in a barrier."""

    def setup(self, win: WinOperations, window: WindowState, modes: int) -> None:
        """This takes the place of ``__init__``."""
        self._barrier = _next_fence(window)
        self._win = win  # which keeps this handle from being dropped
        self._window = window
        self._modes = modes
        self._in_barrier = self._ordered = False
        self._served: Operation | None = None
        self._failure: MPIError | None = None
        """The error of an operation. It is raised last, since the other ranks need not fail."""
        self._setup("Fence")

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._window.engine.loop

    def _cancel_unstarted(self) -> None:
        self._barrier.close()

    def _begin(self) -> None:
        global last_fence
        rest = None
        try:
            window = self._win._checked_window("Fence")
            self._ordered = _barrier_follows_requests(window)
            flushed = True
            for queue in window.queues:
                flushed = flushed and queue.is_flushed(not self._ordered)
            if not flushed:
                try:
                    rest = window.flush("Fence", window.queues, not self._ordered)
                except MPIError as error:
                    self._failure = error
            if rest is None and self._run_barrier():
                self._end()
                self._win = self._window = self._barrier = None  # type: ignore[assignment]
                last_fence = self
                return
        except BaseException as error:
            self._abort(error)
            raise
        self._cleanups = [self._barrier.close]
        self._inner = self._finish(rest)

    def _enter_barrier(self) -> None:
        window = self._window
        window.unfenced = False
        window.check_no_rank_died("Fence")
        for queue in window.queues:
            if queue.batch is not None:
                queue.send_batch()
        self._in_barrier = True

    def _run_barrier(self) -> bool:
        """Take the barrier's first step. Return whether nothing is left to wait for."""
        self._enter_barrier()
        self._barrier._start()
        self._barrier._begin()
        if self._barrier._inner is not None:
            return False
        self._served = self._unserved()
        return self._served is None

    def _unserved(self) -> Operation | None:
        window = self._window
        return window.handler.unserved(1 - window.context.rank) if self._ordered else None

    async def _finish(self, flush: Rest) -> None:
        try:
            if flush is not None:
                try:
                    await flush
                except MPIError as error:
                    self._failure = error
                self._enter_barrier()
            if self._served is None:
                await self._barrier
                self._served = self._unserved()
            if self._served is not None:
                await wait_and_check(self._served)
        except GeneratorExit:
            raise  # this may be the garbage collector's thread
        except BaseException as error:
            self._abort(error)
            raise
        self._end()

    def _abort(self, error: BaseException) -> None:
        self._cleanups = None
        self._barrier.close()
        if self._in_barrier and isinstance(error, ProcFailedError):
            _next_fence(self._window).close()  # ranks that passed this fence may wait in the next

    def _end(self) -> None:
        # The barrier has released our accesses and acquired those of the others.
        self._cleanups = None
        self._window.fenced = not self._modes & NOSUCCEED
        if self._failure is not None:
            self._in_barrier = False
            raise self._failure


last_fence: FenceCoroutine | None = None
"""A finished call. The next one uses it again if nothing else refers to it."""


def _barrier_follows_requests(window: WindowState) -> bool:
    """Whether a barrier's message reaches every target behind our requests, as a flush would."""
    context = window.context
    if context.size != 2 or window.flavor == DYNAMIC:
        return False
    peer = context.rank_map.peer(1 - context.rank)
    if not peer.routed:
        return True
    # A direct or native access of the next epoch would pass the requests that are not yet served.
    if peer.transport.shares_memory or peer.transport.name in SHARED_MEMORY_TRANSPORTS:
        return False
    return type(peer.transport).reach is Transport.reach


class LockedBlock:
    """What `Win.locked` returns."""

    def __init__(self, win: "WinEpochs", rank: int, lock_type: int, assertion: int) -> None:
        self.win = win
        self.arguments = rank, lock_type, assertion
        self.queue: OriginQueue | None = None

    def __aenter__(self) -> Coroutine[Any, Any, Any]:
        return locked(self._enter())

    def __aexit__(self, kind: Any, error: Any, traceback: Any) -> Coroutine[Any, Any, None]:
        return locked(self._exit(error))

    async def _enter(self) -> Any:
        window = self.window = self.win._checked_window("locked")
        queue = window.queue_of("locked", "rank", self.arguments[0])
        if queue is None:
            await self.win.Lock(*self.arguments)
            return self.win
        task = asyncio.current_task() if asyncio._get_running_loop() else threading.current_thread()
        if queue.locking_task is task:
            raise _locked_twice(window, queue)
        if queue.task_lock is None:
            queue.task_lock = deque()
        turn = Operation(window.engine, "locked", window.context.rank, queue.rank, 0)
        queue.task_lock.append(turn)
        try:
            if len(queue.task_lock) > 1:
                await turn.wait()
            await self.win.Lock(*self.arguments)
        except BaseException:
            _end_turn(queue.task_lock, turn)
            raise
        self.queue, queue.locking_task = queue, task
        return self.win

    async def _exit(self, error: BaseException | None) -> None:
        queue, self.queue = self.queue, None
        if queue is None:
            return
        assert queue.task_lock is not None
        try:
            if error is None:
                await self.win.Unlock(queue.rank)
            elif isinstance(error, Exception):
                with suppress(MPIError):  # the block's own error is more useful
                    await self.win.Unlock(queue.rank)
            elif queue.lock is not None and self.window.engine.thread:
                self.window.release_lock("Unlock", queue)
        finally:
            queue.locking_task = None
            _end_turn(queue.task_lock, queue.task_lock[0])


def _end_turn(turns: "deque[Operation]", turn: Operation) -> None:
    turns.remove(turn)
    if turns and not turns[0].done:
        turns[0].finish(None)


class WinEpochs(WinOperations):
    """The synchronisation calls of `Win`."""

    def _opening(
        self, name: str, run: Step, rank: Any, assertion: Any, lock_type: Any
    ) -> Coroutine[Any, Any, None]:
        call: Any = self._call(name, run, rank)
        call.target, call.op = assertion, lock_type
        typed: Coroutine[Any, Any, None] = call
        return typed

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
        window = self._checked_window("Fence")
        modes = check_assertion(window, "Fence", assertion)
        check_closed(window, "Fence", START | EXPOSURE | LOCK)
        return _new_fence(self, window, modes)

    def Post(self, group: Group, assertion: int = 0) -> Coroutine[Any, Any, None]:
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
        return self._opening("Post", _post, group, assertion, 0)

    def Start(self, group: Group, assertion: int = 0) -> Coroutine[Any, Any, None]:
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
        return self._opening("Start", _start, group, assertion, 0)

    def Complete(self) -> Coroutine[Any, Any, None]:
        """Complete this rank's operations, and end the epoch that `Start` opened.

        Raises:
            MPIError: If `Start` has opened no epoch. Otherwise, the first error of those operations
                that no request has raised.

        If cancelled, the operations continue and still use their buffers. The epoch still ends.
        """
        return self._call("Complete", _complete, 0)

    def Wait(self) -> Coroutine[Any, Any, Literal[True]]:
        """Wait until the ranks given to `Post` have called `Complete`, and end the exposure epoch.

        Returns:
            True, as in mpi4py.

        Raises:
            MPIError: If `Post` has opened no epoch, or an origin has died or left. In the second
                case the epoch stays open for the origins that have yet to complete.

        If cancelled, nothing has changed, and it can be called again.
        """
        return self._call("Wait", _wait, 0)

    def Test(self) -> bool:
        """Poll once, and end the exposure epoch if all of its origins have called `Complete`.

        Returns:
            Whether the epoch has ended.

        Raises:
            MPIError: As for `Wait`.
        """
        window = self._checked_window("Test")
        ranks = _exposed_to(window, "Test")
        window.engine.poll_now()
        missing = [rank for rank in ranks if not window.handler.has_notice(rank, COMPLETE)]
        for rank in missing:
            window.handler.watch(rank)
            if _is_lost(window, rank) and not window.handler.has_notice(rank, COMPLETE):
                _drop_lost_origins(window, ranks)
                window.queue(rank).check_present("Test")
                raise with_call_name(window.call("Test"), window.handler.freed_by(rank))
        if not missing:
            _end_exposure(window, ranks)
        return not missing

    def Lock(
        self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0
    ) -> Coroutine[Any, Any, None]:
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
        return self._opening("Lock", _lock, rank, assertion, lock_type)

    def Unlock(self, rank: int) -> Coroutine[Any, Any, None]:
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
        return self._call("Unlock", _unlock, rank)

    def locked(
        self, rank: int, lock_type: int = LOCK_EXCLUSIVE, assertion: int = 0
    ) -> AbstractAsyncContextManager[Self]:
        """Hold a rank's lock during an ``async with`` block, and release it however the block ends.

        The tasks of this rank enter their blocks for one target one at a time. The arguments and
        errors are those of `Lock` and `Unlock`.

        If cancelled, the operations that the block started continue, and the lock is released once
        they are complete.
        """
        return LockedBlock(self, rank, lock_type, assertion)

    def Lock_all(self, assertion: int = 0) -> Coroutine[Any, Any, None]:
        """Take the shared lock of every rank, and open an epoch on all. It is not collective.

        Args:
            assertion: 0, or ``MODE_NOCHECK`` to open the epoch without taking the locks.

        Raises:
            MPIError: As for `Lock`, or if this rank holds any lock. No lock has then been taken.

        If cancelled, no lock is held or requested.
        """
        return self._opening("Lock_all", _lock_all, 0, assertion, 0)

    def Unlock_all(self) -> Coroutine[Any, Any, None]:
        """Complete all operations, and release the locks that `Lock_all` took.

        Raises:
            MPIError: If `Lock_all` has opened no epoch. Otherwise, the first error of those
                operations that no request has raised.

        If cancelled, the operations continue and still use their buffers. The locks are released
        once they are complete.
        """
        return self._call("Unlock_all", _unlock_all, 0)

    def Flush_all(self) -> Coroutine[Any, Any, None]:
        """`Flush` every rank that this one has an open epoch on, with the same errors.

        If cancelled, the operations continue and still use their buffers.
        """
        return self._call("Flush_all", _flush_all, True)

    def Flush_local_all(self) -> Coroutine[Any, Any, None]:
        """`Flush_local` every rank that this one has an open epoch on, with the same errors.

        If cancelled, the operations continue and still use their buffers.
        """
        return self._call("Flush_local_all", _flush_all, False)

    def Sync(self) -> Coroutine[Any, Any, None]:
        """Order this rank's own loads and stores to its window, and serve other ranks' requests.

        It polls in some calls, so a loop that calls it while it waits for a value in the window
        will see that value.

        If cancelled, it has still taken effect.
        """
        return self._call("Sync", _sync, 0)


def _new_fence(win: WinOperations, window: WindowState, modes: int) -> Coroutine[Any, Any, None]:
    global last_fence
    coroutine: Any = last_fence
    last_fence = None
    if coroutine is None or objects.references(coroutine) != 1:
        coroutine = FenceCoroutine.__new__(FenceCoroutine)
    coroutine.setup(win, window, modes)
    typed: Coroutine[Any, Any, None] = coroutine
    return typed


def _next_fence(window: WindowState) -> Any:
    return window.comm._call("Fence", BARRIER, 0, False, None, None, None, None)


def _is_exclusive(window: WindowState, lock_type: Any) -> bool:
    kind = ints.small_int(lock_type, 0)
    if kind in (EXCLUSIVE, SHARED):
        return kind == EXCLUSIVE
    given = integer(lock_type, f"{window.call('Lock')}: lock_type", ErrorClass.LOCKTYPE)
    if given not in (LOCK_EXCLUSIVE, LOCK_SHARED):
        raise ArgumentValueError(
            f"{window.call('Lock')}: lock_type is {given}; give LOCK_EXCLUSIVE or LOCK_SHARED",
            ErrorClass.LOCKTYPE,
        )
    return given == LOCK_EXCLUSIVE


# The first steps of the calls; see `WinCall`.


def _lock(window: WindowState, name: str, call: WinCall) -> Any:
    modes, exclusive = check_assertion(window, name, call.target), _is_exclusive(window, call.op)
    queue = window.queue_of(name, "rank", call.rank)
    check_closed(window, name, FENCE | START | LOCK_ALL)
    if queue is None:
        return window.yield_if_due()
    if queue.lock is not None:
        raise _locked_twice(window, queue)
    return take_locks(window, name, queue.rank, queue.rank + 1, exclusive, modes)


def _lock_all(window: WindowState, name: str, call: WinCall) -> Any:
    modes = check_assertion(window, name, call.target)
    check_closed(window, name, FENCE | START | LOCK)
    window.locked_all = True
    return take_locks(window, name, 0, window.context.size, False, modes)


def _unlock(window: WindowState, name: str, call: WinCall) -> Any:
    queue = window.queue_of(name, "rank", call.rank)
    check_closed(window, "Unlock", LOCK_ALL)
    if queue is None:
        return window.yield_if_due()
    if queue.lock is None or not queue.accessible:
        raise window.sync_error("Unlock", f"rank {queue.rank} is not locked")
    queue.poll_operations(True)
    end = window.release_lock("Unlock", queue)
    return window.yield_if_due() if end is None else window.finish("Unlock", [end], [queue])


def _unlock_all(window: WindowState, name: str, call: WinCall) -> Any:
    if not (window.locked_all and window.queue(0).accessible):
        raise window.sync_error("Unlock_all", "Lock_all has opened no epoch")
    window.locked_all = False
    ends: list[Operation] = []
    for queue in window.queues:
        if not ends:
            queue.poll_operations(True)
        end = window.release_lock("Unlock_all", queue)
        if end is not None:
            ends.append(end)
    return window.finish("Unlock_all", ends, window.queues) if ends else window.yield_if_due()


def _flush_all(window: WindowState, name: str, call: WinCall) -> Any:
    remote = call.rank is True
    if not (window.locks or window.fenced or window.started is not None):
        raise window.sync_error(name, "no rank is locked")
    busy = []
    for queue in window.queues:
        # Skip targets whose lock another task still waits for: its holder may be waiting for ours.
        waits_for_lock = queue.lock is not None and not queue.accessible
        if not waits_for_lock and (not queue.idle or (remote and queue.unconfirmed)):
            busy.append(queue)
    if busy:
        return window.flush(name, busy, remote)
    fence()  # direct writes must be visible before any later load
    return window.yield_if_due()


def _sync(window: WindowState, name: str, call: WinCall) -> Any:
    fence()  # the program's stores to the window, before its later loads
    window.syncs += 1
    if window.syncs % SYNCS_PER_POLL == 0:
        window.engine.poll_now()
    return window.yield_if_due()


def _post(window: WindowState, name: str, call: WinCall) -> Any:
    modes, ranks = check_assertion(window, name, call.target), ranks_of(window, name, call.rank)
    check_closed(window, name, EXPOSURE)
    window.posted = ranks
    if not modes & NOCHECK:
        for rank in ranks:
            window.queue(rank).signal(name, POST)
    return window.yield_if_due()


def _start(window: WindowState, name: str, call: WinCall) -> Any:
    modes, ranks = check_assertion(window, name, call.target), ranks_of(window, name, call.rank)
    check_closed(window, name, FENCE | START | LOCK)
    waiting = wait_for_notices(window, name, POST, [] if modes & NOCHECK else ranks)
    fenced, window.fenced, window.started = window.fenced, False, ranks
    if waiting is not None:
        return _wait_for_posts(window, waiting, ranks, modes, fenced)
    _start_access(window, ranks, modes)
    return None


async def _wait_for_posts(
    window: WindowState, waiting: Operation, ranks: list[int], modes: int, fenced: bool
) -> None:
    try:
        await wait_and_check(waiting)
    except BaseException:
        _undo_start(window, fenced)
        raise
    _start_access(window, ranks, modes)


def _undo_start(window: WindowState, fenced: bool) -> None:
    window.fenced, window.started = fenced, None


def _start_access(window: WindowState, ranks: list[int], modes: int) -> None:
    _check_not_freed(window, "Start")
    for rank in ranks:
        if not modes & NOCHECK:
            window.handler.use_notice(rank, POST)
        window.queue(rank).accessible = True


def _wait(window: WindowState, name: str, call: WinCall) -> Any:
    ranks = _exposed_to(window, name)
    waiting = wait_for_notices(window, name, COMPLETE, ranks)
    if waiting is not None:
        return _wait_for_completes(window, waiting, ranks)
    _end_exposure(window, ranks)
    return True


async def _wait_for_completes(window: WindowState, waiting: Operation, ranks: list[int]) -> bool:
    try:
        await wait_and_check(waiting)
    except MPIError:
        _drop_lost_origins(window, ranks)
        raise
    _end_exposure(window, ranks)
    return True


def _complete(window: WindowState, name: str, call: WinCall) -> Any:
    ranks = window.started
    if ranks is None or (ranks and not window.queue(ranks[0]).accessible):
        raise window.sync_error("Complete", "Start has opened no epoch")
    window.started = None
    ends: list[Operation] = []
    busy = []
    for rank in ranks:
        queue = window.queue(rank)
        queue.accessible = False
        if not ends:
            queue.poll_operations(True)
        end = queue.complete()
        if end is not None:
            ends.append(end)
            if not queue.idle:
                busy.append(queue)
    return window.finish("Complete", ends, busy) if ends else window.yield_if_due()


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
        for rank in ranks:
            window.handler.use_notice(rank, COMPLETE)


def _is_lost(window: WindowState, rank: int) -> bool:
    return rank in window.handler.departed or not window.handler.is_present(rank)


def _drop_lost_origins(window: WindowState, ranks: list[int]) -> None:
    """Keep the exposure epoch open only for the origins that may still call `Complete`.

    Otherwise a later epoch would count their notices.
    """
    if window.posted is ranks and not window.freed:
        left = []
        for rank in ranks:
            if window.handler.has_notice(rank, COMPLETE):
                window.handler.use_notice(rank, COMPLETE)
            elif not _is_lost(window, rank):
                left.append(rank)
        window.posted = left or None
