"""Fails a program for a forgotten ``await`` that no session sees: one outside it, or still held.

The library is imported only once the program has done so itself.
"""

import contextlib
import gc
import importlib
import itertools
import sys
from collections.abc import Coroutine, Iterator
from typing import Any

from aiompi.bootstrap.traps import Trap


def _forgotten() -> Any:
    return importlib.import_module("aiompi.runtime.forgotten")


def _is_in_use() -> bool:
    return "aiompi.comm.base" in sys.modules


def _is_our_warning(text: str) -> bool:
    return text.endswith("never awaited") and _is_in_use() and _forgotten().is_our_warning(text)


def _is_our_call(value: object) -> bool:
    possible = issubclass(type(value), Coroutine) and _is_in_use()
    return possible and _forgotten().name_of_call(value) is not None


def drop_kept_calls(namespace: dict[str, Any]) -> None:
    """Delete the globals that hold our coroutines, so that any that never started says so now."""
    for name in list(namespace):
        if _holds_our_call(namespace.get(name)):
            # The error names the code that drops the call, so that code is named for the global.
            deletion = compile("del namespace[name]", f"<the global {name!r}>", "exec")
            exec(deletion, {"namespace": namespace, "name": name})


def _holds_our_call(value: Any) -> bool:
    if type(value) is dict:
        value = list(value.values())
    if type(value) not in (list, tuple, set):
        return _is_our_call(value)
    # Looking at the types first keeps this quick for a long list of numbers.
    coroutines = any(issubclass(kind, Coroutine) for kind in set(map(type, value)))
    return coroutines and any(map(_is_our_call, value))


def _finalise_other_calls() -> None:
    """Do for calls that any other object holds what the interpreter's exit would do too late."""
    if not _is_in_use() or len(sys._current_frames()) > 1:  # a thread may be about to await one
        return
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, Coroutine)}
    for call in itertools.compress(objects, map(kinds.__contains__, map(type, objects))):
        if getattr(call, "cr_await", None) is None and _is_our_call(call):
            try:
                exec(compile("call.__del__()", "<the program's end>", "exec"), {"call": call})
            except RuntimeWarning as warning:  # from an awaitable of our own
                call.close()
                raise _forgotten().error_for(str(warning), "the program's end") from None


@contextlib.contextmanager
def watching(namespace: dict[str, Any]) -> Iterator[None]:
    """Raise for the first forgotten call, if the block would otherwise end well."""
    errors: list[Exception] = []

    def catch(unraisable: Any) -> bool:
        error = _forgotten().forgotten_call(unraisable) if _is_in_use() else None
        if error is not None:
            errors.append(error)
        return error is not None

    def check() -> None:
        drop_kept_calls(namespace)
        if not errors:
            _finalise_other_calls()
        if errors:
            raise errors[0] from None

    trap = Trap(_is_our_warning, catch)
    try:
        yield
    except SystemExit as ending:
        if ending.code in (0, None):
            check()
        raise
    except Exception as error:
        if _is_in_use():
            _forgotten().explain_misplaced_await(error)
        raise
    else:
        check()
    finally:
        trap.remove()
