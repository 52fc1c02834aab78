"""Finds the user's line behind a task or an operation, for stall reports and traces.

A call that is handed to ``gather`` or ``create_task`` runs in a task with none of the user's code.
Its line is where another task waits for that one.
"""

import asyncio
import contextlib
import inspect
import sys
import threading
from collections.abc import Collection, Iterator
from functools import partial
from types import FrameType
from typing import Any

from aiompi._util.call_site import (
    Site,
    coroutine_frames,
    innermost_user_site,
    stack_frames,
)
from aiompi.core import progress_thread
from aiompi.core.blocked_threads import BlockedThread
from aiompi.core.operation import Operation, Waiter

ASYNC_CODE = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
OWN_NAMES = ("aiompi", "Pool: ")
"""How the names of our own tasks and threads begin."""
POOL_TASK, POOL_THREAD = "Pool: task", "aiompi.Pool"
IDLE_EXECUTOR = ("concurrent.futures.thread", "_worker")


def running_site() -> Site | None:
    """The user's line for which the current task runs. None in a callback of the loop."""
    frames = stack_frames(sys._getframe())
    # The frames below the outermost coroutine are those that run the event loop.
    while frames and not frames[-1].f_code.co_flags & ASYNC_CODE:
        frames.pop()
    if site := innermost_user_site(frames):
        return site
    task = asyncio._get_running_loop() and asyncio.current_task()
    return site_behind(task) if task else None


def thread_sites(ignored: Collection[int]) -> Iterator[Site]:
    """The innermost line of the user's in each other thread that has one."""
    for thread, top in sys._current_frames().items():
        if thread not in (threading.get_ident(), *ignored) and (site := _thread_site(top)):
            yield site


def _thread_site(top: FrameType | None) -> Site | None:
    """A thread that only runs the standard library, such as an idle executor, has no site."""
    return innermost_user_site(
        frame
        for frame in stack_frames(top)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in sys.stdlib_module_names
    )


def suspended_site(task: asyncio.Task[Any]) -> Site | None:
    """The innermost line of the user's in ``task`` itself."""
    return innermost_user_site(coroutine_frames(task.get_coro()))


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
    for callback, *_ in future._callbacks or ():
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
    for owner in _watchers_of(operation):
        if isinstance(owner, Operation):
            return origin_of(owner)
        if isinstance(owner, asyncio.Task):
            return owner
        if isinstance(owner, BlockedThread):
            return owner.site
    return None


def _watchers_of(operation: Operation) -> Iterator[Any]:
    """The tasks, threads, requests and larger operations that its end will wake."""
    for watcher in [operation.watcher, *(operation.later_watchers or ())]:
        function = watcher.func if isinstance(watcher, partial) else watcher
        owner: Any = getattr(function, "__self__", watcher)
        yield getattr(owner.callback, "__self__", None) if isinstance(owner, Waiter) else owner


def waiting_for(operation: Operation) -> set[asyncio.Task[Any] | BlockedThread]:
    """The tasks and threads that wait for ``operation``, or for a request or task that does."""
    reached: list[Any] = [operation]
    known = {id(operation)}
    for each in reached:
        if isinstance(each, Operation):
            woken = [*_watchers_of(each), each.parent]
        elif asyncio.isfuture(each):
            # A task group's parent waits for its tasks only once the block has ended.
            groups = (getattr(entry[0], "__self__", None) for entry in each._callbacks or ())
            woken = [getattr(group, "_on_completed_fut", None) for group in groups]
            woken += [f for f in _woken_by(each) if getattr(f, "_fut_waiter", each) is each]
        else:
            continue
        reached += [other for other in woken if id(other) not in known]
        known.update(map(id, woken))
    return {each for each in reached if isinstance(each, asyncio.Task | BlockedThread)}


def is_users_task(task: asyncio.Task[Any]) -> bool:
    """False for a task that aiompi has made, unless it runs the program's code."""
    return not task.get_name().startswith(OWN_NAMES) or suspended_site(task) is not None


def runs_users_code(thread: threading.Thread) -> bool:
    """Whether a line of the user's is on its stack."""
    return _thread_site(sys._current_frames().get(thread.ident or 0)) is not None


def other_threads(ignored: Collection[int] = ()) -> list[threading.Thread]:
    """The program's threads beside this one. One that waits for work does not count."""
    frames, found = sys._current_frames(), []
    for thread in threading.enumerate():
        top = frames.get(thread.ident or 0)
        if top is None or thread.ident in (
            threading.get_ident(),
            *ignored,
            *progress_thread.idents,
        ):
            continue
        if thread.name.startswith(OWN_NAMES):
            if runs_users_code(thread):
                found.append(thread)
        elif (top.f_globals.get("__name__"), top.f_code.co_name) != IDLE_EXECUTOR:
            found.append(thread)
    return found
