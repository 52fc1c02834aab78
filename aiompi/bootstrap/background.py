"""Waits for a call into another library that blocks until other ranks arrive."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(call: Callable[[], T]) -> "Future[T]":
    """Run ``call`` in a thread that nobody joins: unlike an executor's, it holds up no exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="aiompi bootstrap", daemon=True).start()
    return future
