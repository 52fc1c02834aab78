"""The coroutines of calls that are under way before they are awaited.

An ``async def`` would run no clean-up if it was cancelled before its first step.
"""

import warnings
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, TypeVar

from aiompi.core.context import Context
from aiompi.errors import misplaced_await

T = TypeVar("T")
Phase = Coroutine[Any, Any, Any]


class Underway(Coroutine[Any, Any, T]):
    """Stands for the coroutine that `_run` makes, which is ``running`` from its first step on."""

    running: Coroutine[Any, Any, T] | None = None
    awaited = False

    @abstractmethod
    def _run(self) -> Coroutine[Any, Any, T]:
        """The rest of the call."""

    @abstractmethod
    def _cancel(self) -> None:
        """Give up the call, whose rest will never run."""

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise AttributeError(misplaced_await(self._name(), name))

    def _name(self) -> str:
        return repr(self).removeprefix("<coroutine ").partition("(")[0]

    def __await__(self) -> Generator[Any, Any, T]:
        self.awaited = True
        iterator: Any = self
        awaited: Generator[Any, Any, T] = iterator
        return awaited

    def __iter__(self) -> Any:
        if not self.awaited:
            self.close()
            raise TypeError(f"{self!r} must be awaited before its result is iterated over")
        return self

    def __next__(self) -> Any:
        return self.send(None)

    def send(self, value: Any) -> Any:
        if self.running is None:
            self.running = self._run()
        return self.running.send(value)

    def _interrupted(self) -> Coroutine[Any, Any, T]:
        if self.running is None:
            self._cancel()
            self.running = self._run()
        return self.running

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        return self._interrupted().throw(error if value is None else value)

    def close(self) -> None:
        self._interrupted().close()


class Phases(Underway[T]):
    """Runs ``body``, which awaits ``phases``: collective calls that have their numbers already.

    However it ends, even before it has run, the phases that are left are cancelled, so that no
    other rank waits in them.
    """

    def __init__(
        self, context: Context, body: Callable[[], Coroutine[Any, Any, T]], *phases: Phase
    ) -> None:
        self.engine = context.engine
        self.body = body
        self.phases = phases

    def __repr__(self) -> str:
        return repr(self.phases[0])

    async def _run(self) -> T:
        try:
            return await self.body()
        finally:
            self._cancel()

    def _cancel(self) -> None:
        for phase in self.phases:
            phase.close()

    def __del__(self) -> None:
        # The phases would report a forgotten await too, but late: they may be part of a cycle.
        if self.running is None:
            loop = self.engine.loop
            if loop is not None and not loop.is_closed():
                for phase in self.phases:
                    loop.call_soon_threadsafe(phase.close)  # the collector may run anywhere
            message = f"coroutine 'Collective.{self._name()}' was never awaited"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
