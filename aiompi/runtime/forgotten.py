"""Turns Python's "coroutine was never awaited" warning into a failure, for aiompi's coroutines.

A filter makes that warning an exception. It is raised in a finaliser, so it reaches
``sys.unraisablehook``, where we pick it up. The calls themselves pay nothing for this.
"""

import asyncio
import functools
import inspect
import logging
import os
import re
from typing import Any

from aiompi.bootstrap.traps import Trap
from aiompi.comm import buffered
from aiompi.comm.communicator import Intracomm
from aiompi.comm.persistent import Prequest
from aiompi.comm.probes import Message
from aiompi.core.sites import PACKAGE, caller_site, format_site
from aiompi.errors import MPIError

log = logging.getLogger("aiompi")

NAME_SERVICE = ("Publish_name", "Unpublish_name", "Lookup_name")


@functools.cache
def warning_pattern() -> re.Pattern[str]:
    """Matches the warning for each public coroutine function, and for any collective."""
    names = {"join", "leave", "Init", "Init_thread", "Finalize", *NAME_SERVICE} | {
        re.escape(function.__qualname__)
        for owner in (Intracomm, Prequest, Message, buffered)
        for _, function in inspect.getmembers(owner, inspect.iscoroutinefunction)
    }
    names.add(r"Win(?:Transfers|Epochs)\.\w+")  # by name, since windows are loaded on first use
    names.add(r"Pool\.(?:spawn|submit|run_all|close)")
    return re.compile(rf"coroutine '(Collective\.\w+|{'|'.join(sorted(names))})' was never awaited")


def is_namesake(coroutine: object) -> bool:
    """Whether this is the program's own coroutine, which only shares a name with one of ours."""
    return inspect.iscoroutine(coroutine) and not coroutine.cr_code.co_filename.startswith(
        PACKAGE + os.sep
    )


def _coroutine_of(unraisable: Any) -> object:
    """From Python 3.14 on, only the frame that warned still has the coroutine."""
    frames = unraisable.exc_traceback
    if frames is None or frames.tb_frame.f_code.co_name != "_warn_unawaited_coroutine":
        return unraisable.object
    return frames.tb_frame.f_locals["coro"]


def forgotten_call(unraisable: Any) -> MPIError | None:
    """The error for a forgotten call of ours, if that is what a finaliser has raised."""
    warning = unraisable.exc_value
    match = warning_pattern().match(str(warning)) if type(warning) is RuntimeWarning else None
    if match is None or is_namesake(_coroutine_of(unraisable)):
        return None
    return MPIError(
        f"{match[1].rpartition('.')[2]}(...) was never awaited, near {format_site(caller_site())}; "
        f"it does nothing without `await`"
    )


class ForgottenAwaits:
    """Keeps the first forgotten call as ``error``, and cancels ``task``, which then raises it."""

    def __init__(self) -> None:
        self.error: MPIError | None = None
        self.task: asyncio.Task[Any] | None = None
        self.cancelled_task = False

    def pattern(self) -> str:
        """The warnings to turn into errors."""
        return warning_pattern().pattern

    def install(self) -> None:
        """Begin to watch."""
        self.trap = Trap(re.compile(self.pattern()), self._catch)

    def uninstall(self) -> None:
        """Stop watching."""
        self.task = None
        self.trap.remove()

    def _catch(self, unraisable: Any) -> bool:
        error = forgotten_call(unraisable)
        if error is None:
            return False
        if self.task is None or self.error is not None:
            log.error("%s", error)
        self.error = self.error or error
        if self.task is not None:
            self.task.get_loop().call_soon_threadsafe(self._cancel_task)
        return True

    def _cancel_task(self) -> None:
        if self.task is not None and not self.cancelled_task:
            self.cancelled_task = self.task.cancel()
