"""The public calls that join and leave a job, and `stats`."""

import asyncio
import concurrent.futures
import contextlib
import functools
import inspect
import os
import signal
import threading
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator
from typing import Any, TypeVar

import uvloop

from aiompi._util.coroutine import with_asyncio
from aiompi._util.introspection import entry_point
from aiompi._util.shared_lock import SharedLock
from aiompi.comm.base import current_rank, simulated_rank
from aiompi.comm.communicator import COMM_WORLD, Intracomm
from aiompi.comm.environment import THREAD_MULTIPLE, Query_thread
from aiompi.counters import flatten, reset_counters
from aiompi.diagnostics.unawaited import explain_misplaced_await
from aiompi.errors import ArgumentTypeError, ArgumentValueError, MPIError
from aiompi.leaf import lock
from aiompi.runtime.session import Session, counts

T = TypeVar("T")

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_join_lock = SharedLock()
"""Held while a task joins or leaves."""
os.register_at_fork(after_in_child=lambda: setattr(_join_lock, "released", None))
_previous_handlers: dict[int, Any] = {}
"""The signal handlers that `run` has replaced."""


class Users:
    """What keeps a rank in its job: `join` or `world`, and each open `aiompi.Session`."""

    world = False
    sessions = 0


_users: "weakref.WeakKeyDictionary[Session, Users]" = weakref.WeakKeyDictionary()


async def hold_job() -> Session:
    """Join the job for an `aiompi.Session`. `release_job` undoes it."""
    session = (await with_asyncio(_join(True, for_world=False)))[0]
    _users[session].sessions += 1
    return session


async def release_job(session: Session) -> None:
    """Leave the job, if only that `aiompi.Session` kept this rank in it."""
    users = _users[session]
    users.sessions -= 1
    if Session.current is session and not (users.world or users.sessions):
        await leave()


async def _join(allow_pickle: bool, for_world: bool = True) -> tuple[Session, bool]:
    """The current session, and whether this call began it."""
    async with _join_lock:
        session, began = Session.current, Session.current is None
        if session is None:
            session = Session(allow_pickle)
            await session.open()
        else:
            session.rank.engine.drive_from_running_loop()
        _users.setdefault(session, Users()).world |= for_world
        return session, began


async def join(*, allow_pickle: bool = True) -> Intracomm:
    """Join the job, and wait until every rank has. Without a launcher, the job has one rank.

    Use it where `run` and `world` don't fit, as in a notebook. A second call returns the same
    world, and one `leave` ends it. After it, any event loop in any thread may make calls. A process
    may join again after it has left, if every rank does. No message carries over.

    Args:
        allow_pickle: If false, this rank neither sends nor loads pickles. A later call can't allow
            it again.

    Returns:
        ``COMM_WORLD``.

    Raises:
        MPIError: A setting is invalid, or a transport that was asked for is not available.
        ProcFailedError: A rank died before it had joined.

    If cancelled, the rank has not joined.
    """
    if simulated_rank.get() or Session.current:
        await asyncio.sleep(0)  # otherwise a loop of these calls would let no other task run
    rank = simulated_rank.get() or (await with_asyncio(_join(allow_pickle)))[0].rank
    rank.codec.allow_pickle &= allow_pickle
    return COMM_WORLD


async def leave() -> None:
    """Finish every send that was started, and leave the job. It does nothing if not joined.

    It waits for as long as a living peer may still receive a message. This rank's other pending
    operations fail. On the other ranks, operations that need this one raise `PeerLeftError`.
    Messages that were never received are logged to the ``aiompi`` logger.

    While a `Session` is open, the rank stays, and leaves when the last one is finalized.

    A program that ends without this call leaves at exit. Sends that have not completed then get
    only the grace period, ``AIOMPI_GRACE``.

    Raises:
        MPIError: An aiompi call was never awaited, or the ranks' collective calls did not match.
            The rank has left all the same.

    If cancelled, it goes on sending for at most the grace period, and then leaves.
    """
    session = Session.current
    if simulated_rank.get() is None and session is not None:
        users = _users.setdefault(session, Users())
        users.world = False
        if not users.sessions:
            await with_asyncio(_leave(session, None))
            return
    await asyncio.sleep(0)


def _is_interruption(cause: BaseException | None) -> bool:
    """Whether the task was cancelled or interrupted. Any other `CancelledError` is an error."""
    if isinstance(cause, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(cause, KeyboardInterrupt)


async def _leave(session: Session, cause: BaseException | None) -> None:
    explain_misplaced_await(cause)
    interrupted = _is_interruption(cause)
    unawaited_calls = session.unawaited_calls
    task, unawaited_calls.task = unawaited_calls.task, None
    if unawaited_calls.cancelled_task and task is not None:
        task.uncancel()
    is_clean_exit = isinstance(cause, SystemExit) and cause.code in (0, None)
    failed = unawaited_calls.error is not None or not (
        cause is None or is_clean_exit or interrupted
    )
    if session.rank.checkpoint is not None:
        grace = session.settings.grace if interrupted else None
        await session.rank.checkpoint.finish(0 if failed else grace)
    if failed and (isinstance(cause, GeneratorExit) or session.rank.peer_table.leaving):
        session.leave_without_loop(failed=True)  # it can't await, or is already leaving
    else:
        async with _join_lock:
            if Session.current is session:
                await (session.fail() if failed else session.leave(limited=interrupted))
    error, unawaited_calls.error = unawaited_calls.error, None
    if error is not None:
        raise error from (None if interrupted else cause)


@contextlib.asynccontextmanager
async def world(*, allow_pickle: bool = True) -> AsyncIterator[Intracomm]:
    """`join` the job for an ``async with`` block, and `leave` it afterwards.

    Use it on a loop that is already running. If the rank had joined before, it does not leave. How
    the block ends decides what the other ranks see:

    - It ends normally or by ``sys.exit(0)``: as for `leave`.
    - It is cancelled or interrupted: the same, but sends get at most ``AIOMPI_GRACE`` seconds.
    - Any other exception: the others get `ProcFailedError`. Completed sends, buffered ones too, are
      flushed for at most ``AIOMPI_GRACE`` seconds. Then the exception is raised.

    Args:
        allow_pickle: If false, this rank neither sends nor loads pickles. An inner block can't
            allow it again.

    Yields:
        ``COMM_WORLD``.

    Raises:
        MPIError: As for `join` and `leave`. An aiompi call that is dropped without ``await``
            cancels the block, and is raised as this error.
    """
    rank, began = simulated_rank.get(), False
    if rank is None:
        session, began = await with_asyncio(_join(allow_pickle))
        rank = session.rank
    if not began:
        codec = rank.codec
        allowed, codec.allow_pickle = codec.allow_pickle, codec.allow_pickle and allow_pickle
        try:
            yield COMM_WORLD
        finally:
            codec.allow_pickle = allowed
        return
    if lock.mode() == lock.ON_LOOP:
        session.unawaited_calls.task = asyncio.current_task()
    try:
        yield COMM_WORLD
    except BaseException as cause:
        await with_asyncio(_leave(session, cause))
        raise
    await with_asyncio(_leave(session, None))


def run(
    main: Callable[..., Awaitable[T]],
    *args: Any,
    allow_pickle: bool = True,
    handle_signals: bool = True,
) -> T:
    """Join the job, run ``main(comm, *args)`` on a new uvloop event loop, and leave.

    ``comm`` is ``COMM_WORLD``. `world` says what the other ranks see if ``main`` raises or is
    cancelled. An error is raised without waiting for the threads of `asyncio.to_thread`.

    Args:
        main: An ``async def`` function.
        *args: More arguments for ``main``.
        allow_pickle: If false, this rank neither sends nor loads pickles.
        handle_signals: If true, and this is the main thread, SIGINT and SIGTERM cancel ``main``.
            Its ``finally`` blocks then run, and can still communicate.

    Returns:
        The result of ``main``.

    Raises:
        KeyboardInterrupt: SIGINT cancelled ``main``. A second signal raises this at once, even
            while ``main`` blocks its loop.
        SystemExit: The same for SIGTERM, with status 143.
        MPIError: An event loop is already running in this thread; or as for `world`.
    """
    if isinstance(main, Coroutine):
        main.close()
    if not callable(main):
        raise ArgumentTypeError(f"give run the function itself, as in run(main), not {main!r}")
    if asyncio._get_running_loop() is not None:
        raise MPIError("an event loop is running here; use `async with aiompi.world() as comm`")

    async def joined() -> T:
        async with world(allow_pickle=allow_pickle) as comm:
            result = main(comm, *args)
            if not inspect.isawaitable(result):
                raise ArgumentTypeError(f"{main!r} must be an `async def` function")
            return await result

    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        loop = runner.get_loop()
        task = loop.create_task(joined(), name="main")
        on_main_thread = threading.current_thread() is threading.main_thread()
        with _cancel_on_signals(task, SIGNALS if handle_signals and on_main_thread else ()):
            try:
                return loop.run_until_complete(task)
            except BaseException:
                # Closing the runner joins its executor's threads, and the error must not wait for
                # them. So it gets one without threads; the interpreter joins the others at exit.
                loop.set_default_executor(concurrent.futures.ThreadPoolExecutor())
                raise


@contextlib.contextmanager
def _cancel_on_signals(task: "asyncio.Task[Any]", numbers: tuple[int, ...]) -> Iterator[None]:
    exits: list[BaseException] = []

    def on_signal(number: int, frame: object) -> None:
        exits.append(KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number))
        if len(exits) > 1:
            raise exits[-1]
        task.get_loop().call_soon_threadsafe(task.cancel)

    _restore_handlers_after_fork()
    _previous_handlers.update({number: signal.signal(number, on_signal) for number in numbers})
    try:
        yield
    except asyncio.CancelledError:
        if exits:
            raise exits[0] from None
        raise
    finally:
        if numbers:
            _restore_handlers()


def _restore_handlers() -> None:
    while _previous_handlers:
        number, handler = _previous_handlers.popitem()
        # None stands for a handler that was set outside Python, and can't be put back.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _restore_handlers_after_fork() -> None:
    """A forked child has no ``main`` to cancel: with our handler it would ignore `terminate`."""
    forking = threading.local()

    def hold() -> None:
        # Python forgets a signal that reaches the child before these hooks have run.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_previous_handlers))

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        _restore_handlers()
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)


@entry_point
def stats(*, reset: bool = False) -> dict[str, int]:
    """This rank's message counters since it last joined. They can still be read after it leaves.

    A key is ``<transport>.<kind>.<counter>``, such as ``shm.p2p.sends``. The kinds are ``p2p``,
    ``coll`` and ``rma``. A collective counts the messages of its algorithm. The counters are:

    - ``sends``, ``bytes``: messages sent, and their payload. An object counts as encoded.
    - ``headers``: envelopes, replies and notices sent.
    - ``data_buffers``: frames sent with payload.
    - ``single_copy_sends``, ``single_copy_bytes``: sends copied directly between the buffers.
    - ``header_retries``, ``buffer_retries``: envelopes and slices that found no room at first.
    - ``receives``, ``received_bytes``: messages received.

    Args:
        reset: If true, the next call counts from this one.

    Returns:
        The value of every counter. One that does not apply to a transport is -1.
    """
    rank = current_rank()
    found = counts(rank) if rank is not None else flatten(Session.last_counters)
    if reset:
        reset_counters(Session.last_counters if rank is None else rank.connections.counters)
    return found


async def Init() -> None:
    """MPI's name for `join`, which says what it raises.

    If cancelled, the rank has not joined.
    """
    await join()


async def Init_thread(required: int = THREAD_MULTIPLE) -> int:
    """`join` the job, and return the level of thread support.

    Args:
        required: A ``THREAD_`` constant. It is checked, and has no other effect.

    Returns:
        The value of `Query_thread`.

    If cancelled, the rank has not joined.
    """
    if required not in range(THREAD_MULTIPLE + 1):
        raise ArgumentValueError(f"Init_thread: required is {required!r}; give a THREAD_ constant")
    await join()
    return Query_thread()


async def Finalize() -> None:
    """MPI's name for `leave`. Unlike in MPI, the process may join again.

    If cancelled, it goes on sending for at most the grace period, and then leaves.
    """
    await leave()


def Is_initialized() -> bool:
    """Whether this rank has joined its job. As in MPI, it stays true once the rank has left."""
    return current_rank() is not None or Session.has_left


def Is_finalized() -> bool:
    """Whether this rank has left its job, and not joined again."""
    return current_rank() is None and Session.has_left
