"""Runs a coroutine that needs asyncio, such as ``join``, for a thread that is in a blocking call.

Each thread has a loop of its own for that, so the call also works inside someone else's running
loop. The loop is kept, because an open port or a spawned job goes on using it in later calls.
"""

import asyncio
import os
import selectors
import threading
from collections.abc import Coroutine
from typing import Any

from aiompi.leaf import lock

_local = threading.local()


class PrivateLoop(asyncio.SelectorEventLoop):
    """It uses ``poll``: a forked child that closes an epoll loop would change its parent's."""

    is_private = True

    def __init__(self) -> None:
        super().__init__(selectors.PollSelector())
        self.process, self.thread = os.getpid(), threading.get_ident()


class LoopOwner:
    """Closes a loop when its thread ends."""

    def __init__(self) -> None:
        self.loop = PrivateLoop()

    def __del__(self) -> None:
        if not self.loop.is_running():
            self.loop.close()


def run_on_private_loop(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Return the result of ``coroutine``. Ctrl-C cancels it, and is raised once it has ended."""
    owner = getattr(_local, "owner", None)
    if owner is None or owner.loop.process != os.getpid():
        owner = _local.owner = LoopOwner()
    elif owner.loop.is_running():  # in a signal handler or a callback
        owner = LoopOwner()
    outer = asyncio._get_running_loop()
    outer_task = None if outer is None else asyncio.current_task(outer)
    if outer_task is not None:
        asyncio._leave_task(outer_task.get_loop(), outer_task)
    asyncio._set_running_loop(None)
    try:
        return lock.call_released(_run, owner.loop, coroutine)
    finally:
        asyncio._set_running_loop(outer)
        if outer_task is not None:
            asyncio._enter_task(outer_task.get_loop(), outer_task)


def _run(loop: PrivateLoop, coroutine: Coroutine[Any, Any, Any]) -> Any:
    task = loop.create_task(coroutine, name="aiompi blocking call")
    try:
        return loop.run_until_complete(task)
    finally:
        if task.cancel():
            loop.run_until_complete(asyncio.gather(task, return_exceptions=True))
