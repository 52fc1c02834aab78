"""`block_on`: steps the coroutine of a call to its result, with no event loop."""

import asyncio
from typing import Any

from aiompi._util.coroutine import InlineCoroutine
from aiompi.core import progress
from aiompi.core.blocked_threads import wait_blocked
from aiompi.core.operation import Waiter
from aiompi.errors import MPIError
from aiompi.leaf import lock


def block_on(awaitable: Any) -> Any:
    """Return the result of an aiompi call's coroutine, or of a request, and block until then.

    Any thread may call this, also inside a running event loop, which then stands still. If a signal
    handler raises, as for Ctrl-C, the call is cancelled and that exception is raised.
    """
    lock.enter()
    mode = lock.set_mode(lock.BLOCKED)
    try:
        try:
            progress.run_due_control_poll()
        except BaseException:  # from a signal handler
            if hasattr(awaitable, "close"):
                awaitable.close()
            raise
        if not isinstance(awaitable, InlineCoroutine):
            return _finish(awaitable.__await__())
        call: InlineCoroutine = awaitable
        call._start()
        value = call._begin()
        return value if call._inner is None else _finish(call._inner)
    finally:
        lock.set_mode(mode)
        lock.leave()


def _finish(steps: Any) -> Any:
    interruption: BaseException | None = None
    cancels = False
    while True:
        try:
            awaited = steps.throw(asyncio.CancelledError()) if cancels else steps.send(None)
        except StopIteration as stop:
            if interruption is None:
                return stop.value
            break
        except asyncio.CancelledError:
            if interruption is None:
                raise
            break
        cancels = False
        if awaited is None:
            continue
        if not isinstance(awaited, Waiter):
            steps.close()
            raise MPIError(f"a blocking call can't wait for {awaited!r}, which needs an event loop")
        waiter: Waiter = awaited
        try:
            if not waiter.operation.done:
                wait_blocked(waiter, waiter.operation.engine)
        except BaseException as error:
            if interruption is not None:  # a second Ctrl-C does not wait for the buffer to be free
                steps.close()
                raise
            interruption, cancels = error, True
            awaited.cancel()
    raise interruption
