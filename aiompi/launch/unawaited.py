"""Fails a program for a forgotten ``await`` that no session sees: one outside it, or in a global.

The library is imported only once the program has done so itself.
"""

import contextlib
import importlib
import sys
from collections.abc import Coroutine, Iterator
from typing import Any

from aiompi.bootstrap.traps import Trap


def _forgotten() -> Any:
    return importlib.import_module("aiompi.runtime.forgotten")


class OurWarning:
    """Stands in a warning filter for the pattern, which it takes the whole library to make."""

    pattern = "(?!)"  # for those who copy filters to another process

    def match(self, text: str) -> bool:
        """Whether ``text`` is the warning for one of our coroutines."""
        possible = text.endswith("was never awaited") and "aiompi.comm.facet" in sys.modules
        return possible and _forgotten().warning_pattern().match(text) is not None


def _is_our_call(value: object) -> bool:
    return issubclass(type(value), Coroutine) and OurWarning().match(
        f"coroutine '{getattr(value, '__qualname__', '')}' was never awaited"
    )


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


@contextlib.contextmanager
def watching(namespace: dict[str, Any]) -> Iterator[None]:
    """Raise for the first forgotten call, if the block would otherwise end well."""
    errors: list[Exception] = []

    def catch(unraisable: Any) -> bool:
        ours = type(unraisable.exc_value) is RuntimeWarning and OurWarning().match(
            str(unraisable.exc_value)
        )
        error = _forgotten().forgotten_call(unraisable) if ours else None
        if error is not None:
            errors.append(error)
        return error is not None

    def check() -> None:
        drop_kept_calls(namespace)
        if errors:
            raise errors[0] from None

    trap = Trap(OurWarning(), catch)
    try:
        yield
    except SystemExit as ending:
        if ending.code in (0, None):
            check()
        raise
    else:
        check()
    finally:
        trap.remove()
