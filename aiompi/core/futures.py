# cython: binding=True
"""The asyncio side of a request: everything that asyncio's functions ask of a future."""

import asyncio
import contextvars
import logging
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from aiompi._util.call_site import caller_site, format_site
from aiompi.core.operation import Completed, Operation
from aiompi.core.scopes import AbortedError
from aiompi.core.status import Status
from aiompi.leaf import lock
from aiompi.leaf.loops import running_loop

log = logging.getLogger("aiompi")

Callback = tuple[Callable[[Any], object], contextvars.Context, Any]
"""A done callback, its context, and the loop that is to call it."""


if TYPE_CHECKING:

    class FutureType(asyncio.Future[Any]):
        """asyncio takes whatever acts as a future, but its annotations ask for a subclass."""

else:
    FutureType = type("FutureType", (), {"__slots__": ()})


class RequestFuture:
    """A handle on an operation, which goes on whether or not the handle is kept."""

    _asyncio_future_blocking = cast("Any", False)  # what `asyncio.isfuture` looks for

    def __init__(self, source: Any = None) -> None:
        """``source`` is an operation, None for a null handle, or a handle to copy."""
        if isinstance(source, RequestFuture):
            self._hold(None)
            self._copy(source)
        else:
            self._hold(source)

    def _hold(self, operation: Operation | None) -> None:
        self._callbacks: list[Callback] | None = None
        self._cancel_message: Any = None
        self._begin(operation)

    def _begin(self, operation: Operation | None) -> None:
        self._operation = operation
        self._active = operation is not None
        self._observed = type(operation) is Completed  # it has nothing to log
        if operation is not None and not self._observed:
            operation.site = caller_site()

    def _copy(self, other: "RequestFuture") -> None:
        self._operation, self._active = other._operation, other._active
        self._observed = other._observed = True  # neither can tell what the other has taken

    def __del__(self) -> None:
        operation = self._operation
        if operation is None:
            return
        if self._observed:
            self._operation = None
            operation.recycle()
        elif not operation.cancelled:
            if isinstance(operation.error, AbortedError):
                return
            if operation.must_be_observed():
                log.warning(
                    "%s, started at %s, was dropped and its result never taken",
                    *(operation.describe(), format_site(operation.site)),
                )
            operation.engine.call_from_finalizer(partial(log_error_when_done, operation))

    def _take(self, status: Status | None) -> Any:
        operation = self._operation
        if operation is None:
            return None
        if not operation.done:
            raise asyncio.InvalidStateError(f"{operation.describe()} is not complete")
        self._observed = True
        return operation.result(status)

    def get_loop(self) -> asyncio.AbstractEventLoop:
        """Return the running event loop. A request belongs to none, and any can await it."""
        loop = running_loop()
        if loop is None and self._operation is not None:
            loop = self._operation.engine.loop
        return loop or asyncio.get_running_loop()

    def done(self) -> bool:
        """Return True if the operation is complete or cancelled. It does not poll; `Test` does."""
        return self._operation is None or self._operation.done

    def cancelled(self) -> bool:
        """Return True if the operation was cancelled, and no longer uses its buffer."""
        return self._operation is not None and self._operation.done and self._operation.cancelled

    def result(self) -> Any:
        """Take the result of a request that is done. After this a receive can't be cancelled.

        Returns:
            The object of an object call, the `Status` of a buffer receive, or None.

        Raises:
            MPIError: The operation failed.
            asyncio.CancelledError: It was cancelled.
            asyncio.InvalidStateError: It is not done.
        """
        return self._take(None)

    def exception(self) -> BaseException | None:
        """Return the operation's error, or None. Like `result`, it takes the outcome."""
        try:
            self._take(None)
        except Exception as error:
            if not self.done():
                raise
            return error
        return None

    def cancel(self, msg: Any = None) -> bool:
        """Cancel as asyncio does. The buffer is free once the request is `done`.

        - A receive whose result has not been taken consumes nothing, even if it was done. Its
          message goes back ahead of all later ones that are still unmatched, and the contents of
          its buffer are undefined.
        - A send whose envelope has been sent is still delivered, from a private copy. Any other
          send is never delivered.
        - In a collective, every other rank gets the right result or an `MPIError`.

        Args:
            msg: The message of the `asyncio.CancelledError`, as for a future.

        Returns:
            True if the request is cancelled, or will be in a few turns of the event loop.
        """
        self._cancel_message = msg
        return self._operation is not None and self._operation.cancel()

    def _make_cancelled_error(self) -> asyncio.CancelledError:
        if self._cancel_message is None:
            return asyncio.CancelledError()
        return asyncio.CancelledError(self._cancel_message)

    def add_done_callback(
        self, callback: Callable[[Any], object], *, context: contextvars.Context | None = None
    ) -> None:
        """Have the running loop call `callback` with the request, in `context`, once it is done."""
        loop = None
        if self._operation is not None:
            loop = self._operation.engine.drive_from_running_loop()
        context = contextvars.copy_context() if context is None else context
        entry = callback, context, loop or self.get_loop()
        if self._callbacks is None:
            self._callbacks = [entry]
            self._when_done()
        else:
            self._callbacks.append(entry)
            if self._operation is None or self._operation.done:
                self._notify()

    def remove_done_callback(self, callback: Callable[[Any], object]) -> int:
        """Undo `add_done_callback` for `callback`, and return how many entries that removed."""
        before = self._callbacks or []
        kept = [entry for entry in before if entry[0] != callback]
        self._callbacks = kept or None
        if before and not kept and self._operation is not None:
            self._operation.unwatch(self._notify)
        return len(before) - len(kept)

    def _when_done(self) -> None:
        if self._operation is None or self._operation.done:
            self._notify()
        else:
            self._operation.unwatch(self._notify)
            self._operation.watch(self._notify)

    def _notify(self) -> None:
        if self._operation is not None:
            self._operation.engine.woken += 1
        running: Any = running_loop()
        for loop in {entry[2]: None for entry in self._callbacks or ()}:
            call_soon = loop.call_soon if running is loop else loop.call_soon_threadsafe
            try:
                call_soon(self._run_callbacks, loop)
            except RuntimeError:
                if not loop.is_closed():
                    raise

    def _run_callbacks(self, loop: asyncio.AbstractEventLoop) -> None:
        while (entry := self._next_callback(loop)) is not None:
            try:
                entry[1].copy().run(entry[0], self)
            except Exception as error:
                loop.call_exception_handler(
                    {"message": f"Exception in callback {entry[0]!r}", "exception": error}
                )

    def _next_callback(self, loop: asyncio.AbstractEventLoop) -> Callback | None:
        lock.enter()
        try:
            callbacks = self._callbacks or []
            # A receive may be cancelled, and busy putting its message back, since it was done.
            if callbacks and not self.done():
                self._when_done()
                return None
            for index, entry in enumerate(callbacks):
                if entry[2] is loop:
                    del callbacks[index]
                    self._callbacks = callbacks or None
                    return entry
            return None
        finally:
            lock.leave()


def ignore_outcome(future: Any) -> None:
    """Take the outcome of a request or a task, now or later, so that no error of it is logged."""
    if not future.done():
        future.add_done_callback(ignore_outcome)
    elif not future.cancelled():
        future.exception()


def log_error_when_done(operation: Operation) -> None:
    """`log_error`, now or later."""
    if operation.done:
        log_error(operation)
    else:
        operation.watch(partial(log_error, operation))


def log_error(operation: Operation) -> None:
    """Log the error, if any, of an operation that nobody will ask."""
    if operation.error is not None:
        site = format_site(operation.site)
        log.error("an error was never retrieved from the call at %s: %s", site, operation.error)
