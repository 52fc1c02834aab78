"""`ThreadCall`: the future of a call that another thread has submitted to the rank's loop."""

import asyncio
import concurrent.futures
import contextlib
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any


class ThreadCall(concurrent.futures.Future[Any]):
    """Either `cancel` succeeds and the call is cancelled, or the future gets the call's outcome.

    Each step of the call runs under a lock that `cancel` takes too. Without it a receive could
    take its message for a future that had just been cancelled.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop, function: Callable[[], Any]) -> None:
        super().__init__()
        self._loop = loop
        self._step = threading.RLock()
        self._told = False
        self._task: asyncio.Task[None]
        loop.call_soon_threadsafe(self._start, function)

    def cancel(self) -> bool:
        with self._step:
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
        if not self._told:
            self._told = True
            self._task.cancel()

    def _on_end(self, task: "asyncio.Task[None]") -> None:
        if super().cancel():
            self.set_running_or_notify_cancel()

    @types.coroutine
    def _drive(self, call: Coroutine[Any, Any, Any]) -> Generator[Any, None, None]:
        thrown: BaseException | None = None
        while True:
            with self._step:
                if self.cancelled() and not self._told:
                    self._told, thrown = True, asyncio.CancelledError()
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
