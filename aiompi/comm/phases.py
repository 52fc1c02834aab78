"""`Phases`: the coroutine of a constructor that does more than await one collective call."""

from collections.abc import Callable, Coroutine, Generator
from typing import Any, TypeVar

from aiompi.core.context import Context

T = TypeVar("T")
Phase = Coroutine[Any, Any, Any]


class Phases(Coroutine[Any, Any, T]):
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
        self.running: Coroutine[Any, Any, T] | None = None

    def __repr__(self) -> str:
        return repr(self.phases[0])

    def __await__(self) -> Generator[Any, Any, T]:
        iterator: Any = self
        awaited: Generator[Any, Any, T] = iterator
        return awaited

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        return self.send(None)

    async def _run(self) -> T:
        try:
            return await self.body()
        finally:
            self._cancel_phases()

    def _cancel_phases(self) -> None:
        for phase in self.phases:
            phase.close()

    def _started(self) -> Coroutine[Any, Any, T]:
        if self.running is None:
            self.running = self._run()
        return self.running

    def send(self, value: Any) -> Any:
        return self._started().send(value)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        if self.running is None:
            self._cancel_phases()
        return self._started().throw(error if value is None else value)

    def close(self) -> None:
        if self.running is None:
            self._cancel_phases()
        self._started().close()

    def __del__(self) -> None:
        # The first phase reports a forgotten await, and once is enough.
        loop = self.engine.loop
        if self.running is None and loop is not None and not loop.is_closed():
            for phase in self.phases[1:]:
                loop.call_soon_threadsafe(phase.close)
