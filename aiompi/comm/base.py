"""`CommBase`: the one base of every part of `Comm`, which finds the context that a call runs in."""

from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from aiompi.collectives.call import CallTable
from aiompi.collectives.coroutine import coroutine_for
from aiompi.collectives.identity import checked_tag
from aiompi.collectives.plans.base import plan_for
from aiompi.core.context import Context
from aiompi.core.rank import Rank
from aiompi.core.scopes import Scope, current_scope
from aiompi.errors import ArgumentTypeError, ArgumentValueError, ErrorClass, MPIError

ORDINARY, WORLD, SELF = 0, 1, 2

simulated_rank: ContextVar[Any] = ContextVar("simulated_rank", default=None)
"""In a simulation, the `Rank` that ``COMM_WORLD`` and ``COMM_SELF`` stand for."""
joined: list[Any] = []
"""The `Rank` of this process, while it is in its job."""


def current_rank() -> Any:
    """The `Rank` that the predefined communicators stand for here, or None."""
    return simulated_rank.get() or (joined[0] if joined else None)


def collective_context(context: Context, name: str, tag: Any) -> Context:
    """The context of a communicator's collectives, with its table. A scope counts the call."""
    if context.both is not None:
        context = context.both
    if context.peer_table.scoped and (scope := current_scope.get()) is not None:
        _count_call(scope, context, name, tag)
    if context.collectives is None:
        context.collectives = CallTable(context)
    return context


def _count_call(scope: Scope, context: Context, name: str, tag: Any) -> None:
    try:
        tag = checked_tag(tag)
    except ArgumentTypeError:
        tag = None  # counted as a call with an invalid tag
    scope.count_call(context, name, tag, False)


class CommBase:
    """``_context`` is None in a null communicator. A predefined one only caches it there."""

    def __init__(self, comm: "CommBase | None" = None) -> None:
        self._context: Context | None = None if comm is None else comm._context
        self._role: int = ORDINARY if comm is None else comm._role

    def _find(self) -> Context | None:
        """The context, whether or not it can be used now."""
        if self._role == ORDINARY:
            return None if self._context is None or self._context.freed else self._context
        rank = current_rank()
        if rank is None:
            return None
        context: Context = rank.world if self._role == WORLD else rank.alone
        return context

    def _live(self) -> Context:
        """The context, or an error that says why this rank can't communicate through it."""
        return self._here()

    def _here(self) -> Context:
        """`_live` for the compiled mixins, which call it without a look-up."""
        context = self._context
        if context is not None and context.engine.thread and not context.freed:
            return context
        return self._elsewhere()

    def _elsewhere(self) -> Context:
        context = self._known()
        if context.engine.thread:
            return context
        if Rank.of(context).failure is not None:
            raise MPIError(str(Rank.of(context).failure), ErrorClass.INTERN)
        raise MPIError(
            "this communicator belongs to a job that this rank has left", ErrorClass.COMM
        )

    def _known(self) -> Context:
        """The context, for a local call. It raises if the handle is null."""
        context = self._find()
        if context is not None:
            return context
        if self._role == ORDINARY:
            raise ArgumentValueError("the communicator is COMM_NULL, or was freed", ErrorClass.COMM)
        raise MPIError(
            "this rank has not joined the job, or has left it; communicate inside "
            "aiompi.run(main) or `async with aiompi.world()`, or after `await aiompi.join()`; "
            "the launcher joins for a script only if it has a top-level await",
            ErrorClass.COMM,
        )

    def _collective(
        self,
        name: str,
        tag: Any,
        as_request: bool,
        plan: Callable[..., None],
        arguments: tuple[Any, ...],
    ) -> Coroutine[Any, Any, Any]:
        """`_call` for a plan that is a function of the call and ``arguments``."""
        return self._call(name, 0, tag, as_request, plan, arguments, None, None)

    def _call(
        self,
        name: str,
        kind: int,
        tag: Any,
        as_request: bool,
        first: Any,
        second: Any,
        third: Any,
        fourth: Any,
    ) -> Coroutine[Any, Any, Any]:
        """Number a collective call, and return the coroutine that runs the plan of its ``kind``."""
        context = self._here()
        if context.both is not None or context.peer_table.scoped or context.collectives is None:
            context = collective_context(context, name, tag)
        assert isinstance(context.collectives, CallTable)
        table, plan = context.collectives, plan_for(kind)
        call = table.new_call(name, tag, None)
        call.as_request = as_request
        coroutine = coroutine_for(call, plan)
        coroutine.first, coroutine.second = first, second
        coroutine.third, coroutine.fourth = third, fourth
        return coroutine
