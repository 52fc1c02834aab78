"""Imports the compiled modules that every rank loads. They are linked into one shared library.

In a file each they would cost every rank 1.4 MiB more, for symbol tables and part-filled pages.
Most other compiled modules keep their own files, so that only the ranks that use them pay for them.
``setup.py`` reads this file, and builds the library only when it compiles everything.
"""

import os
import sys
from importlib import machinery
from types import ModuleType

_BY_PACKAGE = {
    "aiompi": "counters",
    "aiompi._util": "call_site coroutine free_list",
    "aiompi.collectives": "bundles call coroutine data executor identity items schedule",
    "aiompi.collectives.plans": "base constructors",
    "aiompi.comm": "base block_collectives collectives constructors persistent point_to_point"
    " probes queries scans sendrecv",
    "aiompi.comm.topology": "neighbor_collectives",
    "aiompi.core": "context context_table credits dispatch futures matching message operation"
    " peer progress receive rendezvous requests send send_queue status wire",
    "aiompi.datatypes": "buffers dataloop decoder",
    "aiompi.leaf": "_cython_support blocking encoding lock loops memory methods plain_pickle shared"
    " stream",
    "aiompi.ops": "reducer",
    "aiompi.serialization": "codec framing markers",
    "aiompi.transports": "self_transport sockets table",
    "aiompi.transports.shm": "direct transport",
    "aiompi.transports.tcp": "transport",
}
AT_START = {f"{package}.{name}" for package, names in _BY_PACKAGE.items() for name in names.split()}
ON_FIRST_USE = {
    *(f"aiompi.collectives.plans.{name}" for name in ("alltoall", "basic", "block_arguments")),
    *(f"aiompi.collectives.plans.{name}" for name in ("gather", "reduce_scatter")),
    *(f"aiompi.collectives.{name}" for name in ("axes", "blocks", "equal_blocks")),
    "aiompi.core.blocked_threads",
    "aiompi.datatypes.block_specs",
}
"""From the library, even a rank that can open no more files can import these."""
MODULES = AT_START | ON_FIRST_USE
PATH = os.path.join(os.path.dirname(__file__), "_library" + machinery.EXTENSION_SUFFIXES[0])
PACKAGE = os.path.dirname(os.path.dirname(__file__))


def entry_name(module: str) -> str:
    """What follows ``PyInit_`` in the library. The last part of a module's name is not unique."""
    return module.replace(".", "_")


class Loader(machinery.ExtensionFileLoader):
    """Loads one module from the library."""

    def create_module(self, spec: machinery.ModuleSpec) -> ModuleType:
        entry = f"{spec.parent}.{entry_name(spec.name)}"
        module = super().create_module(machinery.ModuleSpec(entry, self, origin=PATH))
        module.__name__ = spec.name
        return module


class Finder(machinery.FileFinder):
    """Finds the modules in one of the package's folders, and prefers those in the library.

    It is not on ``sys.meta_path``, where a hook such as pytest's could find the sources first.
    """

    def __init__(self, folder: str) -> None:
        if not (_is_ours(folder) and os.path.isdir(folder)):
            raise ImportError("not a folder of aiompi", path=folder)
        super().__init__(
            folder,
            (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
            (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
            (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
        )

    def find_spec(self, name: str, target: ModuleType | None = None) -> machinery.ModuleSpec | None:
        if name not in MODULES:
            return super().find_spec(name, target)
        spec = machinery.ModuleSpec(name, Loader(name, PATH), origin=PATH)
        spec.has_location = True
        return spec


def _is_ours(folder: str) -> bool:
    return f"{folder}{os.sep}".startswith(PACKAGE + os.sep)


def install() -> None:
    """Have ``import`` use the library, if it was built."""
    if os.path.exists(PATH):
        sys.path_hooks.insert(0, Finder)
        for folder in list(filter(_is_ours, sys.path_importer_cache)):
            del sys.path_importer_cache[folder]
