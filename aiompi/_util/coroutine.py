# cython: unraisable_tracebacks=False
"""The coroutines that methods return in place of those of an ``async def``.

An `InlineCoroutine` is for speed: most calls complete in their first step, and an ``async def``
would make three objects for that step. Each of its steps holds the engine lock, and `locked` gives
that to any other coroutine.

A `CallCoroutine` is for a call that takes effect before it is awaited. Collective calls match in
the order in which they are called, so a method takes the call's number at once. An ``async def``
would take it only at its first step, in whatever order the tasks start, and would run no clean-up
if it was cancelled before that step.
"""

import asyncio
import importlib
import warnings
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from aiompi.errors import misplaced_await
from aiompi.leaf import lock, objects
from aiompi.leaf.loops import running_loop

T = TypeVar("T")
Cleanup = Callable[[], object]


class InlineCoroutine:
    """Its first step is `_begin`. It needs an inner coroutine only if that can't complete the call.

    A subclass must not override ``__next__``, which a compiled ``await`` does not call.
    """

    def _setup(self, name: str) -> None:
        """This takes the place of ``__init__``. ``name`` is the public method, for messages."""
        self._name = name
        self._awaited = self._started = False
        self._inner: Any = None

    def _begin(self) -> Any:
        """Return the call's result, or set ``_inner`` to the coroutine that does the rest."""

    def _cancel_unstarted(self) -> None:
        """It was cancelled, closed or dropped before its first step."""

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        """The loop that is to `close` it if it is dropped during another call, if there is one."""
        return None

    def _needs_close(self) -> bool:
        return not self._started

    def _start(self) -> None:
        if self._started:
            raise RuntimeError("cannot reuse already awaited coroutine")
        self._started = True

    def __repr__(self) -> str:
        return f"<coroutine {self._name}(...)>"

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__"):
            return self._name
        if name in ("cr_running", "cr_suspended"):  # for `inspect.getcoroutinestate`
            return name == "cr_suspended" and self._inner is not None
        if name == "cr_state":  # which that reads from Python 3.15 on
            if self._inner is not None:
                return "CORO_SUSPENDED"
            return "CORO_CLOSED" if self._started else "CORO_CREATED"
        if name == "cr_frame":
            return None
        raise AttributeError(misplaced_await(self._name, name))

    def __await__(self) -> Any:
        self._awaited = True
        return self

    def __iter__(self) -> Any:
        if not self._awaited:  # otherwise `list(comm.allgather(x))` would run the call, and give []
            self.close()
            raise TypeError(f"{self._name}(...) must be awaited before its result is iterated over")
        return self

    def __next__(self) -> Any:
        lock.enter()
        try:
            value = _step(self)
            if value is self:
                return self._inner.send(None)
        finally:
            lock.leave()
        raise StopIteration(value)

    def send(self, value: None) -> Any:
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if self._inner is None:
            self.close()
            raise error if value is None else value
        with lock.held:
            return self._inner.throw(error if value is None else value)

    def close(self) -> None:
        with lock.held:
            if self._inner is not None:
                self._inner.close()
            elif not self._started:
                self._started = True
                self._cancel_unstarted()

    def __del__(self) -> None:
        if not self._needs_close():
            return
        started, loop = self._started, self._find_loop()
        if lock.is_free():
            self.close()
        elif loop is not None and not loop.is_closed():  # this may be in the middle of a call
            loop.call_soon_threadsafe(self.close)
        if not started:
            # `aiompi.diagnostics.unawaited` recognises this text, and fails the job.
            message = f"coroutine 'aiompi.{self._name}' was never awaited"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def _step(coroutine: InlineCoroutine) -> Any:
    """The call's result, or ``coroutine`` itself if its inner coroutine is to be resumed."""
    if coroutine._inner is None:
        InlineCoroutine._start(coroutine)
        value = coroutine._begin()
        if coroutine._inner is None:
            return value
    return coroutine


def _inner_of(coroutine: InlineCoroutine) -> Any:
    return coroutine._inner


def _enter() -> None:
    lock.enter()


def _leave() -> None:
    lock.leave()


objects.add_send_slot(InlineCoroutine, _step, _inner_of, _enter, _leave)


class LockedCoroutine(InlineCoroutine):
    """See `locked` and `with_asyncio`."""

    def __init__(self, body: Any, needs_loop: bool) -> None:
        self._setup(body.__name__)
        self._body = body
        self._needs_loop = needs_loop

    def _begin(self) -> Any:
        if self._needs_loop and lock.mode() == lock.BLOCKED:
            module = importlib.import_module("aiompi._util.private_loop")
            return module.run_on_private_loop(locked(self._body))
        self._inner = self._body
        return None

    def _cancel_unstarted(self) -> None:
        self._body.close()

    def _needs_close(self) -> bool:
        return False  # the body warns if it was never awaited


def locked(coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """``coroutine``, with the engine lock held during each of its steps."""
    wrapped: Any = coroutine
    if type(coroutine).__name__ == "coroutine":  # Python's or Cython's; ours have the lock
        wrapped = LockedCoroutine(coroutine, False)
    typed: Coroutine[Any, Any, T] = wrapped
    return typed


def with_asyncio(coroutine: Coroutine[Any, Any, T]) -> Coroutine[Any, Any, T]:
    """As `locked`, for a coroutine that uses asyncio. In a blocking call it gets a private loop."""
    wrapped: Any = LockedCoroutine(coroutine, True)
    typed: Coroutine[Any, Any, T] = wrapped
    return typed


class CallCoroutine(InlineCoroutine):
    """Runs ``body()`` like a coroutine, and cleans up however it ends. See `call_coroutine`."""

    def __init__(
        self,
        name: str,
        body: Callable[[], Coroutine[Any, Any, Any]],
        cleanups: Iterable[Cleanup],
        if_unstarted: Cleanup | None,
    ) -> None:
        self._setup(name)
        self._body = body
        self._cleanups: list[Cleanup] | None = list(cleanups)
        self._if_unstarted = if_unstarted
        self._loop = running_loop()

    def _setup(self, name: str) -> None:
        InlineCoroutine._setup(self, name)
        self._cleanups = None

    def _begin(self) -> None:
        self._inner = _with_cleanups(self._body, self._cleanups) if self._cleanups else self._body()

    def _cancel_unstarted(self) -> None:
        if self._if_unstarted is not None:
            self._if_unstarted()

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        return self._loop

    def _needs_close(self) -> bool:
        return not self._started or bool(self._cleanups)

    def close(self) -> None:
        with lock.held:
            try:
                InlineCoroutine.close(self)
            finally:
                _run_all(self._cleanups)


async def _with_cleanups(body: Callable[[], Awaitable[Any]], cleanups: list[Cleanup]) -> Any:
    try:
        value = await body()
    except GeneratorExit:
        raise  # this may be the garbage collector's thread, so `close` runs them
    except BaseException:
        _run_all(cleanups)
        raise
    _run_all(cleanups)
    return value


def _run_all(cleanups: list[Cleanup] | None) -> None:
    while cleanups:
        cleanups.pop(0)()


def call_coroutine(
    name: str,
    body: Callable[[], Coroutine[Any, Any, T]],
    *cleanups: Cleanup,
    if_unstarted: Cleanup | None = None,
) -> Coroutine[Any, Any, T]:
    """The coroutine for a call that has begun already.

    Args:
        name: The public method, for messages.
        body: Makes the coroutine that does the rest of the call.
        cleanups: Each is called once when the call ends, even if ``body`` never ran.
        if_unstarted: Called first if the call is cancelled, closed or dropped before ``body`` ran.
    """
    coroutine: Any = CallCoroutine(name, body, cleanups, if_unstarted)
    typed: Coroutine[Any, Any, T] = coroutine
    return typed


def multiphase(
    body: Callable[[], Coroutine[Any, Any, T]], *phases: Coroutine[Any, Any, Any]
) -> Coroutine[Any, Any, T]:
    """The coroutine for a call whose ``body`` awaits ``phases``, which are collective calls.

    It has the name of the first. However it ends, it cancels the phases that are left, so that no
    other rank waits in them.
    """
    first: Any = phases[0]
    return call_coroutine(first.__name__, body, *[phase.close for phase in phases])
