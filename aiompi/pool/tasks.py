"""The manager's records of a task and of a worker."""

import asyncio
from collections import deque
from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

from aiompi.errors import ErrorClass, MPIError
from aiompi.pool.exceptions import unpack_error
from aiompi.pool.functions import (
    BATCH_COST,
    BYTES_PER_MICROSECOND,
    MIN_COST,
    SLOW_COST,
    PackedFunction,
)
from aiompi.pool.payloads import Packed, is_pickle, pickled, size_of, unpack, with_main_copied
from aiompi.pool.protocol import RETURNED, Channel, Hello, this_program

# The manager counts the ticks of its timer since it last heard from each worker. Unlike seconds,
# they do not add up while its own loop is blocked.
TICK = 0.5
PING_AFTER = 2
SUSPECT_AFTER = 3
"""From then on the worker gets no new tasks."""
UNRESPONSIVE_AFTER = 7
"""From then on the tasks that it holds are retried."""


class QueueFullError(MPIError, asyncio.QueueFull):
    """A pool has refused a call, because ``max_pending`` calls already wait for a worker."""

    __module__ = "aiompi"
    error_code = ErrorClass.QUOTA


class PoolTask:
    """One call of a function.

    ``on_change`` is called with each item of a stream, and when the task ends without being
    cancelled.
    """

    __slots__ = (
        *("arguments", "charged", "ended", "function", "holders", "items", "losses", "mode"),
        *("number", "on_change", "order", "outcome", "queue", "reader", "returns", "run"),
        *("source", "target", "value"),
    )

    def __init__(
        self, function: PackedFunction, arguments: Packed, on_change: Callable[["PoolTask"], object]
    ) -> None:
        self.function = function
        self.arguments = arguments
        self.on_change = on_change
        self.mode = function.mode
        self.number = 0
        self.target: RemoteWorker | None = None
        """The only worker that may run it, if there is one."""
        self.run = 0
        """The number of its `run_all`, if it is part of one."""
        self.queue: Any = None
        """The key of the queue in which it waits, if it does."""
        self.order = 0
        """Of the first tasks of all queues, the one with the lowest order is sent first."""
        self.holders: list[RemoteWorker] = []
        """The workers whose answer would count. All but one were unresponsive at some time."""
        self.charged = 0
        """What it adds to the load of each worker that holds it."""
        self.losses = 0
        """The tries that it has used up, on workers that were lost or did not answer."""
        self.returns = 0
        """How often a worker has returned it without beginning it."""
        self.items: deque[Packed] | None = None
        """For a stream: what has arrived, and has not been read."""
        self.reader: asyncio.Task[Any] | None = None
        """For a stream: the task that has read from it last."""
        self.source: RemoteWorker | None = None
        """The worker that has answered it. Once a stream has one, it can't be retried."""
        self.ended = False
        self.outcome: int | None = None
        """RETURNED or RAISED; or `None` if it failed here, with ``value`` as the error."""
        self.value: Any = None

    def cost(self) -> int:
        """The estimated cost. A retry is sent alone, since it may be what killed its worker."""
        cost = self.function.estimate.cost + size_of(self.arguments) // BYTES_PER_MICROSECOND
        if cost >= SLOW_COST or self.losses or self.target or self.items is not None:
            return BATCH_COST
        return cost + MIN_COST

    def result(self) -> Any:
        """Return what the call returned, or raise what it raised."""
        if self.outcome == RETURNED:
            return self.unpack(self.value)
        if self.outcome is None:
            raise self.value
        assert self.source is not None
        allow_pickle = self.source.channel.codec.allow_pickle
        raise unpack_error(self.value, allow_pickle, self.function.name, self.source.label)

    def unpack(self, packed: Packed) -> Any:
        """The result or the item that its worker has sent as ``packed``."""
        assert self.source is not None
        try:
            return unpack(packed, self.source.channel.codec.allow_pickle)
        except Exception as error:
            raise MPIError(
                f"Pool: the result of {self.function.name} from {self.source.label} "
                f"can't be unpickled: {error!r}"
            ) from error


def wake(future: "asyncio.Future[None]", task: PoolTask) -> None:
    """A task's ``on_change`` that resolves ``future``."""
    if not future.done():
        future.set_result(None)


class RemoteWorker:
    """A worker, as its manager knows it. ``label`` is how messages refer to it.

    ``abort`` gets rid of it without its help. A rank of the caller's job has no such function.
    """

    def __init__(
        self,
        channel: Channel,
        hello: Hello,
        rank: int,
        label: str,
        abort: Callable[[], object] | None = None,
    ) -> None:
        self.abort = abort
        self.channel, self.hello, self.rank, self.label = channel, hello, rank, label
        self.concurrency, self.names = hello.concurrency, hello.names
        self.lacks_main = bool(hello.program) and hello.program != this_program()
        """Whether it runs another program, which the pool could not know when it packed a task."""
        self.held: dict[int, PoolTask] = {}
        """The tasks that it has not answered, also cancelled ones: a thread may still run them."""
        self.cancelled = 0
        """How many of those were cancelled."""
        self.load = 0
        self.active = False
        """True from when it may be given any task, until it drains or is lost."""
        self.silence = 0
        self.pinging: asyncio.Task[None] | None = None
        self.receiving: asyncio.Task[None]
        """Ends when the worker has stopped or is lost."""
        self.has_closed = False
        """Whether its CLOSE has arrived."""
        self.completed = self.failed = self.microseconds = 0
        self.handle: Any = None

    @property
    def unresponsive(self) -> bool:
        """Whether it has not answered for a few seconds."""
        return self.silence >= UNRESPONSIVE_AFTER

    def refusal(self, task: PoolTask) -> str | None:
        """Why it can't run ``task``. None if it can."""
        function, names = task.function, self.names
        if names is None:
            if function.packed is None:
                return function.problem
        elif function.reference not in names and function.key not in names:
            return f"it is not in its functions=, which are {', '.join(sorted({*names.values()}))}"
        if self.channel.codec.allow_pickle or not is_pickle(task.arguments):
            return None
        return "an argument needs pickle, which this worker refuses"

    def payloads(self, task: PoolTask) -> tuple[Packed | str | None, Packed]:
        """The function and the arguments of ``task``, in the form that this worker can load."""
        function = task.function
        if self.names is not None:
            name = self.names.get(function.reference or "") or self.names[function.key or ""]
            return name, task.arguments
        if not (self.lacks_main and self.channel.codec.allow_pickle):
            return function.packed, task.arguments
        arguments = with_main_copied(task.arguments, f"an argument of {function.name}")
        packed, what = function.packed, f"the function {function.name}"
        if function.copied is None and packed is not None:
            if not isinstance(packed, str):
                function.copied = with_main_copied(packed, what)
            elif packed.startswith("__main__:"):
                function.copied = pickled(resolve_name(packed), what, True)
        return function.copied or packed, arguments

    def count_as_slow(self) -> None:
        """Treat the tasks that this worker holds as slow, so that no more are sent ahead."""
        for task in self.held.values():
            task.charged = BATCH_COST
        self.load = BATCH_COST * len(self.held)

    def stats(self) -> dict[str, Any]:
        """Its entry in `Pool.stats`."""
        return {
            "rank": self.rank,
            "pid": self.hello.pid,
            "host": self.hello.host,
            "responsive": not self.unresponsive,
            "concurrency": self.concurrency,
            "running": len(self.held),
            "cancelled": self.cancelled,
            "completed": self.completed,
            "failed": self.failed,
            "busy_seconds": self.microseconds / 1e6,
        }
