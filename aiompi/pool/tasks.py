"""A task on the manager: what to call, its estimated cost, and its outcome."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from aiompi.errors import MPIError
from aiompi.pool.pickling import size_of, unpack
from aiompi.pool.protocol import RETURNED, Packed

# Costs are in microseconds of a worker's time.
BATCH_COST = 4096
"""The work that may be sent ahead, for each task that a worker runs at once."""
SLOW_COST = 1000
"""A task that costs this much gains little from a batch, so it waits for a free worker."""
MIN_COST = 8
"""The overhead of any task, which limits the length of a batch."""
BYTES_PER_MICROSECOND = 1000


@dataclass(slots=True)
class CostEstimate:
    """The moving average of a function's cost. A new function counts as slow."""

    cost: int = BATCH_COST

    def record(self, cost: int) -> None:
        """Add a measurement. About twenty quick calls make it quick; one long call undoes that."""
        self.cost = min(BATCH_COST, (15 * self.cost + cost) // 16)


@dataclass(slots=True)
class PackedFunction:
    """A function that is ready to send. Without ``packed``, it is each worker's initializer."""

    name: str
    packed: Packed | None
    is_async: bool
    estimate: CostEstimate


def name_of(function: object) -> str:
    """The name of ``function``, for error messages."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def is_async(function: object) -> bool:
    """Whether calling ``function`` returns a coroutine without running anything."""
    return inspect.iscoroutinefunction(function) or (
        not inspect.isfunction(function) and inspect.iscoroutinefunction(type(function).__call__)
    )


class PoolTask:
    """One call of a function. ``on_end`` is called when it ends, unless it is cancelled first."""

    __slots__ = (
        *("arguments", "charged", "deaths", "ended", "function", "number", "on_end"),
        *("outcome", "rank", "scope", "value"),
    )

    def __init__(
        self, function: PackedFunction, arguments: Packed, on_end: Callable[["PoolTask"], object]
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
        """The estimated cost. A retry is sent alone, since it may be what killed its worker."""
        cost = self.function.estimate.cost + size_of(self.arguments) // BYTES_PER_MICROSECOND
        return BATCH_COST if cost >= SLOW_COST or self.deaths else cost + MIN_COST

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
