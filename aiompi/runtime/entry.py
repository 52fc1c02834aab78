"""The ways into and out of a job."""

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
from typing import Any, ParamSpec, TypeVar, overload

import uvloop

from aiompi.comm.base import current_rank, simulated_rank
from aiompi.comm.communicator import COMM_WORLD, Intracomm
from aiompi.counters import flatten, reset_counters
from aiompi.diagnostics.unawaited import explain_misplaced_await
from aiompi.errors import ArgumentTypeError, MPIError
from aiompi.runtime.session import Session, counts
from aiompi.runtime.threads import ThreadCall

P = ParamSpec("P")
T = TypeVar("T")

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_locks: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Lock]
_locks = weakref.WeakKeyDictionary()
_displaced: dict[int, Any] = {}
"""The signal handlers that `run` has replaced."""


def _one_at_a_time() -> asyncio.Lock:
    return _locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())


async def _join(allow_pickle: bool) -> tuple[Session, bool]:
    """The current session, and whether this call began it."""
    async with _one_at_a_time():
        session = Session.current
        if session is None:
            session = Session(allow_pickle)
            await session.open()
            return session, True
        _move_here(session)
        return session, False


def _move_here(session: Session) -> None:
    """Take the session over from a loop that has stopped."""
    loop = session.rank.engine.loop
    if loop is not asyncio.get_running_loop() and not session.rank.closed:
        if loop is not None and loop.is_running():
            raise MPIError(
                "this process has joined its job on another thread's event loop; "
                "use aiompi.from_thread to reach it"
            )
        session.attach()


async def join(*, allow_pickle: bool = True) -> Intracomm:
    """Join the job, once every rank does, and return ``COMM_WORLD``. Joining twice is harmless.

    ``allow_pickle=False`` refuses pickled objects in both directions. If this is cancelled, the
    rank has not joined.
    """
    if simulated_rank.get() or Session.current:
        await asyncio.sleep(0)  # or a loop of these calls would let no other task run
    rank = simulated_rank.get() or (await _join(allow_pickle))[0].rank
    rank.codec.allow_pickle &= allow_pickle
    return COMM_WORLD


async def leave() -> None:
    """Flush every started send, and leave the job. Without a join it does nothing.

    It waits only while a live peer may still take a message. This rank's other pending operations
    fail. If it is cancelled, it goes on flushing for at most the grace period, and leaves.
    """
    session = Session.current
    if simulated_rank.get() is None and session is not None:
        _move_here(session)
        await _leave(session, None)
    else:
        await asyncio.sleep(0)


def _is_interruption(cause: BaseException | None) -> bool:
    """A `CancelledError` that only escaped from something awaited is an error like any other."""
    if isinstance(cause, asyncio.CancelledError):
        task = asyncio.current_task()
        return task is None or task.cancelling() > 0
    return isinstance(cause, KeyboardInterrupt)


async def _leave(session: Session, cause: BaseException | None) -> None:
    explain_misplaced_await(cause)
    interrupted = _is_interruption(cause)
    forgotten = session.forgotten
    task, forgotten.task = forgotten.task, None
    if forgotten.cancelled_task and task is not None:
        task.uncancel()
    exits_well = isinstance(cause, SystemExit) and cause.code in (0, None)
    failed = forgotten.error is not None or not (cause is None or exits_well or interrupted)
    if session.rank.checkpoint is not None:
        grace = session.settings.grace if interrupted else None
        await session.rank.checkpoint.finish(0 if failed else grace)
    if failed and (isinstance(cause, GeneratorExit) or session.rank.peer_table.leaving):
        session.leave_without_loop(failed=True)  # it may not await, or must not wait for a leave
    else:
        async with _one_at_a_time():
            if Session.current is session:
                await (session.fail() if failed else session.leave(hurried=interrupted))
    error, forgotten.error = forgotten.error, None
    if error is not None:
        raise error from (None if interrupted else cause)


@contextlib.asynccontextmanager
async def world(*, allow_pickle: bool = True) -> AsyncIterator[Intracomm]:
    """`join` for the block and `leave` after it, unless the rank had joined before.

    If an exception ends the block, the other ranks see this one as dead. The exception is raised
    once the completed sends have been flushed, which takes at most the grace period.
    """
    rank, began = simulated_rank.get(), False
    if rank is None:
        session, began = await _join(allow_pickle)
        rank = session.rank
    if not began:
        codec = rank.codec
        allowed, codec.allow_pickle = codec.allow_pickle, codec.allow_pickle and allow_pickle
        try:
            yield COMM_WORLD
        finally:
            codec.allow_pickle = allowed
        return
    session.forgotten.task = asyncio.current_task()
    try:
        yield COMM_WORLD
    except BaseException as cause:
        await _leave(session, cause)
        raise
    await _leave(session, None)


def run(
    main: Callable[..., Awaitable[T]],
    *args: Any,
    allow_pickle: bool = True,
    handle_signals: bool = True,
) -> T:
    """Run ``main(comm, *args)`` on uvloop, inside `world`, and return its result.

    SIGINT and SIGTERM cancel ``main``; if the cancellation ends it, this raises
    `KeyboardInterrupt` or ``SystemExit(143)``. A second signal raises that at once.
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
    endings: list[BaseException] = []

    def on_signal(number: int, frame: object) -> None:
        endings.append(KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number))
        if len(endings) > 1:
            raise endings[-1]
        task.get_loop().call_soon_threadsafe(task.cancel)

    _restore_handlers_after_fork()
    _displaced.update({number: signal.signal(number, on_signal) for number in numbers})
    try:
        yield
    except asyncio.CancelledError:
        if endings:
            raise endings[0] from None
        raise
    finally:
        if numbers:
            _restore_handlers()


def _restore_handlers() -> None:
    while _displaced:
        number, handler = _displaced.popitem()
        # None stands for a handler that was set outside Python, and can't be put back.
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


@functools.cache
def _restore_handlers_after_fork() -> None:
    """A forked child has no ``main`` to cancel: with our handler it would ignore `terminate`."""
    forking = threading.local()

    def hold() -> None:
        # Python forgets a signal that reaches the child before these hooks have run.
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_displaced))

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def in_child() -> None:
        _restore_handlers()
        release()

    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=in_child)


@overload
def from_thread(
    function: Callable[P, Coroutine[Any, Any, T]], /, *args: P.args, **keywords: P.kwargs
) -> "concurrent.futures.Future[T]": ...
@overload
def from_thread(
    function: Callable[P, T], /, *args: P.args, **keywords: P.kwargs
) -> "concurrent.futures.Future[T]": ...
def from_thread(
    function: Callable[..., Any], /, *args: Any, **keywords: Any
) -> "concurrent.futures.Future[Any]":
    """From another thread: call ``function`` on the rank's loop, and await what it returns.

    Calls start in the order in which they were submitted. Cancelling the future cancels the call.
    """
    loop = COMM_WORLD._known().engine.loop
    if isinstance(function, Coroutine):
        function.close()
    if not callable(function):
        raise ArgumentTypeError(
            "give from_thread the method, then its arguments, without calling it"
        )
    if loop is None or loop is asyncio._get_running_loop():
        raise MPIError("from_thread is for other threads; on the rank's own loop, await the call")
    return ThreadCall(loop, functools.partial(function, *args, **keywords))


def stats(*, reset: bool = False) -> dict[str, int]:
    """This rank's counters since it joined, under the keys ``<transport>.<kind>.<counter>``.

    One that a transport can't have is -1. With ``reset``, the next call counts from this one.
    """
    rank = current_rank()
    found = counts(rank) if rank is not None else flatten(Session.last_counters)
    if reset:
        reset_counters(Session.last_counters if rank is None else rank.connections.counters)
    return found
