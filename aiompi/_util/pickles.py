"""Keeps stored pickles loadable when modules move.

Pickles of 0.1.0 name the private module that defined each class. For one that no longer exists, the
import system gets a module with only the names that those pickles use.
"""

from importlib.machinery import ModuleSpec
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

# For each module of 0.1.0 that is gone: where each of its names is now.
MOVED = {
    "aiompi.comm.groups": dict.fromkeys(("Group", "GROUP_EMPTY", "GROUP_NULL"), "aiompi"),
    "aiompi.comm.receives": {"Received": "aiompi"},
    "aiompi.darray.arrays": {"DistArray": "aiompi.darray"},
    "aiompi.darray.axes": dict.fromkeys(
        ("AxisMap", "Block", "Cyclic", "Whole"), "aiompi.darray.distribution"
    ),
    "aiompi.darray.combining": {"ArrayOp": "aiompi.darray.ops"},
    "aiompi.darray.distributions": {"Distribution": "aiompi.darray"},
    "aiompi.darray.plans": {"Plan": "aiompi.darray"},
    "aiompi.datatypes.ops": {"Op": "aiompi", "_find_predefined": __name__},
}


class _OldModuleLoader:
    def create_module(self, spec: ModuleSpec) -> None:
        """Let Python make an empty module."""

    def exec_module(self, module: ModuleType) -> None:
        for name, home in MOVED[module.__name__].items():
            setattr(module, name, resolve_name(f"{home}:{name}"))


def find_old_module(name: str) -> ModuleSpec | None:
    """The spec of a module that only old pickles name, or None for any other name."""
    loader: Any = _OldModuleLoader()
    return ModuleSpec(name, loader) if name in MOVED else None


def _find_predefined(name: str) -> Any:
    """What a predefined `Op` that 0.1.0 pickled calls."""
    return resolve_name(f"aiompi:{name.removeprefix('MPI_')}")


def restore(cls: Any, steps: list[Any]) -> Any:
    """What a `Datatype` that 0.1.0 pickled calls."""
    return cls._unpickle(steps)


class PublicClass:
    """Takes the place of the class ``aiompi.<name>`` in the result of a ``__reduce__``."""

    def __init__(self, name: str) -> None:
        self.path = f"aiompi:{name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return resolve_name, (self.path,)

    def __call__(self) -> Any:
        return resolve_name(self.path)()  # `copy` calls it without pickling it
