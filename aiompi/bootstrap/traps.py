"""`Trap`: makes a warning that a finaliser gives reach a hook, whatever the program's filters say.

It imports nothing of the library, so the launcher can set one before the program has run.
"""

import contextlib
import sys
import warnings
from collections.abc import Callable
from typing import Any

MUTATION_HOOKS = ("_filters_mutated", "_filters_mutated_lock_held")
"""What `warnings` calls after each change to its filters, in one Python version or another."""


class Trap:
    """Keeps an "error" filter first. ``catch`` says whether it dealt with an unraisable."""

    def __init__(self, pattern: Any, catch: Callable[[Any], bool]) -> None:
        self.filter = ("error", pattern, RuntimeWarning, None, 0)
        self.catch = catch
        self.active = True
        self.previous_hook = sys.unraisablehook
        sys.unraisablehook = self._on_unraisable
        self.module: Any = getattr(warnings, "_wm", warnings)
        self.name = [name for name in MUTATION_HOOKS if hasattr(self.module, name)][-1]
        self.previous_mutated = getattr(self.module, self.name)
        setattr(self.module, self.name, self._on_mutation)
        self.module._filters_mutated()  # which calls ours, with the lock that Python 3.14 wants

    def remove(self) -> None:
        """Undo it all. A hook that another has wrapped since stays, and only passes calls on."""
        self.active = False
        if sys.unraisablehook == self._on_unraisable:
            sys.unraisablehook = self.previous_hook
        if getattr(self.module, self.name) == self._on_mutation:
            setattr(self.module, self.name, self.previous_mutated)
        self._remove_filter()

    def _remove_filter(self) -> None:
        with contextlib.suppress(ValueError):  # the program has reset the filters
            self.module.filters.remove(self.filter)

    def _on_mutation(self) -> None:
        if self.active:
            self._remove_filter()
            self.module.filters.insert(0, self.filter)
        self.previous_mutated()

    def _on_unraisable(self, unraisable: Any) -> None:
        if not (self.active and self.catch(unraisable)):
            self.previous_hook(unraisable)
