"""Pickle a call so that another process can load it, even from a module it couldn't import.

Pickle names a function by its module. A script (``__main__``) and a test module that pytest loaded
by path have names that mean nothing elsewhere, so a `Parcel` also says which file each module is.
"""

import importlib
import importlib.machinery
import importlib.util
import io
import pickle
import sys
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any, Self

from aiompi.errors import MPIError

MAIN_ALIAS = "__aiompi_main__"
"""The caller's script has this name on a rank, so that its ``__main__`` guard stays shut."""

_loading: list[str] = []


@dataclass(frozen=True)
class Parcel:
    """A pickled object, and the file and package of each module that it names."""

    data: bytes
    sources: dict[str, tuple[str, str | None]]

    @classmethod
    def of(cls, obj: object) -> Self:
        """Pickle ``obj``, raising whatever pickle does."""
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(obj)
        return cls(buffer.getvalue(), pickler.sources)

    def open(self) -> Any:
        """On a rank: load the modules that the object needs, and then the object."""
        for name, (path, package) in self.sources.items():
            if name in ("__main__", MAIN_ALIAS):
                if MAIN_ALIAS not in sys.modules:
                    sys.modules["__main__"] = _load(MAIN_ALIAS, path, package)
            elif not _is_importable(name, path):
                _provide_parents(name)
                _load(name, path, package)
        return pickle.loads(self.data)


def open_reply(data: bytes) -> Any:
    """In the caller: unpickle what a rank sent, which may be of a class in the caller's script."""
    return _ReplyUnpickler(io.BytesIO(data)).load()


def refuse_while_loading() -> None:
    """Stop a script without a guard from starting ranks that start ranks, without end."""
    if _loading:
        raise MPIError(
            f"run_ranks was called while a rank was importing {_loading[-1]}; "
            'put the call under `if __name__ == "__main__":`'
        )


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.sources: dict[str, tuple[str, str | None]] = {}

    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, type | FunctionType) and (module := sys.modules.get(obj.__module__)):
            path = getattr(module, "__file__", None) or "<none>"
            if not path.startswith("<"):
                self.sources[obj.__module__] = (path, module.__package__)
            elif obj.__module__ == "__main__":
                raise pickle.PicklingError(f"{obj.__qualname__} was not defined in a file")
        return NotImplemented


class _ReplyUnpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str, /) -> Any:
        return super().find_class("__main__" if module_name == MAIN_ALIAS else module_name, name)


def _is_importable(name: str, path: str) -> bool:
    if name in sys.modules:
        return True
    try:
        spec = importlib.util.find_spec(name)
    except ImportError:
        return False
    return spec is not None and spec.origin in (path, "frozen")


def _provide_parents(name: str) -> None:
    """Pickle imports a module's parents, which need not exist for one that was loaded by path."""
    parent = name.rpartition(".")[0]
    if parent:
        _provide_parents(parent)
        try:
            importlib.import_module(parent)
        except ModuleNotFoundError:
            sys.modules[parent] = ModuleType(parent)


def _load(name: str, path: str, package: str | None) -> ModuleType:
    # The loader is named because a script's file need not end in .py.
    loader = importlib.machinery.SourceFileLoader(name, path)
    module = sys.modules[name] = ModuleType(name)
    module.__file__, module.__loader__, module.__package__ = path, loader, package
    _loading.append(path)
    try:
        loader.exec_module(module)
    finally:
        _loading.pop()
    return module
