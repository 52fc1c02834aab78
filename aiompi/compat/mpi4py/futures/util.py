"""Futures that depend on other futures. Cancelling either side cancels the other."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Any, TypeVar

__all__ = ["collect", "compose"]

T = TypeVar("T")
Hook = Callable[[Any], Any] | None


def _dependent(inputs: list[Future[Any]]) -> Future[Any]:
    """A future that cancels its inputs when it ends."""

    def cancel_inputs(output: Future[Any]) -> None:
        if output.cancelled():
            output.set_running_or_notify_cancel()  # for `wait` and `as_completed`
        while inputs:
            inputs.pop().cancel()

    output: Future[Any] = type(inputs[0])() if inputs else Future()
    output.add_done_callback(cancel_inputs)
    return output


def collect(fs: Iterable[Future[T]]) -> Future[list[T]]:
    """A future of the list of results, or of the first exception."""
    inputs = list(fs)
    output = _dependent(inputs.copy())
    successes = itertools.count(1)

    def on_done(future: Future[T]) -> None:
        with contextlib.suppress(InvalidStateError):
            if future.cancelled():
                output.cancel()
            elif (error := future.exception()) is not None:
                output.set_exception(error)
            elif next(successes) == len(inputs):
                output.set_result([each.result() for each in inputs])

    for future in inputs:
        future.add_done_callback(on_done)
    if not inputs:
        output.set_result([])
    return output


def compose(future: Future[Any], resulthook: Hook = None, excepthook: Hook = None) -> Future[Any]:
    """A future of ``resulthook(result)`` or ``excepthook(exception)``.

    It fails if the hook raises, or if ``excepthook`` returns an exception.
    """
    output = _dependent([future])

    def on_done(future: Future[Any]) -> None:
        if future.cancelled():
            output.cancel()
            return
        with contextlib.suppress(InvalidStateError):
            try:
                if (error := future.exception()) is None:
                    value = future.result() if resulthook is None else resulthook(future.result())
                else:
                    value = error if excepthook is None else excepthook(error)
                    error = value if isinstance(value, BaseException) else None
            except BaseException as raised:
                error = raised
            if error is None:
                output.set_result(value)
            else:
                output.set_exception(error)

    future.add_done_callback(on_done)
    return output
