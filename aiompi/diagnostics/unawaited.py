"""Turns a forgotten ``await`` of an aiompi call into an error.

Python warns when it finalizes a coroutine that never started. A warning filter turns that warning
into an exception, which reaches ``sys.unraisablehook``, and from there the installed handlers. The
warning has only a name, so that is looked up among the coroutine functions of the API. The calls
themselves pay nothing for the check.

The launcher installs a handler before the program runs. So this module does not import the library.
"""

import contextlib
import functools
import gc
import importlib
import itertools
import re
import sys
import threading
import warnings
from collections.abc import Callable, Coroutine, Iterator
from types import CoroutineType
from typing import Any, SupportsIndex

from aiompi._util.call_site import PACKAGE, caller_site, format_site
from aiompi.errors import MPIError, misplaced_await

Handler = Callable[[MPIError], bool]
"""Gets the error for a forgotten call, and returns whether it took it. It runs in a finalizer."""

WARNING = r"coroutine '(.+)' was never awaited"
CALL_COROUTINE_PREFIX = "aiompi."
"""What an `InlineCoroutine` puts before the name of its call in the warning."""
COMPILED_TYPE = r"_cython_\w+\.coroutine"

_handlers: list[Handler] = []
_lock = threading.RLock()


def install(handler: Handler) -> None:
    """Pass forgotten calls to ``handler``, before any handler that was installed earlier."""
    if _library_is_loaded():
        importlib.import_module("aiompi._api")  # now, and not inside a finalizer
    with _lock:
        _handlers.append(handler)
        with warnings.catch_warnings():
            pass  # makes Python forget which warnings it has shown once already
        restore_filter()


def uninstall(handler: Handler) -> None:
    """Undo `install`. If the program has wrapped our hook, it stays, and passes calls on."""
    with _lock:
        _handlers.remove(handler)
        if not _handlers:
            warnings.filters = [each for each in warnings.filters if each is not FILTER]
            if isinstance(sys.unraisablehook, _UnraisableHook):
                sys.unraisablehook = sys.unraisablehook.previous


def restore_filter() -> None:
    """Put the filter back. The end of an older ``catch_warnings`` block removes it."""
    if type(warnings.filters) is not _PinnedFilters:
        warnings.filters = _PinnedFilters(warnings.filters)


def explain_misplaced_await(error: BaseException | None) -> None:
    """If ``error`` comes from using a call as if it were its result, say where ``await`` goes."""
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            explain_misplaced_await(each)
    elif isinstance(error, AttributeError) and (call := _name_of_call(error.obj)):
        error.args = (misplaced_await(call, str(error.name)),)
        coroutine: Any = error.obj
        error.obj = None
        coroutine.close()  # otherwise it would be reported again, as forgotten
    elif isinstance(error, TypeError) and re.search(COMPILED_TYPE, str(error)):
        # A compiled coroutine that is dropped during an error gives no warning.
        advice = "await the call before you use its result, as in `(await comm.recv())[0]`"
        error.args = (f"{re.sub(COMPILED_TYPE, 'coroutine', str(error))}; {advice}",)


# Recognizing aiompi's calls


def _library_is_loaded() -> bool:
    return "aiompi.comm.base" in sys.modules


@functools.lru_cache(1)
def _api_coroutines(modules_loaded: int) -> frozenset[str]:
    """The qualified names of the public coroutine functions and methods that are loaded."""
    import inspect  # the library has loaded it, and the launcher starts faster without

    packages = [sys.modules.get(name) for name in ("aiompi", "aiompi.darray", "aiompi.testing")]
    public = {name for package in packages for name in getattr(package, "__all__", ())}
    # Asking the package for a name would import its module, here inside a finalizer.
    modules = [vars(each) for name, each in sys.modules.copy().items() if name[:7] == "aiompi."]
    names = set()
    for value in [module[name] for module in modules for name in public & module.keys()]:
        owners = value.__mro__ if isinstance(value, type) else ()
        members = [each for owner in owners for each in vars(owner).items() if each[0][0] != "_"]
        for _, member in [("", value), *members]:
            function = getattr(member, "__func__", member) if owners else member
            if inspect.iscoroutinefunction(function) and function.__module__[:7] == "aiompi.":
                names.add(function.__qualname__)
    return frozenset(names)


def _call_in(warning: str) -> str | None:
    """The name of the call, if ``warning`` says that an aiompi call was never awaited."""
    match = re.fullmatch(WARNING, warning) if _library_is_loaded() else None
    if match is None:
        return None
    name = match[1]
    ours = name.startswith(CALL_COROUTINE_PREFIX) or name in _api_coroutines(len(sys.modules))
    return name.rpartition(".")[2] if ours else None


def _name_of_call(value: object) -> str | None:
    """The name of the call, if ``value`` is the coroutine of an aiompi call."""
    if not issubclass(type(value), Coroutine) or _is_users_coroutine(value):
        return None
    if type(value).__module__.startswith("aiompi."):
        return repr(value).removeprefix("<coroutine ").partition("(")[0].rpartition(".")[2]
    return _call_in(f"coroutine '{getattr(value, '__qualname__', '')}' was never awaited")


def _is_users_coroutine(value: object) -> bool:
    """The program's own coroutine may have the same name as one of aiompi's."""
    return isinstance(value, CoroutineType) and not value.cr_code.co_filename.startswith(PACKAGE)


def _error_for(warning: str, place: str) -> MPIError:
    call = _call_in(warning)
    missing = "async for" if call == "map" else "await"
    return MPIError(
        f"{call}(...) was never awaited, near {place}; it does nothing without `{missing}`"
    )


# Catching the warning, whatever filters and hook the program sets


class _UnraisableHook:
    """Passes forgotten calls to the handlers, and everything else to the previous hook."""

    def __init__(self) -> None:
        self.previous = sys.unraisablehook

    def __call__(self, unraisable: Any) -> None:
        warning = unraisable.exc_value
        ours = type(warning) is RuntimeWarning and _call_in(str(warning))
        if ours and not _is_users_coroutine(_coroutine_of(unraisable)):
            error = _error_for(str(warning), format_site(caller_site()))
            if any(handler(error) for handler in _handlers[::-1]):
                return
        self.previous(unraisable)


def _coroutine_of(unraisable: Any) -> object:
    """From Python 3.14 on, only the frame that warned still has the coroutine."""
    frames = unraisable.exc_traceback
    if frames is None or frames.tb_frame.f_code.co_name != "_warn_unawaited_coroutine":
        return unraisable.object
    return frames.tb_frame.f_locals["coro"]


class _WarningPattern:
    """Takes the place of the regular expression in a warning filter."""

    pattern = "(?!)"  # for code that copies filters to another process

    def match(self, text: str) -> bool:
        """Whether this is the warning for a forgotten aiompi call."""
        wanted = bool(_handlers) and _call_in(text) is not None
        # The hook is set only now, since the program may have replaced it.
        if wanted and not isinstance(sys.unraisablehook, _UnraisableHook):
            sys.unraisablehook = _UnraisableHook()
        return wanted


FILTER: Any = ("error", _WarningPattern(), RuntimeWarning, None, 0)


class _PinnedFilters(list[Any]):
    """A list of warning filters in which `FILTER` stays first, also in a copy."""

    def __init__(self, filters: Any) -> None:
        super().__init__(filters)
        self._restore()

    def _restore(self) -> None:
        super().__setitem__(slice(None), [FILTER, *(each for each in self if each is not FILTER)])

    def insert(self, index: SupportsIndex, item: Any) -> None:
        super().insert(index, item)
        self._restore()

    def clear(self) -> None:
        del self[:]

    def __setitem__(self, index: Any, value: Any) -> None:
        super().__setitem__(index, value)
        self._restore()

    def __delitem__(self, index: Any) -> None:
        super().__delitem__(index)
        self._restore()

    def __getitem__(self, index: Any) -> Any:
        return _PinnedFilters(self) if index == slice(None) else super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ([each for each in self if each is not FILTER],)


# Checking a whole program, for the launcher


@contextlib.contextmanager
def check_program(namespace: dict[str, Any]) -> Iterator[None]:
    """Raise the error for the first forgotten call, if the block would otherwise succeed.

    This also finds the calls that were made outside a session, and those that the program still
    holds at its end. ``namespace`` is the program's globals.
    """
    errors: list[MPIError] = []

    def handler(error: MPIError) -> bool:
        errors.append(error)
        return True

    def check() -> None:
        drop_kept_calls(namespace)
        if not errors:
            _finalize_other_calls()
        if errors:
            raise errors[0] from None

    install(handler)
    try:
        yield
    except SystemExit as ending:
        if ending.code in (0, None):
            check()
        raise
    except Exception as error:
        if _library_is_loaded():
            explain_misplaced_await(error)
        raise
    else:
        check()
    finally:
        uninstall(handler)


def drop_kept_calls(namespace: dict[str, Any]) -> None:
    """Delete the globals that hold aiompi calls, so that any that never started warns now."""
    for name in list(namespace):
        if _holds_call(namespace.get(name)):
            # The error names the code that drops the call, so that code is named after the global.
            deletion = compile("del namespace[name]", f"<the global {name!r}>", "exec")
            exec(deletion, {"namespace": namespace, "name": name})


def _holds_call(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if type(value) not in (list, tuple, set):
        return _name_of_call(value) is not None
    # Looking at the types first keeps this quick for a long list of numbers.
    coroutines = any(issubclass(kind, Coroutine) for kind in set(map(type, value)))
    return coroutines and any(map(_name_of_call, value))


def _finalize_other_calls() -> None:
    """Finalize the calls that other objects hold. The interpreter's exit would do it too late."""
    if not _library_is_loaded():
        return
    from aiompi.core import progress_thread

    if len(sys._current_frames().keys() - progress_thread.idents) > 1:  # one may yet await it
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Coroutine)}
    for call in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        if getattr(call, "cr_await", None) is None and _name_of_call(call):
            try:
                exec(compile("call.__del__()", "<the program's end>", "exec"), {"call": call})
            except RuntimeWarning as warning:  # from an `InlineCoroutine`
                call.close()
                raise _error_for(str(warning), "the program's end") from None
