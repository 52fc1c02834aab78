"""`Session`: the time that this process is in its job, from the join to the end of the leave."""

import asyncio
import atexit
import contextlib
import functools
import logging
import math
import os
import sys
import time
from _blake2 import blake2b
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from aiompi import bootstrap
from aiompi._util import syscalls
from aiompi._util.call_site import format_site
from aiompi._util.introspection import entry_point
from aiompi.bootstrap.environment import HOST_CPUS, PARENT_VARIABLE
from aiompi.collectives.unmatched import unnoticed_mismatch
from aiompi.comm.attributes import delete_attributes
from aiompi.comm.base import joined
from aiompi.comm.communicator import COMM_SELF, COMM_WORLD
from aiompi.config import Settings
from aiompi.core import progress
from aiompi.core.leave import LeaveOperation
from aiompi.core.operation import waiter_for
from aiompi.core.progress import ProgressEngine, is_oversubscribed
from aiompi.core.progress_thread import ProgressThread
from aiompi.core.rank import Rank
from aiompi.counters import Counters, flatten, new_counters
from aiompi.diagnostics import unawaited
from aiompi.errors import MPIError
from aiompi.leaf import lock
from aiompi.runtime.signal_handlers import defer_signal_handlers
from aiompi.runtime.wiring import watch_for_deadlocks, wire_rank
from aiompi.transports import selection
from aiompi.transports.table import PeerId

if TYPE_CHECKING:
    from aiompi.diagnostics.stall_report import RankReport

log = logging.getLogger("aiompi")

UNUSED_COUNTERS = {name: new_counters(name in ("shm", "ofi")) for name in selection.BUILT_IN}
EXIT_POLL_INTERVAL = 0.001
SLOW_FLUSH = 1.0
"""A failure whose flush takes this long is logged, since its exception is raised only after."""
SPIN_UNDER_QUOTA = 25e-6
"""About the CPU time of one sleep and wake-up."""
RINGS_PER_RANK, SMALLEST_DEFAULT_RING = 2 << 20, 16 << 10


def is_compiled() -> bool:
    """Whether the per-message modules run as compiled code."""
    return not str(progress.__file__).endswith(".py")


def describe_waits() -> "RankReport":
    """This rank's part of a stall report."""
    from aiompi.diagnostics.rank_report import describe_rank  # most jobs are never asked

    with lock.held:
        return describe_rank(None if Session.current is None else Session.current.rank)


def counts(rank: Rank) -> dict[str, int]:
    """The counters of ``rank``, with those of the built-in transports that it does not use."""
    return flatten(UNUSED_COUNTERS | rank.connections.counters)


def usable_cores() -> int:
    """The cores that this host's ranks share. The launcher may have bound each to a few."""
    if sys.platform != "linux":
        return os.cpu_count() or 1
    if listed := os.environ.get(HOST_CPUS):  # our parent may be a wrapper, which is bound too
        return len(listed.split())
    return len(os.sched_getaffinity(0) | os.sched_getaffinity(os.getppid()))


def default_ring_size(local_size: int) -> int:
    """Smaller on a host with many ranks, whose rings would grow with the square of their number."""
    size = Settings().ring_size
    while size > SMALLEST_DEFAULT_RING and size * (local_size - 1) > RINGS_PER_RANK:
        size //= 2
    return size


@functools.cache
def warn_once(message: str) -> None:
    """Log ``message`` the first time."""
    log.warning(message)


class UnawaitedCalls:
    """Keeps the first forgotten call as ``error``, and cancels ``task``, which then raises it."""

    def __init__(self) -> None:
        self.error: MPIError | None = None
        self.task: asyncio.Task[Any] | None = None
        self.cancelled_task = False

    def handle(self, error: MPIError) -> bool:
        """An `aiompi.diagnostics.unawaited.Handler`."""
        if self.task is None or self.error is not None:
            log.error("%s", error)
        self.error = self.error or error
        if self.task is not None:
            self.task.get_loop().call_soon_threadsafe(self._cancel_task)
        return True

    def _cancel_task(self) -> None:
        if self.task is not None and not self.cancelled_task:
            self.cancelled_task = self.task.cancel()


class Session:
    """This process's `Rank`, connected to the launcher, the progress thread and the interpreter."""

    current: ClassVar["Session | None"] = None
    has_left: ClassVar[bool] = False
    last_counters: ClassVar[dict[str, list[Counters]]] = UNUSED_COUNTERS

    def __init__(self, allow_pickle: bool) -> None:
        settings = Settings.from_environment()
        if settings.algorithms:
            from aiompi.collectives.selection import parse_forced

            parse_forced(settings.algorithms)
        selection.check_names(settings.transports)
        self.launcher = launcher = bootstrap.current()
        if launcher.local_size < launcher.size and not settings.interface:
            settings = settings._replace(interface=("all",))
        quota = syscalls.cpu_quota()
        if launcher.local_size > quota and not os.environ.get("AIOMPI_SPIN"):
            # Polling uses up time that the other ranks need, even on a core that is idle.
            settings = settings._replace(spin=SPIN_UNDER_QUOTA)
        if not os.environ.get("AIOMPI_RING_SIZE"):
            settings = settings._replace(ring_size=default_ring_size(launcher.local_size))
        self.settings = settings
        job = int.from_bytes(blake2b(launcher.job.encode(), digest_size=8).digest())
        oversubscribed = is_oversubscribed(launcher.local_size, min(usable_cores(), quota))
        engine = ProgressEngine(None, settings.spin, oversubscribed)
        engine.host_cores = os.cpu_count() or 0
        engine.move_to_core = syscalls.move_to_core if sys.platform == "linux" else None
        self.rank = Rank(
            PeerId(job, launcher.rank),
            launcher.size,
            settings,
            engine,
            allow_pickle=allow_pickle,
            fetch_card=launcher.card,
            fetch_secret=functools.cache(launcher.secret),
            find_host=launcher.host,
        )
        self.rank.find_appnum = functools.cache(entry_point(launcher.appnum))
        wire_rank(self.rank)
        self.rank.peer_table.job, self.rank.peer_table.has_notices = job, launcher.brings_notices
        self.rank.notices, self.rank.read_notices = launcher, self._read_rank_exits
        self.unawaited_calls = UnawaitedCalls()
        self.progress_thread: ProgressThread | None = None
        self.stopped_for_fork = False

    async def open(self) -> None:
        """Start the transports, wait for the other ranks, and become the current session."""
        try:
            await self._start_transports()
            await self.launcher.enter(self.rank.connections.card(), describe_waits)
        except BaseException:
            self.rank.close("this rank could not join")
            raise
        install_process_hooks()
        Session.current = self
        self.launcher.before_failure = self._fail_if_stopped
        self.launcher.postpone = self.rank.engine.postpone
        joined[:] = [self.rank]
        COMM_WORLD._context, COMM_SELF._context = self.rank.world, self.rank.alone
        unawaited.install(self.unawaited_calls.handle)
        self.rank.engine.control_callbacks += [self._read_rank_exits, _restore_filter]
        self.attach()
        watch_for_deadlocks(self.rank, self.launcher)
        if self.settings.progress:
            self._start_progress_thread()
        if self.settings.stall_after or "span" in self.launcher.wanted:
            from aiompi.diagnostics.monitor import start_monitoring

            start_monitoring(self.rank, self.launcher)
        if PARENT_VARIABLE in os.environ:
            await self._connect_to_parent()

    def _start_progress_thread(self) -> None:
        try:
            self.progress_thread = ProgressThread(self.rank.engine)
        except (OSError, RuntimeError) as error:
            self.close(clean=False)
            raise MPIError(
                f"can't start the progress thread: {error}; AIOMPI_PROGRESS=off does without it"
            ) from error

    async def _connect_to_parent(self) -> None:
        from aiompi.dynamic.spawn import connect_to_parent

        try:
            await connect_to_parent(self.rank)
        except BaseException:
            self.close(clean=False)
            raise

    async def _start_transports(self) -> None:
        settings = self.settings
        if settings.interface:
            from aiompi.transports import interfaces  # a job on one host does without

            await interfaces.wait_for_link(settings.interface, settings.host_timeout)
        named = settings.transports
        others = named or selection.default_preference(self.rank.size, self.launcher.local_size)
        for name in dict.fromkeys(("self", *others)):
            try:
                transport = selection.create(name)
                if prepare := transport.preparation(settings):
                    await asyncio.to_thread(prepare)
                self.rank.connections.add_transport(transport)
            except (ImportError, OSError) as error:
                reason = f"transport {name!r} is not available: {error}"
                if isinstance(error, ImportError) and name == "shm":
                    reason = (
                        "aiompi was installed without a C compiler, so it has no shared memory "
                        "transport and no compiled fast path"
                    )
                if len(named) == 1 or isinstance(error, selection.RequiredTransportError):
                    raise MPIError(reason) from error
                if name == "ofi" and not named:
                    log.debug(reason)  # most clusters have no fabric
                elif self.launcher.rank == 0:
                    warn_once(f"{reason}; using the other transports")

    def attach(self) -> None:
        """Watch the transports and the launcher, from the running loop at first."""
        engine = self.rank.engine
        engine.detach()
        engine.attach(asyncio.get_running_loop())
        engine.watch(self.launcher.fileno())
        engine.call_later(0, self._read_rank_exits)

    def _read_rank_exits(self) -> None:
        for rank_exit in self.launcher.poll():
            self.rank.on_rank_exit(*rank_exit)

    async def leave(self, limited: bool) -> None:
        """Flush and close. Once cancelled, or if ``limited``, only for the grace period."""
        if self.rank.closed:
            self.close(clean=False)
            return
        try:
            delete_attributes(COMM_SELF, self.rank.alone)  # MPI's hook for clean-up at the end
        except Exception:
            log.exception("the delete callback of an attribute of COMM_SELF raised")
        await self._flush(LeaveOperation(self.rank), limited)
        if not limited and (error := unnoticed_mismatch(self.rank)) is not None:
            raise error

    async def fail(self) -> None:
        """Report this rank as dead, flush completed sends for the grace period, and close."""
        with contextlib.suppress(asyncio.CancelledError):  # the caller is about to raise the error
            await self._flush(self._announce_failure(), limited=True)

    def _announce_failure(self) -> LeaveOperation:
        self.launcher.announce_failure()
        explain = functools.partial(self._explain_flush, sys.exception())
        self.rank.engine.call_later(SLOW_FLUSH, explain)
        return LeaveOperation(self.rank, failed=True)

    def _explain_flush(self, error: BaseException | None) -> None:
        log.warning(
            "rank %d has failed%s, and waits up to %g s for its peers to take its completed sends",
            *(self.launcher.rank, f" with {error!r}" if error else "", self.settings.grace),
        )

    async def _flush(self, operation: LeaveOperation, limited: bool) -> None:
        async def until_done() -> None:
            while not operation.done:
                await waiter_for(operation, False)

        try:
            operation.begin()
            if not limited:
                await until_done()
        finally:
            try:
                async with asyncio.timeout(self.settings.grace):
                    await until_done()
            except TimeoutError:
                pass
            finally:
                self._end(operation)

    def leave_without_loop(self, failed: bool) -> None:
        """Flush for the grace period, and close. Unless ``failed``, completed sends get longer."""
        if self.rank.closed or (failed and self.rank.peer_table.leaving):
            self.close(clean=False)
            return
        self.rank.engine.detach()
        operation = self._announce_failure() if failed else LeaveOperation(self.rank)
        try:
            operation.begin()
            self._poll_until(operation, time.monotonic() + self.settings.grace)
            if not failed:
                operation.wait_only_for_completed()
                self._poll_until(operation, math.inf)
                if (error := unnoticed_mismatch(self.rank)) is not None:
                    log.error("rank %d ends with an error: %s", self.launcher.rank, error)
                    self.launcher.abort(1)  # at exit, an exception would not change the status
        finally:
            self._end(operation)

    def _fail_if_stopped(self) -> None:
        """An exception ends the program. Fail the rank, unless a loop in a thread still runs it."""
        with lock.held:
            if Session.current is self and not self.rank.engine.running_loops():
                self.leave_without_loop(failed=True)

    def _poll_until(self, operation: LeaveOperation, deadline: float) -> None:
        while not (operation.done or self.rank.closed) and time.monotonic() < deadline:
            if not self.rank.poll_thoroughly():
                time.sleep(EXIT_POLL_INTERVAL)
            lock.run_deferred_handlers()

    def _end(self, operation: LeaveOperation) -> None:
        operation.log_losses()
        self.close(clean=self.rank.failure is None and not operation.after_error)

    def close(self, clean: bool) -> None:
        """Stop at once. Unless ``clean``, the other ranks take it as this rank's death."""
        if Session.current is not self:
            return
        self._unregister()
        self.stop_progress_thread()
        self.rank.engine.set_check(None)
        self.rank.engine.on_wakeup = self.launcher.on_question = None
        Session.has_left = True
        Session.last_counters = UNUSED_COUNTERS | self.rank.connections.counters
        try:
            if "counts" in self.launcher.wanted:
                self.launcher.tell("counts", counts=flatten(self.rank.connections.counters, False))
            # Before the sockets close, so that the launcher hears of the cause before its effects.
            self.launcher.leave(clean=clean)
        finally:
            self.rank.close("this rank left the job")

    def stop_progress_thread(self) -> None:
        """From now on, only calls and their drivers advance the rank."""
        thread, self.progress_thread = self.progress_thread, None
        if thread is not None:
            thread.stop()

    def before_fork(self) -> None:
        """If the progress thread is the only other one, end it: Python warns of every thread."""
        thread = self.progress_thread
        if thread is not None and len(sys._current_frames().keys() - {thread.ident}) == 1:
            with lock.held:
                self.stop_progress_thread()
                self.stopped_for_fork = True
            thread.join()

    def after_fork(self) -> None:
        """In the parent: undo `before_fork`."""
        if self.stopped_for_fork:
            with lock.held:
                self.stopped_for_fork = False
                self.progress_thread = ProgressThread(self.rank.engine)

    def _unregister(self) -> None:
        Session.current = COMM_WORLD._context = COMM_SELF._context = None
        self.launcher.before_failure = self.launcher.postpone = None
        joined.clear()
        self.unawaited_calls.task = None
        unawaited.uninstall(self.unawaited_calls.handle)

    def report_lock_wait(self) -> None:
        """Say where the program's threads are. Another thread has the engine lock."""
        from aiompi.diagnostics.callers import thread_sites

        log.warning(
            "rank %d: a call has waited %g s for another thread, whose aiompi call is running the "
            "program's code, such as a finalizer or a request_from generator. If that code waits "
            "for this call, they are deadlocked.%s",
            *(self.launcher.rank, lock.LONG_WAIT),
            "".join(f"\n  a thread is at {format_site(site)}" for site in thread_sites(())),
        )

    def close_in_child(self) -> None:
        """After a fork: close the child's copies of the sockets, and nothing else."""
        self._unregister()
        if self.progress_thread is not None:
            self.progress_thread.close_pipe()
        self.rank.engine.close_in_child()
        self.rank.engine.transports = []
        self.rank.connections.finalize()


def _restore_filter() -> None:
    if lock.mode() != lock.BACKGROUND:  # the program may be in the middle of changing the filters
        unawaited.restore_filter()


@functools.cache
def install_process_hooks() -> None:
    """Handle a fork, signals, a long wait for the lock, and a program that ends without leaving."""
    atexit.register(leave_at_exit)
    os.register_at_fork(
        before=_in_session(Session.before_fork),
        after_in_parent=_in_session(Session.after_fork),
        after_in_child=_in_session(Session.close_in_child),
    )
    defer_signal_handlers()
    lock.on_long_wait.append(_in_session(Session.report_lock_wait))


def _in_session(method: Callable[[Session], None]) -> Callable[[], None]:
    return lambda: None if (session := Session.current) is None else method(session)


def leave_at_exit() -> None:
    """Leave the job, if the program has not."""
    with lock.held:
        session = Session.current
        if session is None:
            return
        if session.unawaited_calls.error is not None:
            session.launcher.abort(1)
        session.leave_without_loop(failed=getattr(sys, "last_value", None) is not None)
