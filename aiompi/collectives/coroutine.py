"""`CollectiveCoroutine`: the coroutine that a collective method returns."""

import asyncio
from collections.abc import Generator
from typing import Any

from aiompi._util.coroutine import CallCoroutine
from aiompi.collectives.call import Call, Plan
from aiompi.core.requests import Request, after_yield, request_for


class CollectiveCoroutine(CallCoroutine):
    """Gives the call's result, or for a nonblocking call a `Request` once the call has started.

    It needs an inner coroutine only if the call does not complete in the first step.
    """

    def setup(self, call: Call, plan: Plan, arguments: tuple[Any, ...]) -> None:
        """This takes the place of ``__init__``."""
        self._setup(call.name)
        self.call = call
        self.plan = plan
        self.arguments = arguments

    def _cancel_unstarted(self) -> None:
        self.arguments = ()
        self.call.cancel()

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        return self.call.engine.loop

    def __await__(self) -> Any:
        self._awaited = True
        # A lower-case call gives an object. A generator returns one far more cheaply than a raise.
        # The method is taken from the class because ``__getattr__`` makes look-ups on self slow.
        return CollectiveCoroutine._returning(self) if self._name[0].islower() else self

    def _returning(self) -> Generator[Any, None, Any]:
        if self._inner is None and self._run_inline():
            return self._result()
        return (yield from self)

    def __next__(self) -> Any:
        if self._inner is not None or not self._run_inline():
            return self._inner.send(None)
        value = self._result()
        if value is None:
            raise StopIteration
        raise StopIteration(value)

    def _run_inline(self) -> bool:
        """Begin the call. False means that it is not complete, and ``_inner`` does the rest."""
        self._start()
        call, arguments = self.call, self.arguments
        self.arguments = ()
        if call.as_request:
            call.plan(self.plan, arguments)
            if not call.begun or call.inputs_copied is not None:
                self._inner = start(call)
            elif call.engine.must_yield():
                self._inner = after_yield(call)
        elif not call.run_inline(self.plan, arguments):
            self._inner = finish(call)
        return self._inner is None

    def _result(self) -> Any:
        return request_for(self.call) if self.call.as_request else self.call.collect()


async def finish(call: Call) -> Any:
    """The rest of an awaited call that did not complete inline."""
    await call.wait()
    return call.result(None)


async def start(call: Call) -> Request:
    """The rest of a request form: wait until the inputs have been copied."""
    if call.inputs_copied is not None and not call.inputs_copied.done:
        try:
            await call.inputs_copied.wait()
        except BaseException:
            await call.give_up()
            raise
    if call.done and not call.begun:
        call.check(None)  # a bad argument is raised by the call itself
    return await after_yield(call) if call.engine.must_yield() else request_for(call)
