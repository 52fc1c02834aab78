"""The thread in which a worker runs plain functions."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class LastingThread(Executor):
    """One thread, started on first use.

    Unlike a `ThreadPoolExecutor`'s it is a daemon, so that a cancelled function that never returns
    can't keep its process from ending.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="aiompi.Pool", daemon=True)

    def submit(self, function: Callable[..., T], /, *args: Any, **keywords: Any) -> Future[T]:
        future: Future[T] = Future()
        self._calls.put((future, partial(function, *args, **keywords)))
        if self._thread.ident is None:
            self._thread.start()
        return future

    def retire(self) -> None:
        """Let the thread end after its current call, without waiting for that."""
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _run(*call)
            del call


def _run(future: Future[T], function: Callable[[], T]) -> None:
    if future.set_running_or_notify_cancel():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)
