"""Turns Python's "coroutine was never awaited" warning into a failure, for aiompi's coroutines.

The warning has only a name, which is looked up among the API's coroutine functions. A call that
returns an awaitable of our own gives the same warning itself. The calls pay nothing for this.
"""

import asyncio
import functools
import importlib
import inspect
import logging
import os
import re
import sys
from collections.abc import Coroutine, Iterator
from typing import Any

from aiompi._util.warning_traps import WarningTrap
from aiompi.core.call_site import PACKAGE, caller_site, format_site
from aiompi.errors import MPIError, misplaced_await

log = logging.getLogger("aiompi")

WARNING = re.compile(r"coroutine '(.+)' was never awaited")
OWN_AWAITABLE = "Collective."
"""What our own awaitables put before the name of their call."""
COMPILED_TYPE = re.compile(r"_cython_\w+\.coroutine")


@functools.lru_cache(1)
def _api_coroutines(modules_loaded: int) -> frozenset[str]:
    return frozenset(_find_api_coroutines())


def _find_api_coroutines() -> Iterator[str]:
    """The qualified names of the public coroutine functions and methods that are loaded."""
    packages = [sys.modules.get(name) for name in ("aiompi", "aiompi.darray", "aiompi.testing")]
    public = {name for package in packages for name in getattr(package, "__all__", ())}
    # Asking the package for a name would import its module, here inside a finaliser.
    modules = [vars(each) for name, each in sys.modules.copy().items() if name[:7] == "aiompi."]
    for value in [module[name] for module in modules for name in public & module.keys()]:
        owners = value.__mro__ if isinstance(value, type) else ()
        members = [each for owner in owners for each in vars(owner).items() if each[0][0] != "_"]
        for _, member in [("", value), *members]:
            function = getattr(member, "__func__", member) if owners else member
            if inspect.iscoroutinefunction(function) and function.__module__[:7] == "aiompi.":
                yield function.__qualname__


def call_in(warning: str) -> str | None:
    """The name of the call, if this is the text of the warning for one of ours."""
    match = WARNING.fullmatch(warning)
    if match is None:
        return None
    ours = match[1].startswith(OWN_AWAITABLE) or match[1] in _api_coroutines(len(sys.modules))
    return match[1].rpartition(".")[2] if ours else None


def is_our_warning(text: str) -> bool:
    """Whether ``text`` says that a call of ours was never awaited."""
    return call_in(text) is not None


def name_of_call(value: object) -> str | None:
    """The name of the call, if ``value`` is what one of ours has returned to be awaited."""
    if not issubclass(type(value), Coroutine) or is_namesake(value):
        return None
    if type(value).__module__.startswith("aiompi."):
        return repr(value).removeprefix("<coroutine ").partition("(")[0].rpartition(".")[2]
    return call_in(f"coroutine '{getattr(value, '__qualname__', '')}' was never awaited")


def is_namesake(coroutine: object) -> bool:
    """Whether this is the program's own coroutine, which only shares a name with one of ours."""
    return inspect.iscoroutine(coroutine) and not coroutine.cr_code.co_filename.startswith(
        PACKAGE + os.sep
    )


def explain_misplaced_await(error: BaseException | None) -> None:
    """Say where ``await`` belongs, if ``error`` comes of using a call in place of its result."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            explain_misplaced_await(each)
    elif isinstance(error, AttributeError) and (call := name_of_call(error.obj)):
        error.args = (misplaced_await(call, str(error.name)),)
        coroutine: Any = error.obj
        error.obj = None
        coroutine.close()  # or it would be reported again, as forgotten
    elif isinstance(error, TypeError) and COMPILED_TYPE.search(str(error)):
        # A compiled coroutine that is dropped during an error gives no warning.
        advice = "await the call before you use its result, as in `(await comm.recv())[0]`"
        error.args = (f"{COMPILED_TYPE.sub('coroutine', str(error))}; {advice}",)


def _coroutine_of(unraisable: Any) -> object:
    """From Python 3.14 on, only the frame that warned still has the coroutine."""
    frames = unraisable.exc_traceback
    if frames is None or frames.tb_frame.f_code.co_name != "_warn_unawaited_coroutine":
        return unraisable.object
    return frames.tb_frame.f_locals["coro"]


def forgotten_call(unraisable: Any) -> MPIError | None:
    """The error for a forgotten call of ours, if that is what a finaliser has raised."""
    warning = unraisable.exc_value
    ours = type(warning) is RuntimeWarning and is_our_warning(str(warning))
    if not ours or is_namesake(_coroutine_of(unraisable)):
        return None
    return error_for(str(warning), format_site(caller_site()))


def error_for(warning: str, place: str) -> MPIError:
    """The error that stands for the warning of a forgotten call of ours."""
    call = call_in(warning)
    missing = "async for" if call == "map" else "await"
    return MPIError(
        f"{call}(...) was never awaited, near {place}; it does nothing without `{missing}`"
    )


class ForgottenAwaits:
    """Keeps the first forgotten call as ``error``, and cancels ``task``, which then raises it."""

    def __init__(self) -> None:
        self.error: MPIError | None = None
        self.task: asyncio.Task[Any] | None = None
        self.cancelled_task = False

    def install(self) -> None:
        """Begin to watch."""
        importlib.import_module("aiompi._api")  # now, and not inside a finaliser
        self.trap = WarningTrap(is_our_warning, self._catch)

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
