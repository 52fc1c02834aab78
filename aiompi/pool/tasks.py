"""A task as its caller sees it: what to call, what that is likely to cost, and how it ended."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiompi.errors import MPIError
from aiompi.pool.packing import size_of, unpack
from aiompi.pool.protocol import RETURNED, Packed

# Costs are in microseconds of a worker's time.
FULL = 4096
"""The work that may be sent ahead for each task that a worker runs at once."""
QUICK = 1000
"""A task that costs this much gains little from a batch, and waits for a worker that is free."""
LEAST = 8
"""What any task costs, which bounds the length of a batch."""
BYTES_A_MICROSECOND = 1000


@dataclass(slots=True)
class Pace:
    """What a function's recent calls cost. A new function is slow until it has shown otherwise."""

    cost: int = FULL

    def record(self, cost: int) -> None:
        """It takes some twenty quick calls to count as quick, and one long call to undo that."""
        self.cost = min(FULL, (15 * self.cost + cost) // 16)


@dataclass(slots=True)
class Function:
    """A function that is ready to send. Without ``packed``, it is each worker's initializer."""

    name: str
    packed: Packed | None
    is_async: bool
    pace: Pace


def name_of(function: object) -> str:
    """For messages."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def is_async(function: object) -> bool:
    """Whether a call only makes a coroutine."""
    return inspect.iscoroutinefunction(function) or (
        not inspect.isfunction(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


class Task:
    """One call. ``on_end`` is told once that it has ended, unless it is cancelled first."""

    __slots__ = (
        *("arguments", "charged", "deaths", "ended", "function", "number", "on_end"),
        *("outcome", "rank", "scope", "value"),
    )

    def __init__(
        self, function: Function, arguments: Packed, on_end: Callable[["Task"], object]
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.on_end = on_end
        self.number = 0
        self.rank: int | None = None
        """The worker that has it, or that ended it."""
        self.scope = 0
        """The number of its `run_all`, if it is part of one."""
        self.charged = 0
        """What it adds to that worker's load."""
        self.deaths = 0
        self.ended = False
        self.outcome: int | None = None
        """A worker's outcome; or `None` if it failed here, with ``value`` as the error."""
        self.value: Any = None

    def cost(self) -> int:
        """At most `FULL`. A retry goes alone, in case it is what killed its worker."""
        cost = self.function.pace.cost + size_of(self.arguments) // BYTES_A_MICROSECOND
        return FULL if cost >= QUICK or self.deaths else cost + LEAST

    def result(self) -> Any:
        """Return what the call returned, or raise what it raised."""
        if self.outcome is None:
            raise self.value
        if self.outcome != RETURNED:
            raise self._remote_error()
        try:
            return unpack(self.value)
        except Exception as error:
            raise MPIError(
                f"Pool: the result of {self.function.name} from rank {self.rank} "
                f"can't be unpickled: {error!r}"
            ) from error

    def _remote_error(self) -> Exception:
        packed, summary, traceback = self.value
        try:
            error = None if packed is None else unpack(packed)
        except Exception:
            error = None
        # A task's SystemExit must not end the caller, nor its StopIteration look like a map's end.
        if not isinstance(error, Exception) or isinstance(
            error, StopIteration | StopAsyncIteration
        ):
            error = MPIError(f"Pool: {self.function.name} raised {summary}")
        error.add_note(f"Raised on rank {self.rank}, in {self.function.name}:\n{traceback}")
        return error
