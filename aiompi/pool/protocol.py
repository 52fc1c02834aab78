"""What a pool's manager and its workers say to each other.

A message carries whatever has gathered since the last one, so batches form under load and a lone
task never waits. Every order is answered exactly once. ``None`` is each side's last message.

The batches are instances of classes, so that ``allow_pickle=False`` refuses them: as plain lists
they would take the pickles inside them past that check.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiompi as MPI
from aiompi.pool.recovery import Tally

ORDERS, ANSWERS = 0, 1
"""The tags."""

Packed = bytes | list[Any]
"""A pickle; or a long one, followed by the large buffers that it refers to."""

Order = tuple[int, Packed | None, Packed, bool, int]
"""A task's number, its function (`None`: the worker's initializer), its arguments, whether the
function is a coroutine function, and the number of its `run_all`, or 0 if any worker may run it."""

Answer = tuple[int, int, Any, int]
"""A task's number, one of the outcomes below, what goes with that, and the task's microseconds."""

RETURNED = 0
"""With the packed result."""
RAISED = 1
"""With the packed exception, or `None` if it can't be pickled; its summary; and its traceback."""
NOT_RUN = 2
"""The task was cancelled, or is handed back unstarted."""


@dataclass
class Terms:
    """What a worker brings to a pool."""

    concurrency: int
    has_initializer: bool


@dataclass
class Orders:
    """From the manager: tasks to run, the numbers of those to cancel, and news of `run_all`s."""

    tasks: list[Order] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    succeeded: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)
    """Each is answered with a last `Tally`."""
    missed: list[Tally] = field(default_factory=list)
    """For each that was aborted, the calls that this worker has missed."""


@dataclass
class Answers:
    """From a worker."""

    tasks: list[Answer]
    tallies: list[Tally]


async def say_goodbye(comm: "MPI.Comm", rank: int, tag: int) -> None:
    """Send the last message. It waits for nothing, and nobody need be there to take it."""
    with suppress(MPI.MPIError):
        request = await comm.isend(None, rank, tag)
        request.add_done_callback(lambda _: request.cancelled() or request.exception())
