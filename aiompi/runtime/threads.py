"""`from_thread`: how a thread starts a call on an event loop, and gets a future for it."""

import asyncio
import concurrent.futures
import contextlib
import functools
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any, ParamSpec, TypeVar, overload

from aiompi.comm.communicator import COMM_WORLD
from aiompi.errors import ArgumentTypeError, MPIError

P = ParamSpec("P")
T = TypeVar("T")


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
    """Call ``function`` on the rank's event loop, from another thread.

    That is the earliest loop that made a call and is still open. A thread can also await calls on
    a loop of its own, or use `aiompi.blocking`, which is much faster. ::

        aiompi.from_thread(comm.Allreduce, part, total, op=aiompi.SUM).result()

    Calls start in the order in which they were submitted, and don't wait for each other.

    Args:
        function: The method or function itself. If it returns a coroutine, that is awaited.
        *args: Its arguments.
        **keywords: Its keyword arguments.

    Returns:
        A future for the call's result or exception.

    Raises:
        MPIError: The rank has not joined its job, or this is the thread of the rank's own loop.

    If the future's ``cancel()`` returns True, the call is cancelled, and a receive has consumed no
    message. Otherwise the future gets the outcome.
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


class ThreadCall(concurrent.futures.Future[Any]):
    """The future of a `from_thread` call.

    Each step of the call runs under a lock that `cancel` takes too. Without it a receive could
    consume its message for a future that had just been cancelled.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> None:
        super().__init__()
        self._loop = loop
        self._step_lock = threading.RLock()
        self._cancel_sent = False
        self._task: asyncio.Task[None]
        loop.call_soon_threadsafe(self._start, function)

    def cancel(self) -> bool:
        with self._step_lock:
            cancelled = super().cancel()
        if cancelled:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._interrupt)
        return cancelled

    def _start(self, function: Callable[[], Any]) -> None:
        async def call() -> Any:
            result = function()
            return await result if asyncio.iscoroutine(result) else result

        async def run() -> None:
            await self._drive(call())

        self._task = self._loop.create_task(run())
        self._task.add_done_callback(self._on_end)

    def _interrupt(self) -> None:
        if not self._cancel_sent:
            self._cancel_sent = True
            self._task.cancel()

    def _on_end(self, task: "asyncio.Task[None]") -> None:
        if super().cancel():
            self.set_running_or_notify_cancel()

    @types.coroutine
    def _drive(self, call: Coroutine[Any, Any, Any]) -> Generator[Any, None, None]:
        thrown: BaseException | None = None
        while True:
            with self._step_lock:
                if self.cancelled() and not self._cancel_sent:
                    self._cancel_sent, thrown = True, asyncio.CancelledError()
                try:
                    awaited = call.send(None) if thrown is None else call.throw(thrown)
                except StopIteration as end:
                    if not self.cancelled():
                        self.set_result(end.value)
                    return
                except Exception as error:
                    if not self.cancelled():
                        self.set_exception(error)
                    return
            try:
                thrown = None
                yield awaited
            except BaseException as error:
                thrown = error
