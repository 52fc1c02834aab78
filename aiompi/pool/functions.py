"""How the manager refers to a function, and what it knows of that function's cost."""

import inspect
import sys
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any

from aiompi.errors import ArgumentTypeError
from aiompi.pool.payloads import Packed, pack, pickled
from aiompi.pool.protocol import ASYNC, INITIALIZER, reference_of

# Costs are in microseconds of a worker's time.
BATCH_COST = 4096
"""The work that may be sent ahead, for each task that a worker runs at once."""
SLOW_COST = 1000
"""A task that costs this much gains little from a batch, so it waits for a free worker."""
MIN_COST = 8
"""The overhead of any task, which limits the length of a batch."""
BYTES_PER_MICROSECOND = 1000
MOST_FUNCTIONS = 1024


@dataclass(slots=True)
class CostEstimate:
    """The moving average of a function's cost. A new function counts as slow."""

    cost: int = BATCH_COST

    def record(self, cost: int) -> None:
        """Add a measurement. About twenty quick calls make it quick; one long call undoes that."""
        cost = (15 * self.cost + cost) // 16
        self.cost = cost if cost < BATCH_COST else BATCH_COST


@dataclass(slots=True)
class PackedFunction:
    """A function, in each form in which some worker may take it."""

    name: str
    mode: int
    estimate: CostEstimate
    reference: str | None = None
    """Its `reference_of`, by which a worker with ``functions=`` knows it."""
    key: str | None = None
    """Failing that, its name in ``functions=``."""
    packed: Packed | str | None = None
    """For any other worker: a pickle, or the reference if importing that gives the function."""
    problem: str = ""
    """Why ``packed`` is None."""
    copied: Packed | None = None
    """``packed``, once it has been converted for a worker that runs another program."""


def name_of(function: object) -> str:
    """The name of ``function``, for error messages."""
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))


def is_async(function: object) -> bool:
    """Whether calling ``function`` returns a coroutine or an async generator, and runs nothing."""
    callees = [function] if inspect.isfunction(function) else [function, type(function).__call__]
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in callees)


def check_callable(function: object, what: str) -> None:
    """Raise a `TypeError` about the argument ``what``, unless it is callable."""
    if isinstance(function, Coroutine):
        function.close()
    if not callable(function):
        raise ArgumentTypeError(
            f"Pool: {what} is {function!r}; give the function itself, without calling it"
        )


class Packer:
    """Packs one pool's functions and arguments.

    ``copy_main`` says that no worker has our ``__main__``. ``has_names`` says that a worker may
    have ``functions=``, and so may run a function that can't be pickled.
    """

    def __init__(
        self, allow_pickle: bool = True, copy_main: bool = False, has_names: bool = False
    ) -> None:
        self.allow_pickle, self.copy_main, self.has_names = allow_pickle, copy_main, has_names
        self.estimates: dict[object, CostEstimate] = {}
        self.importable: dict[int, tuple[object, dict[str, Any], PackedFunction]] = {}
        """By id, each top-level function with its module's globals."""

    def function(self, function: Callable[..., Any] | str) -> PackedFunction:
        """What to send for ``function``, or a `TypeError`."""
        known = self.importable.get(id(function))
        if known is not None and known[1].get(known[2].name) is function:
            return known[2]
        if len(self.estimates) >= MOST_FUNCTIONS or len(self.importable) >= MOST_FUNCTIONS:
            self.estimates.clear()
            self.importable.clear()
        if isinstance(function, str) and self.has_names:
            estimate = self._estimate(function)
            problem = "only a worker with functions= is called by name"
            return PackedFunction(function, 0, estimate, key=str(function), problem=problem)
        check_callable(function, "function")
        name, reference = name_of(function), reference_of(function)
        result = PackedFunction(name, ASYNC * is_async(function), CostEstimate(), reference)
        module = reference.partition(":")[0] if reference else ""
        namespace = getattr(sys.modules.get(module), "__dict__", {})
        in_main = module == "__main__"
        if namespace.get(name) is function and not (in_main and self.copy_main):
            result.key, result.packed = name, reference
            if not (in_main and self.has_names):  # each call may have to copy its globals
                self.importable[id(function)] = function, namespace, result
        else:
            self._pickle(function, result)
        if isinstance(result.packed, bytes):
            result.estimate = self._estimate(hash(result.packed))
        elif reference is not None:
            result.estimate = self._estimate(reference)
        return result

    def _pickle(self, function: object, result: PackedFunction) -> None:
        if not self.allow_pickle:
            result.problem = "it is not at the top level of a module, and allow_pickle is False"
            return
        try:
            result.packed = pickled(function, f"the function {result.name}", self.copy_main)
        except TypeError as error:
            if not (self.has_names and result.reference):
                raise
            result.problem = str(error).removeprefix("Pool: ")

    def _estimate(self, key: object) -> CostEstimate:
        return self.estimates.get(key) or self.estimates.setdefault(key, CostEstimate())

    def initializer(self, function: Callable[[], object] | None) -> PackedFunction:
        """The call of ``function`` as the initializer, or for None of each worker's own."""
        if function is None:
            return PackedFunction("the initializer", INITIALIZER, CostEstimate(), packed="")
        each = self.function(function)
        return PackedFunction(
            each.name, each.mode | INITIALIZER, CostEstimate(), packed=each.packed
        )

    def arguments(
        self, function: PackedFunction, keywords: dict[str, Any], args: tuple[Any, ...]
    ) -> Packed:
        """What to send for the arguments of a call, or a `TypeError`."""
        what = f"an argument of {function.name}"
        return pack((args, keywords), what, self.allow_pickle, self.copy_main)
