"""Passes a warning that a finaliser gives to a callback, whatever the program's filters are.

A filter turns the warning into an exception. Raised in a finaliser, that goes to
``sys.unraisablehook``. This module imports nothing of the library, so the launcher can set a trap
before the program has run.
"""

import sys
import warnings
from collections.abc import Callable
from typing import Any, SupportsIndex

traps: list["WarningTrap"] = []


class WarningTrap:
    """``wants`` is given the text of each warning. ``catch`` says if it took an unraisable."""

    def __init__(self, wants: Callable[[str], bool], catch: Callable[[Any], bool]) -> None:
        self.wants = wants
        self.catch = catch
        traps.append(self)
        with warnings.catch_warnings():
            pass  # Python now forgets which warnings it has shown, and would not show again
        self.renew()

    def renew(self) -> None:
        """Put our filter back, if a ``catch_warnings`` block older than the trap has ended."""
        if type(warnings.filters) is not _PinnedFilters:
            warnings.filters = _PinnedFilters(warnings.filters)

    def remove(self) -> None:
        """Undo it. A hook that another has wrapped since stays, and only passes calls on."""
        traps.remove(self)
        if not traps:
            warnings.filters = [each for each in warnings.filters if each is not FILTER]
            if isinstance(sys.unraisablehook, _UnraisableHook):
                sys.unraisablehook = sys.unraisablehook.previous


class _UnraisableHook:
    """Shows each unraisable exception to the traps, the latest first."""

    def __init__(self) -> None:
        self.previous = sys.unraisablehook

    def __call__(self, unraisable: Any) -> None:
        if not any(trap.catch(unraisable) for trap in traps[::-1]):
            self.previous(unraisable)


class _TrapPattern:
    """Stands in the filter for a regular expression."""

    pattern = "(?!)"  # for those who copy filters to another process

    def match(self, text: str) -> bool:
        """Whether a trap wants this warning."""
        wanted = any(trap.wants(text) for trap in traps[:])
        if wanted and not isinstance(sys.unraisablehook, _UnraisableHook):
            sys.unraisablehook = (
                _UnraisableHook()
            )  # only now, since the program may have set its own
        return wanted


FILTER: Any = ("error", _TrapPattern(), RuntimeWarning, None, 0)


class _PinnedFilters(list[Any]):
    """A list of warning filters in which ours stays first. So does it in a copy."""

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
