"""Pickles the functions and classes that have no name on the other side. Needs cloudpickle."""

import sys
from pkgutil import resolve_name
from typing import Any

import cloudpickle

from aiompi.pool.packing import is_of_main

COPIED_MAIN: dict[str, Any] = {"__name__": "__main__"}
"""On a spawned worker: the globals of every function that came from the caller's ``__main__``.

With globals of its own, as cloudpickle gives it, a task could not see what an earlier one set up.
"""


class _CopiedMain:
    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (f"{__name__}:COPIED_MAIN",)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies ``__main__``'s functions and classes only for a receiver that does not have them."""

    copy_main = False

    def dump(self, value: object) -> None:
        if self.copy_main:
            self.globals_ref[id(vars(sys.modules["__main__"]))] = _CopiedMain()
        super().dump(value)

    def reducer_override(self, value: Any) -> Any:
        if not self.copy_main and is_of_main(value) and "<" not in value.__qualname__:
            return resolve_name, (f"__main__:{value.__qualname__}",)
        return super().reducer_override(value)
