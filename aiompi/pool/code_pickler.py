"""Pickles functions and classes that the receiver cannot import. It needs cloudpickle."""

import hashlib
import sys
from pkgutil import resolve_name
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle

from aiompi.serialization.pickling import reduce_device_array

COPIED_MAIN: dict[str, Any] = {"__name__": "__main__"}
"""On a spawned worker: the globals of every function that came from the caller's ``__main__``.

With globals of its own, as cloudpickle gives it, a task could not see what an earlier one set up.
"""
VERSIONS: dict[str, tuple[int, bytes]] = {}
"""On a spawned worker: the `_version` of each global that the caller has sent."""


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
        if (on_device := reduce_device_array(value)) is not NotImplemented:
            return on_device
        of_main = isinstance(value, type | FunctionType) and value.__module__ == "__main__"
        if not self.copy_main and of_main and "<" not in value.__qualname__:
            return resolve_name, (f"__main__:{value.__qualname__}",)
        reduced = super().reducer_override(value)
        in_main = getattr(value, "__globals__", None) is vars(sys.modules["__main__"])
        if not (self.copy_main and isinstance(value, FunctionType) and in_main):
            return reduced
        make, arguments, (attributes, slots), items, pairs, set_state = reduced
        versions = {name: _version(each) for name, each in slots["__globals__"].items()}
        return make, arguments, (set_state, attributes, slots, versions), items, pairs, _set_state


def _version(value: object) -> tuple[int, bytes]:
    """A value that changes when the caller assigns to a global, or changes it in place."""
    digest = hashlib.sha256()
    if not isinstance(value, type | FunctionType | ModuleType):
        file = SimpleNamespace(write=digest.update)
        cloudpickle.dump(value, file, 5, lambda buffer: digest.update(buffer.raw()))
    return id(value), digest.digest()


def _set_state(function: FunctionType, state: tuple[Any, ...]) -> None:
    """On a worker: keep its own value of each global that the caller has not changed."""
    set_state, attributes, slots, versions = state
    for name, version in versions.items():
        is_code = isinstance(slots["__globals__"][name], type | FunctionType)
        if VERSIONS.get(name) == version and name in COPIED_MAIN and not is_code:
            del slots["__globals__"][name]
    VERSIONS.update(versions)
    set_state(function, (attributes, slots))
