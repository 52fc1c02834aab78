"""Say where a stalled rank is, in terms of the user's own code."""

import asyncio
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from aiompi.diagnostics.stall_report import RankReport

MACHINERY = frozenset(
    {"_pytest", "aiompi", "asyncio", "contextlib", "pluggy", "pytest", "runpy", "uvloop"}
)


def describe_task(task: asyncio.Task[Any]) -> RankReport:
    """This rank's pending operations, and where ``task`` is suspended. Call it on the loop."""
    from aiompi.diagnostics.rank_report import task_waits
    from aiompi.runtime import describe_waits

    state = describe_waits()._replace(details=_format(_awaiting_frames(task.get_coro())))
    if state.waits or state.details:
        return state
    # The work has returned, and the tasks that it left have been cancelled.
    strays = task_waits("a task that was left behind won't end, and waits", asyncio.all_tasks())
    return state._replace(waits=strays)


def describe_thread(frame: FrameType) -> RankReport:
    """The stack of a thread that isn't running its loop's callbacks."""
    frames = [outer for outer, _ in traceback.walk_stack(frame)]
    return RankReport(details=["its event loop is blocked", *_format(reversed(frames))])


def _awaiting_frames(coroutine: object) -> Iterator[FrameType]:
    # Task.get_stack gives only the outermost frame of a suspended coroutine.
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = getattr(coroutine, "cr_await", None)


def _format(frames: Iterable[FrameType]) -> list[str]:
    shown = ((frame, frame.f_lineno) for frame in frames if not _is_machinery(frame))
    return "".join(traceback.StackSummary.extract(shown).format()).splitlines()


def _is_machinery(frame: FrameType) -> bool:
    # The spec has a module's real name even while it runs as __main__.
    name = getattr(frame.f_globals.get("__spec__"), "name", "")
    return name.partition(".")[0] in MACHINERY
