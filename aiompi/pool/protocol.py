"""The messages between a pool's manager and its workers.

A message carries everything that was queued since the last one. So batches form under load, and a
single task never waits. Every task gets exactly one reply. Each side's last message is ``None``.

The messages are instances of classes, so that ``allow_pickle=False`` rejects them. As plain lists
they would carry their pickles past that check.
"""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import aiompi as MPI
from aiompi.pool.recovery import CallReport
from aiompi.serialization.pickling import InternalMessage

MANAGER_TAG, WORKER_TAG = 0, 1
"""The tags of the messages that the manager and the workers send."""

Packed = bytes | list[Any]
"""A pickle; or a long one, followed by the large buffers that it refers to."""

TaskRequest = tuple[int, Packed | None, Packed, bool, int]
"""A task's number, its function (`None`: the worker's initializer), its arguments, whether the
function is a coroutine function, and the number of its `run_all`, or 0 if any worker may run it."""

TaskReply = tuple[int, int, Any, int]
"""A task's number, one of the outcomes below, that outcome's value, and the microseconds taken."""

RETURNED = 0
"""The value is the packed result."""
RAISED = 1
"""The value is the packed exception (None if that failed), its summary and its traceback."""
NOT_RUN = 2
"""The task was cancelled, or is returned to the manager unstarted."""


@dataclass
class WorkerOptions(InternalMessage):
    """The arguments that a worker gave to `Pool`."""

    concurrency: int
    has_initializer: bool


@dataclass
class ManagerMessage(InternalMessage):
    """Tasks to run, the numbers of tasks to cancel, and the outcomes of `run_all` calls."""

    tasks: list[TaskRequest] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    succeeded: list[int] = field(default_factory=list)
    aborted: list[int] = field(default_factory=list)
    """The worker replies to each with its last `CallReport`."""
    missed: list[CallReport] = field(default_factory=list)
    """For each aborted `run_all`, the collective calls that this worker did not make."""


@dataclass
class WorkerMessage(InternalMessage):
    """Replies to tasks, and reports of the collective calls made in `run_all`."""

    tasks: list[TaskReply]
    reports: list[CallReport]


async def send_close(comm: "MPI.Comm", rank: int, tag: int) -> None:
    """Send the last message, without waiting. It is no error if the receiver is gone."""
    with suppress(MPI.MPIError):
        request = await comm.isend(None, rank, tag)
        request.add_done_callback(lambda _: request.cancelled() or request.exception())
