"""`CollectiveCoroutine`: the coroutine that a collective method returns."""

import asyncio
from typing import Any

from aiompi._util.coroutine import InlineCoroutine
from aiompi.collectives.call import Call
from aiompi.collectives.plans.base import Plan
from aiompi.core.requests import Request, after_yield, request_for
from aiompi.datatypes.device import DeviceArrayError
from aiompi.leaf import objects


class CollectiveCoroutine(InlineCoroutine):
    """Gives the call's result, or for a nonblocking call a `Request` once the call has started."""

    call: Call | None
    plan: Plan
    first: Any
    second: Any
    third: Any
    fourth: Any
    """The arguments. A tuple of them would cost more than a barrier's plan."""

    def _cancel_unstarted(self) -> None:
        assert self.call is not None
        self.first = self.second = self.third = self.fourth = None
        self.call.cancel()

    def _find_loop(self) -> asyncio.AbstractEventLoop | None:
        assert self.call is not None
        return self.call.engine.loop

    def _begin(self) -> Any:
        call = self.call
        assert call is not None
        call.polls = not call.as_request
        try:
            self.plan.run(call, self.first, self.second, self.third, self.fourth)
        except BaseException as error:
            if type(error) is DeviceArrayError and self.plan.kind:
                return self._begin_on_device()
            call.abort(error)
        call.polls = False
        self.call = self.first = self.second = self.third = self.fourth = None
        if not call.as_request:
            if not call.complete_inline():
                self._inner = call.later(None)
                return None
            call.table.spare_coroutine = self
            return call.collect()
        if not call.begun or call.inputs_copied is not None:
            self._inner = start(call)
        elif call.engine.must_yield():
            self._inner = after_yield(call)
        else:
            call.table.spare_coroutine = self
            return request_for(call)
        return None

    def _begin_on_device(self) -> None:
        from aiompi.collectives.device import finish_staged, start_staged

        assert self.call is not None
        as_request = self.call.as_request
        arguments = self.first, self.second, self.third, self.fourth
        self._inner = finish_staged(start_staged(self.call, self.plan, arguments), as_request)
        self.call = self.first = self.second = self.third = self.fourth = None


def coroutine_for(call: Call, plan: Plan) -> CollectiveCoroutine:
    """The coroutine that runs a numbered call. The caller sets its arguments."""
    coroutine: CollectiveCoroutine | None = call.table.spare_coroutine
    call.table.spare_coroutine = None
    if coroutine is None or objects.references(coroutine) != 1:
        coroutine = CollectiveCoroutine.__new__(CollectiveCoroutine)
        coroutine._setup(call.name)
    coroutine._name, coroutine._awaited, coroutine._started = call.name, False, False
    coroutine.call, coroutine.plan = call, plan
    return coroutine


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
