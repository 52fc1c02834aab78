"""Finds the user's line behind a task or an operation, for stall reports and traces.

A call that is handed to ``gather`` or ``create_task`` runs in a task with none of the user's code.
Its line is where another task waits for that one.
"""

import asyncio
import contextlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any

from aiompi.core.operation import Operation, Waiter
from aiompi.core.sites import PACKAGE, Site

MACHINERY = (
    *(PACKAGE + os.sep, "aiompi/"),
    *(os.path.dirname(asyncio.__file__) + os.sep, contextlib.__file__),
)
ASYNC_CODE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


def running_site() -> Site | None:
    """The line on whose behalf the current task runs; `None` in a callback of the loop."""
    site = None
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if site is None and not frame.f_code.co_filename.startswith(MACHINERY):
            site = frame.f_code, frame.f_lasti
        # A line with no coroutine round it is the one that runs the loop.
        if site is not None and frame.f_code.co_flags & ASYNC_CODE:
            return site
        frame = frame.f_back
    task = asyncio._get_running_loop() and asyncio.current_task()
    return site_behind(task) if task else None


def thread_sites() -> Iterator[Site]:
    """The innermost line of the user's in each other thread that has one."""
    for thread, top in sys._current_frames().items():
        if thread != threading.get_ident():
            frames = (frame for frame, _ in traceback.walk_stack(top) if _is_users(frame))
            yield from ((frame.f_code, frame.f_lasti) for frame in islice(frames, 1))


def _is_users(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return not (
        package in sys.stdlib_module_names or frame.f_code.co_filename.startswith(MACHINERY)
    )


def suspended_site(task: asyncio.Task[Any]) -> Site | None:
    """The innermost line of the user's in ``task`` itself."""
    site = None
    coroutine: object = task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        if not frame.f_code.co_filename.startswith(MACHINERY):
            site = frame.f_code, frame.f_lasti
        coroutine = getattr(coroutine, "cr_await", None)
    return site


def site_behind(task: asyncio.Task[Any]) -> Site | None:
    """The user's line in ``task``, or else in the nearest task that waits for it."""
    futures: list[asyncio.Future[Any]] = [task]
    for future in futures:
        if isinstance(future, asyncio.Task) and (site := suspended_site(future)):
            return site
        futures.extend(each for each in _woken_by(future) if each not in futures)
    return None


def _woken_by(future: asyncio.Future[Any]) -> Iterator[asyncio.Future[Any]]:
    """asyncio keeps no record of who awaits whom, except inside a future's callbacks."""
    for callback, _ in future._callbacks or ():
        owner = getattr(callback, "__self__", None)
        held = [getattr(owner, "_parent_task", owner)]  # a task's own wake-up, or a TaskGroup's
        if isinstance(callback, partial):  # wait_for
            held += callback.args
        elif inspect.isfunction(callback):  # gather, wait and shield
            with contextlib.suppress(ValueError):  # an empty cell
                held += [cell.cell_contents for cell in callback.__closure__ or ()]
        yield from (each for each in held if isinstance(each, asyncio.Future))


def origin_of(operation: Operation) -> Site | asyncio.Task[Any] | None:
    """Where it was started, or the task that awaits it or a larger one that it is a part of."""
    started: Site | None = operation.site
    if started is not None:
        return started
    for watcher in [operation.watcher, *(operation.later_watchers or ())]:
        function = watcher.func if isinstance(watcher, partial) else watcher
        owner: Any = getattr(function, "__self__", watcher)
        if isinstance(owner, Operation):
            return origin_of(owner)
        task = getattr(owner.callback, "__self__", None) if isinstance(owner, Waiter) else None
        if isinstance(task, asyncio.Task):
            return task
    return None
