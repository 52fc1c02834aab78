"""`CollectiveCoroutine`: the coroutine that a collective method returns, its call already numbered.

An ``async def`` would take the number only when it first ran, in whatever order tasks start, and
would run no clean-up if it was cancelled before that.
"""

import warnings
from collections.abc import Callable, Generator
from typing import Any

from aiompi.collectives.executor import Call
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.errors import misplaced_await

Plan = Callable[..., None]
"""Takes the call and its arguments, and ends in `Call.begin`."""


class CollectiveCoroutine:
    """Gives the call's result, or for a request form a `Request` once the call has started."""

    def setup(self, call: Call, plan: Plan, arguments: tuple[Any, ...]) -> None:
        """This takes the place of ``__init__``."""
        self.call = call
        self.name = call.name
        self.plan = plan
        self.arguments: tuple[Any, ...] | None = arguments
        self.rest: Any = None
        self.awaited = False

    def __repr__(self) -> str:
        return f"<coroutine {self.name}(...)>"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(misplaced_await(self.name, name))

    def __await__(self) -> Any:
        self.awaited = True
        # A lower-case call gives an object. A generator returns one far more cheaply than a raise.
        return self._returning() if self.name[0].islower() else self

    def _returning(self) -> Generator[Any, None, Any]:
        if self.rest is None and self._run_inline():
            return self.call.collect()
        return (yield from self)

    def __iter__(self) -> Any:
        if not self.awaited:  # or `list(comm.allgather(x))` would run the call, and give []
            self.close()
            raise TypeError(f"{self.name}(...) must be awaited before its result is iterated over")
        return self

    def __next__(self) -> Any:
        if self.rest is not None or not self._run_inline():
            return self.rest.send(None)
        value = self.call.collect()
        if value is None:
            raise StopIteration
        raise StopIteration(value)

    def _run_inline(self) -> bool:
        """Begin the call. False means that it is not complete, and that there is a ``rest``."""
        call, arguments = self.call, self.arguments
        if arguments is None:
            raise RuntimeError("cannot reuse already awaited coroutine")
        self.arguments = None
        if call.as_request:
            call.plan(self.plan, arguments)
            self.rest = start(call)
        elif not call.run_inline(self.plan, arguments):
            self.rest = finish(call)
        return self.rest is None

    def send(self, value: None) -> Any:
        return next(self)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if self.rest is not None:
            return self.rest.throw(error if value is None else value)
        self.close()
        raise error if value is None else value

    def close(self) -> None:
        if self.rest is not None:
            self.rest.close()
        elif self.arguments is not None:
            self.arguments = None
            self.call.cancel()

    def __del__(self) -> None:
        if self.arguments is not None:
            loop = self.call.engine.loop
            if loop is not None and not loop.is_closed():
                loop.call_soon_threadsafe(self.call.cancel)  # the collector may run anywhere
            warnings.warn(
                f"coroutine 'Collective.{self.name}' was never awaited",
                RuntimeWarning,
                stacklevel=1,
            )


async def finish(call: Call) -> Any:
    """The rest of an awaited call that did not complete inline."""
    await call.wait()
    return call.result(None)


async def start(call: Call) -> Request:
    """The rest of a request form: wait until the inputs have been copied."""
    if call.prepared is not None and not call.prepared.done:
        try:
            await call.prepared.wait()
        except BaseException:
            await call.give_up()
            raise
    if call.done and not call.begun:
        call.check(None)  # a bad argument is raised by the call itself
    return await after_yield(call) if call.engine.must_yield() else request_for(call)
